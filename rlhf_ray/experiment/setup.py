"""A graph with its data and settings: all that decides a run's result, and the plans for it.

A setup never changes: another origin, or inputs that were checked elsewhere, make a new one. It reads data and model
files when they are first needed, and only once.
"""

import logging
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from planner.dataflow.graph import Dataflow
from planner.geometry.layout import Placement
from planner.hardware.cluster import Cluster
from planner.pins import PinnedCall, parse_pins
from planner.plan import Plan
from planner.search.planning import PLAN_KINDS, make_plan

from .. import settings
from ..buffer.policy import BatchPolicy
from ..cluster.discovery import local_cluster
from ..cluster.profile_cache import with_cached_profile
from ..data import Dataset, DatasetLengths, Example
from ..data.rows.domains import rows_by_domain
from ..data.rows.order import mixed_rows_at, rows_at
from ..errors import JobError
from ..graph.nodes import runs_on
from ..graph.reward_nodes import takes_parts
from ..util.imports import without_collections
from . import engine_choice
from .checks import refuse_endless_schedules, refuse_unclear_pass
from .dataflow import step_dataflow
from .judge_checks import refuse_unfit_judges
from .loading import max_sequence_tokens
from .planned_lengths import lengths_to_plan
from .prepared_graph import PreparedGraph
from .resolved_graph import CheckedModels, ResolvedGraph, RunOrigin
from .row_sets import load_held_out_rows, load_training_rows, refuse_unclear_rows
from .token_lengths import TokenLengths
from .towers import UNFORESEEN, check_sight, why_episodes_blind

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
    origin: RunOrigin
    engines: dict[str, str]  # by generate call, as last announced


