"""What a step has produced so far, kept until the step ends."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ray

from planner.dataflow.tasks import StreamChunk

from ..data import Example
from ..episodes.summary import EpisodeSummary
from ..graph.columns import Columns, from_tables, merge_columns, to_table
from ..graph.nodes import BATCH, GenerateNode, MapNode, Node, RewardValues, SampleId, Value
from ..rewards.account import RewardAccount
from ..worker.model_worker import TaskReport
from .backlog import Backlog
from .drafts import Drafts
from .events import TaskEvent

FETCH_SECONDS = 600


class CarriedRows(NamedTuple):
    """With partial rollouts, the rows that have begun and are not trained yet, by their places in the stream."""

    backlog: Backlog
    drafts: Drafts


@dataclass
class SampleStore:
    """Values by key, of a whole step or of one chunk of it. A chunk finds in the `whole` what does not stream."""

    whole: SampleStore | None = None
    columns: Columns = field(default_factory=dict)  # those that the driver has
    tables: dict[str, list[ray.ObjectRef]] = field(default_factory=dict)  # those in the object store
    metrics: dict[str, dict[str, float]] = field(default_factory=dict)  # by task
    weights: dict[str, dict[str, int]] = field(default_factory=dict)  # of those metrics, as in MapContext
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def __contains__(self, value: Value) -> bool:
        return value.key in self.columns or value.key in self.tables

    def read(self, values: Iterable[Value]) -> Columns:
        return {value.key: self._home(value).column(value.key) for value in values}

    def share(self, values: Iterable[Value]) -> list[ray.ObjectRef]:
        """The tables that hold these values, each once."""
        return list(dict.fromkeys(ref for value in values for ref in self._home(value).tables_of(value.key)))

    def _home(self, value: Value) -> SampleStore:
        return self if value in self or self.whole is None else self.whole

    def column(self, key: str) -> dict:
        with self._lock:
            if key not in self.columns:
                self.columns[key] = from_tables(ray.get(self.tables[key], timeout=FETCH_SECONDS), [key])[key]
        return self.columns[key]

    def tables_of(self, key: str) -> list[ray.ObjectRef]:
        if key not in self.tables:
            self.tables[key] = [ray.put(to_table({key: self.columns[key]}))]
        return self.tables[key]


@dataclass
class StepRecord(SampleStore):
    position: int = 0  # of its first row in the stream of rows
    examples: list[Example] = field(default_factory=list)
    states: dict[str, dict[str, Any]] = field(default_factory=dict)  # as each map left its own
    events: list[TaskEvent] = field(default_factory=list)
    sent_bytes: int = 0
    accumulated: dict[str, frozenset[int]] = field(
        default_factory=dict
    )  # by train call, the rows it has begun on
    carried: CarriedRows | None = None  # into the next step
    positions: list[int] = field(default_factory=list)  # of its rows, once dynamic sampling has picked them
    weight_versions: list[int] = field(default_factory=list)  # by row, where they differ
    parts: dict[tuple[str, int], SampleStore] = field(
        default_factory=dict
    )  # by each streamed node, and chunk
    _episodes: dict[str, dict[SampleId, EpisodeSummary]] = field(default_factory=dict)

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

    def forget_samples(self) -> None:
        self.columns, self.tables, self._episodes = {}, {}, {}

    def episodes(self, node: GenerateNode) -> dict[SampleId, EpisodeSummary]:
        if node.name not in self._episodes:
            column = self.column(node.output("episode").key)
            self._episodes[node.name] = {id: EpisodeSummary.from_json(column[id]) for id in sorted(column)}
        return self._episodes[node.name]

    def accounts(self, reward: RewardValues | None, ids: Sequence[SampleId]) -> list[RewardAccount]:
        """Of these samples, or none if that reward has not scored them."""
        column = self.column(reward.account.key) if reward and reward.account in self else {}
        return [column[id] for id in ids] if all(id in column for id in ids) else []

    def note(self, task: str, step: int, reports: list[TaskReport]) -> None:
        with self._lock:
            self.events += [TaskEvent(task, step, each.device, each.start, each.end) for each in reports]
            self.sent_bytes += sum(each.sent_bytes for each in reports)
            self.metrics.setdefault(task, {}).update(reports[0].metrics)

    def new_part(self, node: GenerateNode, number: int) -> SampleStore:
        self.parts[node.name, number] = SampleStore(self)
        return self.parts[node.name, number]

    def part_for(self, node: Node, chunk: StreamChunk | None) -> SampleStore | None:
        """Where a task finds its inputs and leaves its outputs; None if it has no samples."""
        if chunk is None:
            return self
        for value in node.inputs:
            if part := self.parts.get((value.node, chunk.number)):
                self.parts[node.name, chunk.number] = part
                return part if part.tables.get(value.key) or part.columns.get(value.key) else None
        return self if chunk.last else None

    def join(self, node: Node) -> None:
        """Once a streamed node's last chunk has ended, its outputs are the whole step's too."""
        parts = [
            part
            for (name, _), part in list(self.parts.items())
            if name == node.name and node.outputs[0] in part
        ]
        keys = [value.key for value in node.outputs]
        if not parts:
            return
        if not isinstance(node, MapNode):
            for key in keys:
                self.tables[key] = [ref for part in parts for ref in part.tables[key]]
            return
        self.columns.update(merge_columns({key: part.columns[key] for key in keys} for part in parts))
        found = self.metrics.setdefault(node.name, {})
        for name in dict.fromkeys(name for part in parts for name in part.metrics[node.name]):
            having = [part for part in parts if name in part.metrics[node.name]]
            values = [part.metrics[node.name][name] for part in having]
            counts = [part.weights[node.name].get(name, len(part.columns[keys[0]])) for part in having]
            found[name] = combined_metric(values, counts)
            self.weights.setdefault(node.name, {})[name] = sum(counts)


def combined_metric(values: list[float], counts: list[int]) -> float:
    """Over parts of a step, an int is summed and a float averaged."""
    if all(type(value) is int for value in values):
        return sum(values)
    total = sum(value * count for value, count in zip(values, counts, strict=True) if count)
    return total / sum(counts) if any(counts) else float("nan")
