"""The nodes of a graph, and the handles to what they produce."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

if TYPE_CHECKING:
    from ..data import Example
    from ..data.responses.decoding import ResponseDecoder
    from ..engines.messages import InferOutput, LossUnit
    from ..episodes.results import AgentResult
    from ..models.spec import ModelSpec
    from ..rewards.replies import ScoreFailure
    from ..rewards.scores import RewardScorer
    from ..settings import Generation

MapScope = Literal["sample", "group", "batch"]
SampleId = tuple[int, int]  # the row's place in the stream of rows, and the sample's place in the row's group

# The domains on whose samples a node runs, or None for all. Its outputs are None for any other sample.
NodeDomains = frozenset[str] | None

BATCH = "batch"  # the node that reads a step's rows


@dataclass(frozen=True)
class Value:
    """A handle to what a call or a map gives: for each sample a number, an array over its tokens, or any object.

    A value with one sample per row is repeated where it meets a value with several.
    """

    node: str
    field: str
    per_row: int = 1

    @property
    def key(self) -> str:
        return f"{self.node}.{self.field}"


class RewardValues(NamedTuple):
    """What the sum of a rollout's rewards gives for each sample."""

    total: Value
    at_fault: Value  # whether the sample made a reward fail
    account: Value  # a RewardAccount


class KeptValue(NamedTuple):
    """A value that is stored as a column of the samples."""

    value: Value
    mean: bool  # of each sample's numbers, and not a list of them


class GroupFilter(NamedTuple):
    """Dynamic sampling: a step trains only groups whose rewards are not all equal."""

    value: Value  # a number for each sample or, with `on`, its RewardAccount
    max_batches: int
    on: str | None = None  # the reward or logged number that is compared


@dataclass(frozen=True)
class Sequences:
    """Token sequences that a model can read. Per-token values have one entry for each trained token."""

    tokens: Value
    trained: Value  # for every token, whether it is trained
    sampler: str | None = None  # the generate call that drew them
    kept: Value | None = None  # the size of the sampler's support, under top-k or top-p
    starts: Value | None = None  # where an agent began a fresh context
    routes: Value | None = None  # the experts that the sampler took, for its own model to take again
    images: Value | None = None  # those that episodes have brought

    @property
    def values(self) -> tuple[Value, ...]:
        return (self.tokens, self.trained, *filter(None, [self.kept, self.starts, self.routes, self.images]))


@dataclass(frozen=True)
class GenerateNode:
    """A call that draws responses."""

    name: str
    role: str
    prompts: Value
    generation: Generation
    staleness: int  # steps by which its weights lag
    carry: int = 0  # with partial rollouts: the most steps into which an unfinished sample goes on

    @property
    def inputs(self) -> tuple[Value, ...]:
        return (self.prompts,)

    @property
    def outputs(self) -> tuple[Value, ...]:
        """The fields of a `Trajectory` that other nodes may read, and its summary."""
        names = ["tokens", "trained", "response", "logprobs", "kept", "truncated", "summary"]
        if self.generation.has_episodes:
            names += ["starts", "episode", "environment", "images"]
        if self.generation.routing_replay:
            names.append("routes")
        return tuple(self.output(name) for name in names)

    def key_in(self, domain: str) -> str:
        """As `in_domain`. A call that was given settings of its own has them for all domains."""
        return in_domain(self.name, domain if domain in self.generation.by_domain else "")

    def output(self, name: str) -> Value:
        return Value(self.name, name, self.generation.samples_per_prompt)


@dataclass(frozen=True)
class JudgeNode:
    """A generate call that answers one question about each sample of another, as soon as that has ended.

    It keeps nothing from one task to the next. A question that is empty, or too long for it, gets no tokens.
    """

    name: str
    role: str
    questions: Value
    images: Value  # those of each question, packed
    generation: Generation
    sampler: str  # the call that drew the samples
    reward: str  # the map that reads its verdicts
    own_tokens: int  # roughly, of a question without its sample
    max_question_tokens: int | None = None  # as the job gives it
    domains: NodeDomains = None

    @property
    def inputs(self) -> tuple[Value, ...]:
        return (self.questions, self.images)

    @property
    def outputs(self) -> tuple[Value, ...]:
        return tuple(Value(self.name, name, self.questions.per_row) for name in ("response", "truncated"))

    @property
    def as_sampler(self) -> GenerateNode:
        """The call as an engine sees it, with each question as a row of its own."""
        prompts = Value(self.questions.node, self.questions.field)
        return GenerateNode(self.name, self.role, prompts, self.generation, staleness=0)


