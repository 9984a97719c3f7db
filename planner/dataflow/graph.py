"""The dataflow graph of one step: calls with named inputs and outputs, and the models that they use."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import networkx as nx

from ..errors import PlanError
from ..shapes.model import ModelShape
from .drafter import Drafter

CallKind = Literal["generate", "infer", "train", "map"]
EngineName = Literal["builtin", "vllm"]
Quantiles = tuple[tuple[float, float], ...]  # rising pairs: a share of the responses, and their most tokens

SELECT = "select_rows"  # the call that picks a step's rows, where they are not simply the next ones


@dataclass(frozen=True)
class EpisodeShape:
    """Samples of many turns. Their responses, as a workload counts them, include their observations."""

    turns: float  # mean
    sampled_share: float  # of a response's tokens
    mean_wait_seconds: float = 0.0  # for user code, over all of an episode's turns
    longest_wait_seconds: float = 0.0  # the same, of the episode in a step that waits longest
    concurrency: int | None = None  # the most episodes that can wait at once
    max_paused: int = 0  # the most that partial rollouts leave paused


@dataclass(frozen=True)
class ImageLoad:
    """The images in a call's prompts. Their tokens count among the prompts' own."""

    per_row: float  # mean
    tokens: float  # mean, of one image
    max_tokens: int
    encoded: bool = True  # a tower's own call has given their features
    unforeseen: bool = False  # episodes may bring more, which the call then encodes


@dataclass(frozen=True)
class CallWorkload:
    """What one call processes in one step. The sequences of a group share their prompt."""

    groups: int = 0
    group_size: int = 1
    prompt_tokens: float = 0.0  # mean
    response_tokens: float = 0.0  # mean; these are generated, scored or trained
    max_prompt_tokens: int = 0
    max_response_tokens: int = 0
    minibatches: int = 1  # optimizer updates of a train call
    seconds: float = 0.0  # of a map, which the estimator cannot derive
    slowdown: float = 1.0  # of a placed call: its time as a run measured it, over its estimate
    common_tokens: int = 0  # with which all prompts start, such as a system prompt
    quantiles: Quantiles = ()  # of the responses' lengths, where more than their mean is known
    correlation: float = 0.0  # of those lengths within a group
    slices: int = 1  # with partial rollouts: the most steps over which a generate call spreads a sample
    episodes: EpisodeShape | None = None
    route_bytes: int = 0  # with routing replay: of the experts that a drawn token took in all layers
    old_passes: int = 0  # of a train call outside float32: mini-batches whose old log-probs it computes first
    # Of one CPU thread: a map's work on tokens, or dealing a placed call's samples.
    helper_seconds: float = 0.0
    # In a step's loop: how often it is expected to run again, as a batch is not full.
    extra_rounds: float = 0.0
    extra_groups: int = 0  # in each of those rounds
    images: ImageLoad | None = None

    @property
    def sequences(self) -> int:
        return self.groups * self.group_size

    @property
    def all_route_bytes(self) -> float:
        drawn = self.response_tokens * (self.episodes.sampled_share if self.episodes else 1)
        return self.sequences * drawn * self.route_bytes


@dataclass(frozen=True)
class Selection:
    """How a step picks its rows. Partial rollouts need no more than the size of a batch."""

    batch_rows: int
    max_batches: int = 0  # with dynamic sampling: the most rows that a step begins, in batches
    kept_share: float = 1.0  # of the groups, those that are not tied


@dataclass(frozen=True)
class Call:
    """A node of the graph. A `map` is weightless: it has no model, and takes no device."""

    name: str
    kind: CallKind
    model: str | None = None
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    work: CallWorkload = CallWorkload()
    staleness: int = 0  # steps by which the weights that it reads lag behind training
    base_only: bool = False  # reads a LoRA model without its adapters, so never waits for an update
    engine: EngineName = "builtin"  # of a generate call
    per_sample: bool = False  # a map, or a judge's generate call, that may get a step's samples in parts
    per_group: bool = False  # a map or a train call that may get them in parts, if those are whole groups
    off_policy: bool = False  # an infer call that only importance weights need
    spared_passes: int = 0  # of such a call: the `old_passes` that its trainer would take without it
    selection: Selection | None = None  # of the call SELECT
    fp8_cache: bool = False  # of a generate call on vLLM
    fp8_weights: bool = False  # likewise
    records_routes: bool = False  # of a generate call, for routing replay
    drafter: Drafter | None = None  # of a generate call, as the job gives it
    # An infer call that encodes the rows' images, for the calls of models with that tower.
    is_tower: bool = False

    @property
    def active_drafter(self) -> Drafter | None:
        """Its drafter, if that drafts on its engine."""
        if self.drafter and self.drafter.builtin_only and self.engine != "builtin":
            return None
        return self.drafter

    @property
    def engine_options(self) -> tuple:
        """What an engine is started with. Calls that differ in it cannot share one."""
        return self.engine, self.fp8_cache, self.fp8_weights, self.drafter if self.engine == "vllm" else None

    @property
    def is_sampler(self) -> bool:
        """Whether it draws a step's samples."""
        return self.kind == "generate" and not self.per_sample

    @property
    def is_judge(self) -> bool:
        """Whether it generates an answer about each sample. It takes those as they end, as an infer call does."""
        return self.kind == "generate" and self.per_sample


