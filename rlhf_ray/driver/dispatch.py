"""Starts the tasks of a step.

Placed calls pass samples to each other through the object store. The driver reads only the columns that its maps take,
and those that it deals out to a call's DP replicas.
"""

import copy
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import ray

from planner.dataflow.tasks import Task

from ..data import Example
from ..errors import JobError, RunError, StepError
from ..experiment.resolved_graph import ResolvedGraph
from ..graph.columns import align_samples, to_table
from ..graph.nodes import BATCH, GROUP_FILTER, GenerateNode, InferNode, MapContext, MapNode, Node, TrainNode
from ..rewards import RewardScorer
from ..worker.calls import CallRequest, deal_call
from .actor_group import ActorGroup
from .deployed import DeployedModels
from .dynamic_sampling import GroupFilter
from .events import TaskEvent
from .failures import FailureWatch
from .record import SampleStore, StepRecord
from .rollouts import RolloutDispatcher
from .scheduler import DrawAgain, WaitForTask


@dataclass
class Dispatcher:
    """Runs `nodes` on one stream of rows, for training or for an evaluation."""

    resolved: ResolvedGraph
    nodes: Mapping[str, Node]
    take: Callable[[int], list[Example]]  # the batch at a position
    # Of a role in a step, after which the stream is at a position.
    learning_rate: Callable[[str, int, int], float]
    deployed: DeployedModels
    rollouts: RolloutDispatcher
    rewards: Mapping[str, RewardScorer]
    states: dict[str, dict[str, Any]]  # the newest of each map, and the batch's position
    failures: FailureWatch
    groups: GroupFilter | None = None  # with dynamic sampling
    evaluated_step: int | None = None  # in an evaluation, whose own steps are its batches
    records: dict[int, StepRecord] = field(default_factory=dict)  # by step

    versions: dict[str, int] = field(default_factory=dict)  # steps trained, of each role and of each replica

    def __call__(self, step: int, task: Task) -> WaitForTask:
        record = self.records.setdefault(step, StepRecord())
        if task.source and task.target:
            self.versions[task.target.name] = self.versions.get(task.source.model, 0)
            moved = ActorGroup(self.deployed.pool, task.target).fill(task, step)
            return lambda: record.note(task.name, step, moved())
        assert task.call
        if task.name == BATCH:
            if any(isinstance(node, GenerateNode) and node.carry for node in self.nodes.values()):
                return _nothing  # partial rollouts pick the step's rows
            if self.groups:
                return partial(self.groups.draw, record, self.states)
            return lambda: self.read_batch(record, self.states[BATCH]["position"])
        if task.name == GROUP_FILTER:
            return partial(self._filter_groups, step, record)
        node, chunk = self.nodes[task.call.name], task.chunk
        if isinstance(node, GenerateNode):
            if not (
                chunk and chunk.number
            ):  # workers keep the order of dispatch, so it will find this version
                replica = self.deployed.deployment.replicas[node.name]
                version = self.versions.get(node.role if replica.home else replica.name, 0)
                record.metrics[node.name] = {"weight_version": version}
            return self._generate(node, task, step, record)
        if task.replicas and self.nodes[str(task.root)].outputs[0] in record:  # its tail has ended already
            task = task.after_tail(self.deployed.plan.calls)
        if isinstance(node, TrainNode):
            return self._train(node, task, step, record)
        finish: WaitForTask = _nothing
        # Where generation ran whole, before a checkpoint or a change of plan, the last chunk takes it all.
        if part := record.part_for(node, chunk):
            finish = (
                partial(self._map, node, step, record, part)
                if isinstance(node, MapNode)
                else self._call(node, step, record, part, task.replicas)
            )

        def finish_and_join() -> None:
            finish()
            if chunk and chunk.last:
                record.join(node)
            if chunk is None or chunk.last:
                self.failures.check(node, record)

        return finish_and_join

    def _generate(self, node: GenerateNode, task: Task, step: int, record: StepRecord) -> WaitForTask:
        wait = self.rollouts.start(node, task, step, record, self.states)

        def finish() -> None:
            wait()
            if task.chunk is None or task.chunk.last:
                self.failures.check(node, record)

        return finish

    def read_batch(self, record: StepRecord, position: int, rows: int | None = None) -> None:
        record.fill(position, self.take(position)[:rows])
        self.states[BATCH] = record.states[BATCH]

    def _filter_groups(self, step: int, record: StepRecord) -> None:
        """A checkpoint may have brought the step's rows already."""
        assert self.groups
        if not (record.positions or self.groups.keep(record, step, self.states)):
            raise DrawAgain

    def _train(self, node: TrainNode, task: Task, step: int, record: StepRecord) -> WaitForTask:
        """An early chunk accumulates the gradients of its groups, as far as they are in the first mini-batch."""
        done = record.accumulated.get(node.name, frozenset())
        if task.chunk is None or task.chunk.last:
            self.versions[node.role] = step
            return self._call(node, step, record, record, None, done)
        part, count = record.part_for(node, task.chunk), len(record.examples)
        if not (part and task.replicas) or count < node.minibatches:
            return _nothing
        ids = part.read([node.sequences.tokens])[node.sequences.tokens.key]
        if not (rows := frozenset(row for row, _ in ids if row < -(-count // node.minibatches))):
            return _nothing
        record.accumulated[node.name] = done | rows
        return self._call(node, step, record, part, task.replicas, rows)

    def _call(
        self,
        node: InferNode | TrainNode,
        step: int,
        record: StepRecord,
        part: SampleStore,
        replicas: tuple[int, ...] | None,
        accumulated: frozenset[int] = frozenset(),
    ) -> WaitForTask:
        sampling = self.rollouts.samplings[node.sequences.sampler] if node.sequences.sampler else None
        lr = 0.0
        if isinstance(node, TrainNode):
            lr = self.learning_rate(node.role, step, record.states[BATCH]["position"])
        request = CallRequest(node, sampling, lr=lr, replicas=replicas, accumulated=accumulated)
        group = ActorGroup(self.deployed.pool, self.deployed.deployment.replicas[node.name])
        at = self.deployed.plan.calls[node.name]
        if at.layout.dp == 1:
            wait = group.call(request, step, part.share(node.inputs))
        else:
            shares = deal_call(request, part.read(node.inputs), self.resolved.specs[node.role].shape, at)
            arguments = {
                dp: (own, ray.put(to_table(columns))) if columns else (own,)
                for dp, (own, columns) in shares.items()
            }
            wait = group.call_each(node.name, step, arguments)

        def finish() -> None:
            reports, tables = wait()
            part.tables.update({value.key: tables for value in node.outputs})
            record.note(node.name, step, reports)

        return finish

    def _map(self, node: MapNode, step: int, record: StepRecord, part: SampleStore) -> None:
        start = time.time()
        ids, inputs = align_samples(part.read(node.inputs), node.inputs)
        state = copy.deepcopy(self.states.get(node.name, dict(node.state)))
        resolved = self.resolved
        context = MapContext(
            step=step if self.evaluated_step is None else self.evaluated_step + 1,
            ids=ids,
            examples=record.examples,
            specs=resolved.specs,
            tokenizers=resolved.tokenizers,
            decoders=resolved.decoders,
            rewards=self.rewards,
            state=state,
            whole_step=part is record and self.evaluated_step is None,
        )
        try:
            outputs = node.compute(context, *inputs)
        except (JobError, RunError):
            raise
        except Exception:
            raise StepError(f"{node.name} failed in step {step}:\n{traceback.format_exc()}") from None
        for value, entries in zip(node.outputs, outputs, strict=True):
            part.columns[value.key] = dict(zip(ids, entries, strict=True))
        if node.state or state:
            self.states[node.name] = record.states[node.name] = state
        part.metrics[node.name], part.weights[node.name] = context.metrics, context.weights
        record.events.append(TaskEvent(node.name, step, None, start, time.time()))


def _nothing() -> None:
    """A chunk with no samples."""