@dataclass(frozen=True)
class InferNode:
    """A forward pass without gradients."""

    name: str
    role: str
    sequences: Sequences
    output: InferOutput
    base_only: bool = False
    # It gives a policy's old log-probs for importance weights, which a step without stale samples does without.
    off_policy: bool = False
    domains: NodeDomains = None

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.sequences.values

    @property
    def outputs(self) -> tuple[Value, ...]:
        return (Value(self.name, self.output, self.sequences.tokens.per_row),)


@dataclass(frozen=True)
class RoundedTraining:
    """How a train call differs outside float32, where its log-probs are not quite those of the sampler."""

    loss: Callable[..., Any]
    old_argument: str | None  # of the loss: it becomes the trainer's own log-probs from before its updates


@dataclass(frozen=True)
class TrainNode:
    """A call that updates a model."""

    name: str
    role: str
    sequences: Sequences
    loss: Callable[..., Any]
    arguments: Mapping[str, Value]
    unit: LossUnit
    minibatches: int
    epochs: int
    needed: Value | None
    skip: Callable[[Mapping[str, float]], bool] | None
    sampled_logprobs: Value | None  # where this model drew the sequences, to compare its two copies

    masked: Value | None = None  # true for the samples that have no trained tokens here
    rounded: RoundedTraining | None = None
    outputs: tuple[Value, ...] = ()

    @property
    def inputs(self) -> tuple[Value, ...]:
        optional = filter(None, [self.needed, self.sampled_logprobs, self.masked])
        return (*self.sequences.values, *self.arguments.values(), *optional)

    @property
    def old_passes(self) -> int:
        """The mini-batches that are trained after the first update, and so need log-probs from before it."""
        return self.minibatches - 1 if self.epochs == 1 else self.minibatches


class ScoreGroups(Protocol):
    """Has the environments of a generate call score whole groups. Each is a row, and its episodes' `group_state`s."""

    def __call__(
        self, call: str, groups: Sequence[tuple[Example, list[str]]]
    ) -> list[list[AgentResult] | ScoreFailure]: ...


@dataclass(frozen=True)
class MapContext:
    """What a map can see beside its inputs."""

    step: int
    ids: list[SampleId]  # of the inputs' samples
    examples: Mapping[int, Example]  # of those samples, by row
    specs: Mapping[str, ModelSpec]  # by role
    tokenizers: Mapping[str, Any]  # by role; models that tokenize alike share one object
    decoders: Mapping[str, ResponseDecoder]  # by generate call
    rewards: Mapping[str, RewardScorer]  # by node
    state: dict[str, Any]  # carried from step to step
    whole_step: bool = True  # and not a chunk of it, or a batch of an evaluation
    score_groups: ScoreGroups | None = None  # for a map that is not `remote`
    # Over chunks, an int is summed and a float averaged.
    metrics: dict[str, float] = field(default_factory=dict)
    weights: dict[str, int] = field(default_factory=dict)  # of a metric that is not a mean over all samples


@dataclass(frozen=True)
class MapNode:
    """A weightless node. `compute(context, *inputs)` takes and returns one list per value."""

    name: str
    compute: Callable[..., list[list]]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    scope: MapScope = "sample"
    state: Mapping[str, Any] = field(default_factory=dict)
    remote: bool = False  # it may run in a helper process, so that the driver need not read its inputs
    domains: NodeDomains = None


PlacedNode = GenerateNode | JudgeNode | InferNode | TrainNode
Node = PlacedNode | MapNode


def in_domain(call: str, domain: str) -> str:
    """The key of what a generate call has once for each domain, such as its tools."""
    return f"{call}/{domain}" if domain else call


def runs_on(node: Node, domain: str) -> bool:
    """Whether the node takes the samples of that domain."""
    if isinstance(node, GenerateNode | TrainNode) or node.domains is None:
        return True
    return domain in node.domains
