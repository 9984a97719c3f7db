"""A graph with its data and settings: all that decides a run's result, and the plans for it."""

import logging
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from planner.dataflow.graph import Dataflow, Quantiles
from planner.hardware.cluster import Cluster
from planner.pins import parse_pins
from planner.plan import Plan
from planner.search.planning import PLAN_KINDS, make_plan

from .. import settings
from ..buffer.policy import BatchPolicy
from ..cluster.discovery import local_cluster
from ..cluster.profile_cache import with_cached_profile
from ..data import Dataset, Example
from ..data.rows.order import mixed_rows_at, rows_at
from ..errors import JobError
from ..graph.reward_nodes import takes_parts
from ..util.imports import without_collections
from . import engine_choice
from .dataflow import TokenLengths, step_dataflow
from .episode_lengths import with_episodes
from .loading import load_rows, max_sequence_tokens
from .resolved_graph import CheckedModels, ResolvedGraph
from .run_lengths import lengths_in_folder, lengths_of, turns_of

if TYPE_CHECKING:
    from ..episodes.host import EpisodeSpec

log = logging.getLogger(__name__)

PlanRequest = str | os.PathLike | Mapping[str, Any] | Plan


@dataclass(frozen=True)
class CheckedInputs:
    """What one process has read and checked, so that another need not."""

    train: Dataset
    eval_sets: dict[str, Dataset]
    models: CheckedModels
    engines: dict[str, str]  # by generate call, as last announced


def eval_key(name: str) -> str:
    """The job's key for an evaluation set."""
    return f"evaluation.sets.{name}" if name else "data.eval"