@dataclass(frozen=True)
class DataflowModel:
    """A model that calls use."""

    shape: ModelShape
    follows: str | None = None  # the trained model of which this one is a moving average


@dataclass(frozen=True)
class Dataflow:
    """One step of an algorithm. Edges follow from the names of inputs and outputs."""

    models: Mapping[str, DataflowModel]
    calls: tuple[Call, ...]
    chunks: int = 1  # the parts in which responses stream to the calls that can take them so
    extra_axes: bool = True  # whether the search tries `cp` and `ep`

    def __post_init__(self) -> None:
        _refuse_repeats("call name", [call.name for call in self.calls])
        _refuse_repeats("output", [output for call in self.calls for output in call.outputs])
        _refuse_repeats("trained model", [str(call.model) for call in self.calls if call.kind == "train"])
        for call in self.placed:
            if call.model not in self.models:
                raise PlanError(f"Call {call.name} uses the model {call.model!r}, which the graph lacks.")
        for name, model in self.models.items():
            if model.follows and (self.trainer(model.follows) is None or self.trainer(name)):
                raise PlanError(f"{name} can follow {model.follows} only if the latter alone is trained.")
        if not nx.is_directed_acyclic_graph(self.graph):
            cycle = [source for source, _ in nx.find_cycle(self.graph)]
            raise PlanError(f"The graph has a cycle: {' -> '.join([*cycle, cycle[0]])}. Remove one input.")

    @cached_property
    def graph(self) -> nx.DiGraph:
        """Nodes are call names, each with its `call`; an edge carries the `values` that flow along it."""
        graph = nx.DiGraph()
        graph.add_nodes_from((call.name, {"call": call}) for call in self.calls)
        producers = {output: call.name for call in self.calls for output in call.outputs}
        for call in self.calls:
            for value in call.inputs:
                if value not in producers:
                    raise PlanError(f"Call {call.name} reads {value!r}, which no call produces.")
                graph.add_edge(producers[value], call.name)
                graph.edges[producers[value], call.name].setdefault("values", []).append(value)
        return graph

    @cached_property
    def placed(self) -> tuple[Call, ...]:
        """The calls that run a model, and so need a placement."""
        return tuple(call for call in self.calls if call.kind != "map")

    @cached_property
    def selection(self) -> Selection | None:
        return next((call.selection for call in self.calls if call.selection), None)

    @cached_property
    def loop(self) -> frozenset[str]:
        """The calls that may run several times in a step: SELECT, and all that it needs."""
        if not self.selection:
            return frozenset()
        return frozenset({SELECT, *nx.ancestors(self.graph, SELECT)})

    @cached_property
    def has_slices(self) -> bool:
        """Whether a generate call has partial rollouts."""
        return any(call.work.slices > 1 for call in self.calls)

    def on_engines(self, engines: Mapping[str, EngineName]) -> "Dataflow":
        """The same step with those engines, by generate call."""
        calls = tuple(replace(call, engine=engines.get(call.name, call.engine)) for call in self.calls)
        return replace(self, calls=calls)

    def with_call(self, call: Call) -> "Dataflow":
        """The same step, with that call in place of the one of its name."""
        return replace(self, calls=tuple(call if each.name == call.name else each for each in self.calls))

    def without_drafters(self) -> "Dataflow":
        return replace(self, calls=tuple(replace(call, drafter=None) for call in self.calls))

    @property
    def has_drafters(self) -> bool:
        return any(call.active_drafter for call in self.calls)

    def call(self, name: str) -> Call:
        return self.graph.nodes[name]["call"]

    def shape(self, call: Call) -> ModelShape:
        return self.models[str(call.model)].shape

    def trainer(self, model: str) -> Call | None:
        return next((call for call in self.calls if call.kind == "train" and call.model == model), None)


def _refuse_repeats(what: str, names: list[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise PlanError(f"The {what} {name!r} appears {count} times in the graph, and must appear once.")
