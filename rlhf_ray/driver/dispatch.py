"""Starts the tasks of a step.

Placed calls pass samples to each other through the object store. Maps run in threads of the driver, which
reads only the columns that they take.
"""

import copy
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from planner.dataflow.tasks import StreamChunk, Task

from ..data import Example
from ..errors import JobError, RunError
from ..experiment.resolved_graph import ResolvedGraph
from ..graph.columns import align_samples
from ..graph.nodes import BATCH, GenerateNode, MapContext, MapNode, Node, PlacedNode, TrainNode
from ..rewards import RewardScorer
from ..worker.calls import CallRequest
from .actor_group import ActorGroup
from .deployed import DeployedModels
from .events import TaskEvent
from .record import SampleStore, StepRecord
from .scheduler import WaitForTask


@dataclass
class Dispatcher:
    """Runs `nodes` on one stream of rows, for training or for an evaluation."""

    resolved: ResolvedGraph
    nodes: Mapping[str, Node]
    stream: str  # names its randomness
    take: Callable[[int], list[Example]]  # the batch at a position
    deployed: DeployedModels
    rewards: Mapping[str, RewardScorer]
    states: dict[str, dict[str, Any]]  # the newest of each map, and the batch's position
    records: dict[int, StepRecord] = field(default_factory=dict)  # by step

    versions: dict[str, int] = field(default_factory=dict)  # steps trained, of each role and of each replica
    _streams: dict[str, Callable] = field(default_factory=dict)  # waits for a generate call's next chunk

    def __call__(self, step: int, task: Task) -> WaitForTask:
        record = self.records.setdefault(step, StepRecord())
        if task.source and task.target:
            self.versions[task.target.name] = self.versions.get(task.source.model, 0)
            moved = ActorGroup(self.deployed.pool, task.target).fill(task, step)
            return lambda: record.note(task.name, step, moved())
        assert task.call
        if task.name == BATCH:
            return lambda: self.read_batch(record, self.states[BATCH]["position"])
        node, chunk = self.nodes[task.call.name], task.chunk
        finish: WaitForTask = _nothing
        if isinstance(node, GenerateNode):
            new = record if chunk is None else record.new_part(node, chunk.number)
            finish = self._call(node, step, record, new, chunk)
        # Where generation ran whole, before a checkpoint or a change of plan, the last chunk takes it all.
        elif part := record.part_for(node, chunk):
            finish = (
                partial(self._map, node, step, record, part)
                if isinstance(node, MapNode)
                else self._call(node, step, record, part)
            )

        def finish_and_join() -> None:
            finish()
            if chunk and chunk.last:
                record.join(node)

        return finish_and_join

    def read_batch(self, record: StepRecord, position: int, rows: int | None = None) -> None:
        record.fill(position, self.take(position)[:rows])
        self.states[BATCH] = record.states[BATCH]

    def _call(
        self,
        node: PlacedNode,
        step: int,
        record: StepRecord,
        part: SampleStore,
        chunk: StreamChunk | None = None,
    ) -> WaitForTask:
        """A generate call is submitted with its first chunk; its later ones only wait."""
        replica = self.deployed.deployment.replicas[node.name]
        if not (chunk and chunk.number):
            sampler = node.name if isinstance(node, GenerateNode) else node.sequences.sampler
            sampling = self.resolved.samplings[sampler] if sampler else None
            lr = self.resolved.lr_at(node.role, step) if isinstance(node, TrainNode) else 0.0
            request = CallRequest(
                node, sampling, self.stream, record.position, lr, chunk.total if chunk else 1
            )
            self._streams[node.name] = ActorGroup(self.deployed.pool, replica).call(
                request, step, part.share(node.inputs)
            )
            # Workers keep the order of dispatch, so this is the version that the call will find.
            if isinstance(node, TrainNode):
                self.versions[node.role] = step
            elif isinstance(node, GenerateNode):
                version = self.versions.get(node.role if replica.home else replica.name, 0)
                record.metrics[node.name] = {"weight_version": version}
        wait = self._streams[node.name]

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
            step,
            ids,
            record.examples,
            resolved.specs,
            resolved.tokenizers,
            resolved.decoders,
            self.rewards,
            state,
        )
        try:
            outputs = node.compute(context, *inputs)
        except (JobError, RunError):
            raise
        except Exception:
            raise RunError(f"{node.name} failed in step {step}:\n{traceback.format_exc()}") from None
        for value, entries in zip(node.outputs, outputs, strict=True):
            part.columns[value.key] = dict(zip(ids, entries, strict=True))
        if node.state or state:
            self.states[node.name] = record.states[node.name] = state
        part.metrics[node.name] = context.metrics
        record.events.append(TaskEvent(node.name, step, None, start, time.time()))


def _nothing() -> None:
    """A chunk with no samples."""