class ExperimentSetup:
    """It reads data and model files only when they are first needed."""

    def __init__(
        self,
        resolved: ResolvedGraph,
        data: settings.DataSettings,
        batch_size: int,
        steps: int | None,
        epochs: int | None,
        dtype: settings.Dtype,
        workload: settings.WorkloadSettings,
    ) -> None:
        self.resolved, self.batch_size, self.dtype = resolved, batch_size, dtype
        self._data, self._steps, self._epochs, self._workload = data, steps, epochs, workload
        self._engines: dict[str, str] = {}
        self.lenient = False  # as in DataOptions
        samples = batch_size * sum(node.outputs[0].per_row for node in resolved.samplers)
        if samples > settings.MAX_STEP_SAMPLES:
            raise JobError(
                f"A step would draw {samples:,} samples, over the limit of {settings.MAX_STEP_SAMPLES:,}. "
                "Lower batch_size or generation.samples_per_prompt."
            )

    def checked_inputs(self) -> CheckedInputs:
        """After `check`."""
        return CheckedInputs(self.train, self.eval_sets, self.resolved.checked_models(), self._engines)

    def adopt(self, inputs: CheckedInputs) -> None:
        self.train, self.eval_sets, self._engines = inputs.train, inputs.eval_sets, inputs.engines
        self.resolved.trust(inputs.models)

    def plan(
        self, cluster: Cluster | None = None, how: PlanRequest = "search", streaming: bool | None = None
    ) -> Plan:
        """As `Experiment.plan`."""
        if isinstance(how, os.PathLike) or (isinstance(how, str) and how not in PLAN_KINDS):
            how = Plan.load(os.fspath(how))
        if cluster is None and isinstance(how, Plan):
            return self._plan_on(how.cluster, how, streaming)
        return self._plan_on(with_cached_profile(cluster or local_cluster()), how, streaming)

    def _plan_on(self, cluster: Cluster, how: str | Mapping[str, Any] | Plan, streaming: bool | None) -> Plan:
        flow = self.dataflow
        placed = how.calls if isinstance(how, Plan) else {} if isinstance(how, str) else parse_pins(how)
        choices = engine_choice.choose_engines(self.resolved, flow, cluster, placed)

        def plan_with(engines: engine_choice.EngineChoices) -> Plan:
            return self._make_plan(engine_choice.with_engines(flow, engines), cluster, how, streaming)

        plan, choices = engine_choice.plan_within_memory(self.resolved, choices, plan_with)
        for name, (engine, reason) in choices.items():
            if self._engines.get(name) != engine:
                self._engines[name] = engine
                log.info("%s runs on the %s engine: %s.", name, engine, reason)
        if streaming:
            self._warn_of_unstreamed(plan)
        return plan

    def _warn_of_unstreamed(self, plan: Plan) -> None:
        if plan.chunks == 1:
            log.warning("streaming is true, but in this plan no call can take responses as they end.")
            return
        for name, config in self.resolved.graph.reward_functions.items():
            if not takes_parts(config):
                log.warning(
                    "streaming is true, but the reward %s gets a whole step. Give it a chunk_size.", name
                )

    def plan_again(
        self, flow: Dataflow, running: Plan, how: str | Mapping[str, Any] | Plan, streaming: bool | None
    ) -> Plan:
        """On the cluster and the engines of the running plan, since its measured times hold for no others."""
        return self._make_plan(flow.on_engines(running.engines), running.cluster, how, streaming)

    def _make_plan(
        self, flow: Dataflow, cluster: Cluster, how: str | Mapping[str, Any] | Plan, streaming: bool | None
    ) -> Plan:
        seed = self.resolved.seed
        with without_collections():
            return make_plan(flow, cluster, how, seed=seed, dtype_bytes=self.dtype_bytes, streaming=streaming)

    @property
    def dtype_bytes(self) -> int | None:
        return {"auto": None, "float32": 4, "bfloat16": 2}[self.dtype]

    def flow_on(self, cluster: Cluster) -> Dataflow:
        """The dataflow with the engines that a search of that cluster plans for."""
        choices = engine_choice.choose_engines(self.resolved, self.dataflow, cluster, {})
        return engine_choice.with_engines(self.dataflow, choices)

    @cached_property
    def dataflow(self) -> Dataflow:
        return step_dataflow(self.resolved, self.batch_size, self.lengths, self._workload)

    @cached_property
    def lengths(self) -> TokenLengths:
        """Those to plan for."""
        given, generates = self._workload, bool(self.resolved.samplers)
        prompt: tuple[float, int] = (given.prompt_tokens or 0, given.prompt_tokens or 0)
        response: tuple[float | None, int | None] = (None, None)
        quantiles: Quantiles = ()
        common, correlation, turns = 0, 0.0, None
        if not given.prompt_tokens:
            found = self.train.lengths
            prompt, common = (found.prompt_mean, found.prompt_max), found.prompt_common
        if isinstance(given.new_tokens, str):
            earlier = lengths_in_folder(given.new_tokens)
            quantiles, correlation = lengths_of(earlier)
            turns = turns_of(earlier)
        elif isinstance(given.new_tokens, dict):
            quantiles = tuple(given.new_tokens.items())
        elif given.new_tokens:
            response = given.new_tokens, given.new_tokens
        elif not generates:
            response = self.train.lengths.trained_mean, self.train.lengths.trained_max
        if quantiles and not generates:
            response = None, math.ceil(quantiles[-1][1])
        correlation = correlation if given.group_correlation is None else given.group_correlation
        self._warn_beyond_positions(prompt[1], response[1])
        lengths = TokenLengths(*prompt, *response, common, quantiles, correlation)
        for node in self.resolved.samplers:
            if node.generation.has_episodes:
                return with_episodes(lengths, node.generation, given, self.batch_size, turns)
        return lengths

    @cached_property
    def episode_specs(self) -> dict[str, "EpisodeSpec"]:
        """By generate call with episodes, once the data has been read."""
        resolved, found = self.resolved, {}
        for node in (node for node in resolved.samplers if node.generation.has_episodes):
            from ..episodes.host import EpisodeSpec
            from ..episodes.toolbox import packed_code

            found[node.name] = EpisodeSpec(
                node.generation.without_code(),
                packed_code(node.generation),
                resolved.interfaces[node.name],
                resolved.tokenizers[node.role],
                resolved.samplings[node.name],
                max_sequence_tokens(resolved, self._data) or 2**31,
                Path(resolved.specs[node.role].path).name,
                bool(resolved.graph.reward_functions),
            )
        return found

    @cached_property
    def train(self) -> Dataset:
        if self._data.train is None:
            raise JobError("data.train is required. To plan without data, give both lengths in `workload`.")
        given = self._data
        rows = load_rows(self.resolved, given, "data.train", given.train, given.max_rows, self.lenient)
        if given.weights and (len(rows.source_sizes) != len(given.weights) or not all(rows.source_sizes)):
            raise JobError(
                "data.weights needs one source with usable rows for each weight: a file, a folder or a Hub name."
            )
        return rows

    @cached_property
    def eval_sets(self) -> dict[str, Dataset]:
        """By name. That of `data.eval` is empty."""
        evaluation = self.resolved.evaluation
        sources = ({} if self._data.eval is None else {"": self._data.eval}) | evaluation.sets
        return {
            name: load_rows(
                self.resolved, self._data, eval_key(name), source, evaluation.max_rows, self.lenient
            )
            for name, source in sources.items()
        }

    def for_evaluation_alone(self) -> None:
        """So that the training rows are not read."""
        if not self.eval_sets:
            raise JobError("There is nothing to evaluate on. Give data.eval or evaluation.sets.")
        self.train = next(iter(self.eval_sets.values()))

    @property
    def _last_row(self) -> int | None:
        """Where the stream of rows ends, if the run's length is in epochs."""
        return self._epochs * len(self.train) if self._epochs else None

    def last_step(self, step: int = 0, position: int = 0) -> int | None:
        """The run's length, if it has one, given that `step` steps have read `position` rows."""
        if self._last_row is None:
            return self._steps
        return step + max(0, math.ceil((self._last_row - position) / self.batch_size))

    def learning_rate(self, role: str, step: int, position: int) -> float:
        """Of a step that leaves the stream of rows at `position`."""
        end: float | None = self.last_step(step, position)
        if self._last_row and self.resolved.graph.group_filter:
            # Tied rows use up the epochs too, so the end is where they run out at the pace so far.
            end = max(step, step * self._last_row / position)
        return self.resolved.models[role].config.lr_at(step, end)

    @property
    def known_steps(self) -> int | None:
        """The run's length, as far as that is known without reading more."""
        if "train" in vars(self) and not self.resolved.graph.group_filter:
            return self.last_step()
        return self._steps

    @property
    def batch_policy(self) -> BatchPolicy:
        """Batches run on across epochs."""
        partial = self.resolved.partial_sampler
        group_filter = self.resolved.graph.group_filter
        return BatchPolicy(
            batch_size=self.batch_size,
            carry=partial.carry if partial else 0,
            max_batches=group_filter.max_batches if group_filter else 0,
            end=self._last_row,
        )

    def examples_at(self, positions: Sequence[int]) -> list[Example]:
        """The rows at those places of the stream, which rise."""
        shuffle = bool(self.resolved.trained) if self._data.shuffle is None else self._data.shuffle
        first = positions[0]
        count = positions[-1] - first + 1
        if self._data.weights:
            rows = mixed_rows_at(
                first, count, self.train.source_sizes, self._data.weights, self.resolved.seed, shuffle
            )
        else:
            rows = rows_at(first, count, len(self.train), self.resolved.seed, shuffle)
        return self.train.take(rows[np.asarray(positions) - first])

    def check(self) -> None:
        """Finds all that can be wrong with the data and the models' files."""
        engine_choice.require_installed(self.resolved)
        with without_collections():
            _ = self.resolved.specs, self.resolved.tokenizers
        sets = [self.train, *self.eval_sets.values()]
        self.resolved.longest_prompt = max(rows.lengths.prompt_max for rows in sets)
        self.resolved.end_tokens = self.train.end_tokens
        with without_collections():
            self.resolved.check_files()
        for role in self.resolved.trained:
            config = self.resolved.models[role].config
            if config.schedule != "constant" and not (config.decay_steps or self.last_step()):
                raise JobError(
                    f"models.{role}.schedule needs an end: give `steps`, `epochs` or `decay_steps`."
                )
        self._refuse_unclear_pass()
        vars(self).pop("dataflow", None)  # it may have taken a model's shape from its name

    def _refuse_unclear_pass(self) -> None:
        """A sum of 1 may be a wrong answer in the right format."""
        resolved = self.resolved
        given = resolved.evaluation
        if given.pass_on and not resolved.graph.logged_reward:
            raise JobError("evaluation.pass_on names a reward, but the job has none.")
        names = list(resolved.graph.reward_names)
        for node in resolved.samplers[:1]:
            if node.generation.has_episodes and resolved.interfaces[node.name].rewarding:
                names.append(str(node.generation.reward_source))
        if len(names) > 1 and given.pass_at and given.pass_on is None and given.pass_reward is None:
            raise JobError(
                f"evaluation.pass_at: the job sums {len(names)} rewards ({', '.join(names)}), so say what a pass is. "
                f"Name the reward that decides, as in evaluation.pass_on={names[0]}, or give the sum that passes as "
                "evaluation.pass_reward."
            )

    def _warn_beyond_positions(self, prompt: int, response: int | None) -> None:
        """Rows that long are refused when they are read, but a `workload` is planned for as it is given."""
        resolved = self.resolved
        longest = prompt + max(
            [response or 0, *(node.generation.max_new_tokens for node in resolved.samplers)]
        )
        for role, model in resolved.models.items():
            if (
                model.head != "classifier"
                and 0 < (positions := resolved.outline(role).shape.max_positions) < longest
            ):
                log.warning(
                    "A sequence may have %s tokens here, but %s has only %s positions.",
                    f"{longest:,}",
                    model.config.path,
                    f"{positions:,}",
                )
                return
