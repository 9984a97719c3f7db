"""Starts the tasks of a step, on the samples that the rollout buffer has ready for each.

The scheduler's thread calls it, and all that goes to workers is submitted before it returns. It handles only metadata:
tokens pass from task to task through the object store.
"""

import copy
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import ray

from planner.dataflow.graph import SELECT
from planner.dataflow.tasks import Task

from ..buffer.groups import SampleSet
from ..buffer.metrics import MetricTotals
from ..buffer.rollout_buffer import RolloutBuffer
from ..engines.messages import SamplingParams
from ..errors import StepError
from ..experiment.resolved_graph import ResolvedGraph
from ..graph.nodes import BATCH, GenerateNode, InferNode, JudgeNode, MapNode, Node, TrainNode
from ..worker.helper import MapRequest
from ..worker.requests import BatchRequest, CallInputs
from .actor_group import ActorGroup
from .deployed import DeployedModels
from .events import TaskEvent
from .failures import FailureWatch
from .helpers import HelperPool
from .images import images_for, start_encoding
from .judging import JudgeDispatcher
from .record import EndedStep, StepRecord
from .rounds import RoundDispatcher
from .scheduler import TaskOutcome, WaitForTask
from .selection import RowSelector


@dataclass
class Dispatcher:
    """Runs `nodes` on one stream of rows, for training or for an evaluation."""

    resolved: ResolvedGraph
    nodes: Mapping[str, Node]
    buffer: RolloutBuffer
    rounds: RoundDispatcher
    deployed: DeployedModels
    helpers: HelperPool
    failures: FailureWatch
    # Of a role in a step, after which the stream is at a position.
    learning_rate: Callable[[str, int, int], float]
    states: dict[str, dict[str, Any]] = field(default_factory=dict)  # the newest of each map
    versions: dict[str, int] = field(default_factory=dict)  # steps trained, of each role and of each replica
    evaluated_step: int | None = None  # in an evaluation, whose own steps are its batches
    records: dict[int, StepRecord] = field(default_factory=dict)  # by step

    def __post_init__(self) -> None:
        self._selector = RowSelector(
            self.buffer, self.resolved.graph.group_filter, self.resolved.domain_shares
        )
        self._judges = JudgeDispatcher(self.deployed, self.rounds.stream)
        self._loop_has_ended = False

    def __call__(self, step: int, task: Task) -> WaitForTask:
        record = self.records.setdefault(step, StepRecord(step))
        self._end_loops_generation()
        if task.call is None:
            return self._start_transfer(task, record)
        if task.call.name == BATCH:
            return partial(self.buffer.begin_round, step)
        if task.call.name == SELECT:
            return partial(self._select_rows, task, record)
        if task.call.is_tower:
            return start_encoding(self.deployed, task.call.name, self.buffer.groups_at_hand(step), record)
        node = self.nodes[task.call.name]
        if isinstance(node, GenerateNode):
            return self._start_generation(node, task, record)
        if isinstance(node, MapNode):
            return partial(self._run_map, node, task, record)
        if task.replicas and task.root not in record.generating:  # its tail has ended already
            task = task.after_tail(self.deployed.plan.calls)
        if isinstance(node, TrainNode):
            return self._start_training(node, task, record)
        samples = self.buffer.take_samples(node, step, task.chunk)
        if isinstance(node, JudgeNode):
            return self._judges.start_chunk(node, samples, task.replicas, record)
        request = BatchRequest(node, self._sampling_of(node), replicas=task.replicas)
        return self._submit_batch(request, samples, record)

    def end_step(self, step: int) -> EndedStep:
        return EndedStep(self.records.pop(step), self.buffer.end_step(step))

    def _start_transfer(self, task: Task, record: StepRecord) -> WaitForTask:
        assert task.source and task.target
        self.versions[task.target.name] = self.versions.get(task.source.model, 0)
        wait_for_reports = ActorGroup(self.deployed.pool, task.target).submit_transfer(task, record.step)
        return lambda: record.add_reports(task.name, record.new_part(), wait_for_reports())

    def _start_generation(self, node: GenerateNode, task: Task, record: StepRecord) -> WaitForTask:
        # Workers keep the order of dispatch, so the round will find this version.
        replica = self.deployed.deployment.replicas[node.name]
        version = self.versions.get(node.role if replica.home else replica.name, 0)
        wait_for_chunk = self.rounds.start_chunk(node, task, record, version)

        def wait_and_check() -> None:
            wait_for_chunk()
            if task.is_last_chunk:
                groups = record.unchecked.pop(node.name).values()
                if not self._is_checked_once_picked(node):
                    finished = [group for group in groups if not group.unfinished(node)]
                    self.failures.check_node(node, record.step, finished)

        return wait_and_check

    def _is_checked_once_picked(self, node: GenerateNode) -> bool:
        """A round of partial rollouts ends the short samples, among which failures would be too common."""
        return bool(node.carry) and not self.buffer.policy.max_batches

    def _select_rows(self, task: Task, record: StepRecord) -> TaskOutcome | None:
        if self.buffer.batch(record.step):  # a checkpoint has brought it
            return None
        if not task.is_last_chunk:
            self._selector.judge_groups(record.step)
            return None
        batch = self._selector.end_round(record)
        if batch is None:
            return TaskOutcome.ANOTHER_ROUND
        self._loop_has_ended = True
        partial_sampler = self.resolved.partial_sampler
        if partial_sampler and self._is_checked_once_picked(partial_sampler):
            self.failures.check_node(partial_sampler, record.step, list(batch.groups.values()))
        return None

    def _end_loops_generation(self) -> None:
        """Before the next task, and not where the rows are picked, since that is another thread."""
        if not self._loop_has_ended:
            return
        self._loop_has_ended = False
        for node in self.resolved.samplers:
            if node.name in self.buffer.loop:
                self.deployed.end_generation(node.name)

    def _start_training(self, node: TrainNode, task: Task, record: StepRecord) -> WaitForTask:
        """An early chunk accumulates the gradients of its groups. The last takes all others, and updates."""
        accumulated = record.accumulated.get(node.name, frozenset())
        request = BatchRequest(node, self._sampling_of(node), replicas=task.replicas)
        if task.is_last_chunk:
            batch = self.buffer.batch(record.step)
            assert batch
            self.versions[node.role] = record.step
            lr = self.learning_rate(node.role, record.step, batch.state.consumed)
            samples = SampleSet.whole(batch.groups.values(), max(value.per_row for value in node.inputs))
            return self._submit_batch(replace(request, lr=lr, accumulated=accumulated), samples, record)
        if not task.replicas:
            return _do_nothing
        samples = self.buffer.take_samples(node, record.step, task.chunk)
        record.accumulated[node.name] = accumulated.union(samples.groups)
        return self._submit_batch(request, samples, record)

    def _submit_batch(self, request: BatchRequest, samples: SampleSet, record: StepRecord) -> WaitForTask:
        if not samples:
            return _do_nothing
        node = request.node
        placement = self.deployed.plan.calls[node.name]
        columns = samples.columns(node.inputs)
        replicas = request.replicas or range(placement.layout.dp)
        if placement.layout.dp == 1:
            shares = [ray.put(CallInputs(columns))]
        else:
            shares = self.helpers.deal_samples(
                request, columns, self.resolved.specs[node.role].shape, placement
            )
        inputs = dict(zip(replicas, shares, strict=True))
        request = replace(request, images=images_for(self.deployed, node.role, samples.groups))
        wait_for_chunk = self.deployed.actor_group(node.name).submit_call(request, record.step, inputs)

        def wait_for_outputs() -> None:
            reports, outputs = wait_for_chunk()
            samples.write(outputs)
            record.add_reports(node.name, record.new_part(), reports)

        return wait_for_outputs

    def _sampling_of(self, node: InferNode | TrainNode) -> SamplingParams | None:
        sampler = node.sequences.sampler
        return self.rounds.samplings[sampler] if sampler else None

    def _run_map(self, node: MapNode, task: Task, record: StepRecord) -> None:
        samples = self.buffer.take_samples(node, record.step, task.chunk)
        # A group from a checkpoint may have been judged, and so counted, already.
        in_loop = node.name in self.buffer.loop
        counted = [row for row, group in samples.groups.items() if in_loop and group.judged is not None]
        if counted:
            self._compute_map(node, samples.of_rows(counted), task, record)
        fresh = samples.of_rows(sorted(samples.groups.keys() - counted))
        if fresh:
            record.metrics[node.name].merge(self._compute_map(node, fresh, task, record))
        record.unchecked.setdefault(node.name, {}).update(fresh.groups)
        if task.is_last_chunk:
            self.failures.check_node(node, record.step, list(record.unchecked.pop(node.name).values()))

    def _compute_map(self, node: MapNode, samples: SampleSet, task: Task, record: StepRecord) -> MetricTotals:
        start = time.time()
        request = MapRequest(
            node=node,
            step=record.step if self.evaluated_step is None else self.evaluated_step + 1,
            ids=samples.ids,
            examples=samples.examples,
            columns=samples.columns(node.inputs),
            state=copy.deepcopy(self.states.get(node.name, dict(node.state))),
            whole_step=task.chunk is None and self.evaluated_step is None,
        )
        try:
            result = self.helpers.run_map(request)
        except StepError as error:
            if not node.domains:
                raise
            domains = " and ".join(sorted(samples.by_domain()))
            raise StepError(f"In the domain {domains}: {error}") from None
        samples.write(result.columns)
        if node.state or result.state:
            self.states[node.name] = result.state
            record.states[node.name] = result.state
        record.events.append(TaskEvent(node.name, record.step, None, start, time.time()))
        return result.metrics


def _do_nothing() -> None:
    """Waits for a chunk with no samples."""
