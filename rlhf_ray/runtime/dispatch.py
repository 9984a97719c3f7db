"""Starts the tasks of a step, and keeps what they produce until the step ends.

Placed calls pass samples to each other through the object store. Maps run in threads of the driver, which
reads only the columns that they take.
"""

import copy
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ray

from planner.tasks import Task

from ..columns import Columns, align, from_tables, to_table
from ..data import Example
from ..errors import JobError, RunError
from ..nodes import BATCH, Context, Generate, Map, Node, Placed, Train, Value
from ..program import Program
from ..rewards import Reward
from .calls import Request
from .deployed import Deployed
from .group import ActorGroup
from .scheduler import Finish
from .worker import Report


class Event(NamedTuple):
    task: str
    step: int
    device: int | None  # None is the driver
    start: float  # seconds since the epoch
    end: float


@dataclass
class Record:
    """All that one step has produced so far."""

    position: int = 0  # of its first row in the stream of rows
    examples: list[Example] = field(default_factory=list)
    columns: Columns = field(default_factory=dict)  # those that the driver has
    tables: dict[str, list[ray.ObjectRef]] = field(default_factory=dict)  # by a value's key
    states: dict[str, dict[str, Any]] = field(default_factory=dict)  # as each map left its own
    metrics: dict[str, dict[str, float]] = field(default_factory=dict)  # by task
    events: list[Event] = field(default_factory=list)
    sent_bytes: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)

    def fill(self, position: int, examples: list[Example]) -> None:
        self.position, self.examples = position, examples
        self.states[BATCH] = {"position": position + len(examples)}
        sequences = {
            (row, index): sequence
            for row, example in enumerate(examples)
            for index, sequence in enumerate(example.sequences)
        }
        self.columns[f"{BATCH}.row"] = {(row, 0): example.row for row, example in enumerate(examples)}
        self.columns[f"{BATCH}.tokens"] = {id: sequence.ids for id, sequence in sequences.items()}
        self.columns[f"{BATCH}.trained"] = {id: sequence.mask for id, sequence in sequences.items()}

    def read(self, values: Iterable[Value]) -> Columns:
        with self.lock:
            for value in values:
                if value.key not in self.columns:
                    self.columns |= from_tables(ray.get(self.tables[value.key], timeout=600), [value.key])
        return self.columns

    def share(self, values: Iterable[Value]) -> list[ray.ObjectRef]:
        """The tables that hold these values, each once."""
        refs = []
        for value in values:
            if value.key not in self.tables:
                self.tables[value.key] = [ray.put(to_table({value.key: self.columns[value.key]}))]
            refs += self.tables[value.key]
        return list(dict.fromkeys(refs))

    def note(self, task: str, step: int, reports: list[Report]) -> None:
        with self.lock:
            self.events += [Event(task, step, each.device, each.start, each.end) for each in reports]
            self.sent_bytes += sum(each.sent_bytes for each in reports)
            self.metrics[task] = dict(reports[0].metrics)


@dataclass
class Dispatcher:
    """Runs `nodes` on one stream of rows, for training or for an evaluation."""

    program: Program
    nodes: Mapping[str, Node]
    stream: str  # names its randomness
    take: Callable[[int], list[Example]]  # the batch at a position
    deployed: Deployed
    rewards: Mapping[str, Reward]
    states: dict[str, dict[str, Any]]  # the newest of each map, and the batch's position
    records: dict[int, Record] = field(default_factory=dict)  # by step

    def __call__(self, step: int, task: Task) -> Finish:
        record = self.records.setdefault(step, Record())
        if task.target:
            moved = ActorGroup(self.deployed.pool, task.target).fill(task, step)
            return lambda: record.note(task.name, step, moved())
        if task.name == BATCH:
            return lambda: self.read_batch(record, self.states[BATCH]["position"])
        node = self.nodes[task.name]
        if isinstance(node, Map):
            return lambda: self._map(node, step, record)
        return self._call(node, step, record)

    def read_batch(self, record: Record, position: int, rows: int | None = None) -> None:
        record.fill(position, self.take(position)[:rows])
        self.states[BATCH] = record.states[BATCH]

    def _call(self, node: Placed, step: int, record: Record) -> Finish:
        sampler = node.name if isinstance(node, Generate) else node.sequences.sampler
        sampling = self.program.samplings[sampler] if sampler else None
        lr = self.program.lr_at(node.role, step) if isinstance(node, Train) else 0.0
        request = Request(node, sampling, self.stream, record.position, lr)
        group = ActorGroup(self.deployed.pool, self.deployed.deployment.replicas[node.name])
        wait = group.call(request, step, record.share(node.inputs))

        def finish() -> None:
            reports, tables = wait()
            record.tables.update({value.key: tables for value in node.outputs})
            record.note(node.name, step, reports)

        return finish

    def _map(self, node: Map, step: int, record: Record) -> None:
        start = time.time()
        ids, inputs = align(record.read(node.inputs), node.inputs)
        state = copy.deepcopy(self.states.get(node.name, dict(node.state)))
        program = self.program
        context = Context(step, ids, record.examples, program.specs, program.tokenizers, self.rewards, state)
        try:
            outputs = node.compute(context, *inputs)
        except (JobError, RunError):
            raise
        except Exception:
            raise RunError(f"{node.name} failed in step {step}:\n{traceback.format_exc()}") from None
        with record.lock:
            for value, entries in zip(node.outputs, outputs, strict=True):
                record.columns[value.key] = dict(zip(ids, entries, strict=True))
            if node.state or state:
                self.states[node.name] = record.states[node.name] = state
            record.metrics[node.name] = context.metrics
            record.events.append(Event(node.name, step, None, start, time.time()))