@dataclass(frozen=True, eq=False, kw_only=True)
class ExperimentSetup:
    """An experiment, as the other layers read it. Making one reads no file."""

    resolved: ResolvedGraph
    data: settings.DataSettings
    batch_size: int
    steps: int | None
    epochs: int | None
    dtype: settings.Dtype
    workload: settings.WorkloadSettings
    whole_batches: bool = False
    # The first held-out set then stands in for the training rows, which are not read.
    evaluation_only: bool = False
    # They are planned for in place of those of the data and the workload.
    given_lengths: TokenLengths | None = None
    # It is trusted in place of the data's files.
    checked: CheckedInputs | None = None

    def __post_init__(self) -> None:
        refuse_unclear_rows(self.resolved, self.data)
        samples = self.batch_size * sum(node.outputs[0].per_row for node in self.resolved.samplers)
        if samples > settings.MAX_STEP_SAMPLES:
            raise JobError(
                f"A step would draw {samples:,} samples, over the limit of {settings.MAX_STEP_SAMPLES:,}. "
                "Lower batch_size or generation.samples_per_prompt."
            )

    def with_origin(self, origin: RunOrigin | None) -> Self:
        """The setup of a run that goes on from a stored one, if there is one."""
        if origin is None:
            return self
        return replace(self, resolved=replace(self.resolved, origin=origin))

    def with_checked_inputs(self, inputs: CheckedInputs) -> Self:
        """The setup that trusts what another process has read."""
        resolved = replace(self.resolved, origin=inputs.origin, checked=inputs.models)
        return replace(self, resolved=resolved, checked=inputs)

    def checked_inputs(self) -> CheckedInputs:
        """What `with_checked_inputs` takes in another process."""
        return CheckedInputs(
            train=self.train,
            eval_sets=self.eval_sets,
            models=self.resolved.checked_models(),
            origin=self.resolved.origin,
            engines=self._announced_engines,
        )

    @cached_property
    def prepared(self) -> PreparedGraph:
        """The graph's second stage, for which the data is read."""
        sets = [self.train, *self.eval_sets.values()]
        longest_prompt = max(rows.lengths.prompt_max for rows in sets)
        stand_ins = self.rows_by_domain.values() if self.evaluation_only else [self.train]
        end_tokens = {token for rows in stand_ins for token in rows.end_tokens}
        has_images = any(map(_has_images, sets))
        if has_images:
            check_sight(self.resolved)
        return PreparedGraph(
            self.resolved, longest_prompt, end_tokens=tuple(sorted(end_tokens)), rows_have_images=has_images
        )

    @cached_property
    def _announced_engines(self) -> dict[str, str]:
        """The engine that the log last named for each generate call, so that it names only changes."""
        return dict(self.checked.engines) if self.checked else {}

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
        placed: Mapping[str, PinnedCall | Placement] = {}
        if isinstance(how, Plan):
            placed = how.calls
        elif not isinstance(how, str):
            placed = parse_pins(how)
        choices = engine_choice.choose_engines(self.resolved, flow, cluster, placed)

        def plan_with(engines: engine_choice.EngineChoices) -> Plan:
            return self._make_plan(engine_choice.with_engines(flow, engines), cluster, how, streaming)

        plan, choices = engine_choice.plan_within_memory(self.resolved, choices, plan_with)
        for name, (engine, reason) in choices.items():
            if self._announced_engines.get(name) != engine:
                self._announced_engines[name] = engine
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
        """A plan for the cluster and engines of the running one, whose measured times hold for no others."""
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

    @property
    def dataflow(self) -> Dataflow:
        """The planner's view of a step, with the models' own shapes as soon as those have been read."""
        # Reading the data for its lengths reads the models' specs too.
        _ = self.lengths
        return self._dataflow_of_specs if self.resolved.has_specs else self._dataflow_of_outlines

    @cached_property
    def _dataflow_of_specs(self) -> Dataflow:
        return step_dataflow(self.resolved, self.batch_size, self.lengths, self.workload)

    @cached_property
    def _dataflow_of_outlines(self) -> Dataflow:
        """It may take a model's shape from its name."""
        return step_dataflow(self.resolved, self.batch_size, self.lengths, self.workload)

    @property
    def lengths(self) -> TokenLengths:
        """The lengths to plan for: those of the workload, and else those of the data."""
        if self.given_lengths:
            return self.given_lengths
        # Only the data tells whether it has images, and so whether a tower has a call.
        sees = self.resolved.has_specs and self.resolved.specs[self.resolved.lead].processor
        return self._lengths_with_images if sees else self._first_lengths

    @cached_property
    def _first_lengths(self) -> TokenLengths:
        return self._find_lengths()

    @cached_property
    def _lengths_with_images(self) -> TokenLengths:
        lengths = self._find_lengths()
        if lengths.images is None and any(map(_has_images, self.eval_sets.values())):
            return replace(lengths, images=UNFORESEEN)
        return lengths

    def _find_lengths(self) -> TokenLengths:
        return lengths_to_plan(self.resolved, self.workload, self.batch_size, self._lengths_of_rows)

    def _lengths_of_rows(self, domain: str) -> DatasetLengths:
        return rows_by_domain(self.train).get(domain, self.train).lengths

    @cached_property
    def episode_specs(self) -> dict[str, "EpisodeSpec"]:
        """What plays episodes, by `in_domain`."""
        resolved = self.resolved
        found = {}
        for key, (node, domain, generation) in resolved.episodes.items():
            from ..episodes.host import EpisodeSpec
            from ..episodes.toolbox import packed_code

            scorers = [resolved.nodes[name] for name in resolved.graph.scorers]
            found[key] = EpisodeSpec(
                generation=generation.without_code(),
                code=packed_code(generation),
                interface=resolved.interfaces[key],
                tokenizer=resolved.tokenizers[node.role],
                sampling=self.prepared.samplings[key],
                max_context=max_sequence_tokens(resolved, self.data) or 2**31,
                model=Path(resolved.specs[node.role].path).name,
                has_reward_functions=any(runs_on(scorer, domain) for scorer in scorers),
                why_blind=why_episodes_blind(resolved, self.prepared.rows_have_images),
            )
        return found

    @cached_property
    def train(self) -> Dataset:
        """The training rows, of all domains."""
        if self.checked:
            return self.checked.train
        if self.evaluation_only and self.eval_sets:
            return next(iter(self.eval_sets.values()))
        return load_training_rows(self.resolved, self.data)

    @cached_property
    def eval_sets(self) -> dict[str, Dataset]:
        """The held-out sets, by name. The name of `data.eval` is empty."""
        if self.checked:
            return self.checked.eval_sets
        return load_held_out_rows(self.resolved, self.data)

    @cached_property
    def rows_by_domain(self) -> dict[str, Dataset]:
        """Each domain's training rows or, if it has none here, its held-out ones."""
        found: dict[str, Dataset] = {}
        for rows in (self.train, *self.eval_sets.values()):
            for domain, own in rows_by_domain(rows).items():
                found.setdefault(domain, own)
        return found

    @property
    def _last_row(self) -> int | None:
        """Where the stream of rows ends, if the run's length is in epochs."""
        return self.epochs * len(self.train) if self.epochs and not self.whole_batches else None

    def last_step(self, step: int = 0, position: int = 0) -> int | None:
        """The run's length, if it has one, given that `step` steps have read `position` rows."""
        if not self.epochs:
            return self.steps
        if self._last_row is None:
            end_of_epochs = self.epochs * max(1, len(self.train) // self.batch_size)
        else:
            end_of_epochs = step + max(0, math.ceil((self._last_row - position) / self.batch_size))
        return min(end_of_epochs, self.steps or end_of_epochs)

    def learning_rate(self, role: str, step: int, position: int) -> float:
        """The learning rate of a step that leaves the stream of rows at `position`."""
        end: float | None = self.last_step(step, position)
        if self._last_row and self.resolved.graph.group_filter:
            # Tied rows use up the epochs too, so the end is where they run out at the pace so far.
            end = min(max(step, step * self._last_row / position), self.steps or math.inf)
        return self.resolved.models[role].config.lr_at(step, end)

    @property
    def known_steps(self) -> int | None:
        """The run's length, as far as that is known without reading more."""
        has_rows = self.checked is not None or "train" in vars(self)
        if has_rows and (self.whole_batches or not self.resolved.graph.group_filter):
            return self.last_step()
        return self.steps

    @property
    def batch_policy(self) -> BatchPolicy:
        """How a step picks its rows. Batches run on across epochs."""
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
        shuffle = bool(self.resolved.trained) if self.data.shuffle is None else self.data.shuffle
        first = positions[0]
        count = positions[-1] - first + 1
        weights = (
            list(self.resolved.domain_shares.values()) if self.resolved.graph.domains else self.data.weights
        )
        if weights:
            rows = mixed_rows_at(first, count, self.train.source_sizes, weights, self.resolved.seed, shuffle)
        else:
            rows = rows_at(first, count, len(self.train), self.resolved.seed, shuffle)
        return self.train.take(rows[np.asarray(positions) - first])

    def check(self) -> None:
        """Finds all that can be wrong with the data and the models' files."""
        engine_choice.require_installed(self.resolved)
        with without_collections():
            _ = self.resolved.specs
            _ = self.resolved.tokenizers
        prepared = self.prepared
        with without_collections():
            _ = self.resolved.checked_specs
            _ = prepared.samplings
            _ = prepared.eval_samplings
            _ = self.resolved.stated_stops
            _ = self.resolved.fingerprints
        refuse_endless_schedules(self.resolved, self.last_step())
        refuse_unclear_pass(self.resolved)
        refuse_unfit_judges(prepared, self.rows_by_domain)


def _has_images(rows: Dataset) -> bool:
    return any(part.lengths.images_mean for part in rows_by_domain(rows).values())
