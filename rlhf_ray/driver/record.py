"""What the driver notes of a step while it runs. The samples themselves are the rollout buffer's."""

import threading
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from planner.engines.drafting import DraftTally

from ..buffer.groups import Group, SampleSet
from ..buffer.metrics import MetricTotals
from ..buffer.rollout_buffer import ClosedBatch
from ..graph.nodes import GenerateNode, Value
from ..worker.requests import TaskReport
from .events import TaskEvent


@dataclass
class StepRecord:
    step: int
    metrics: defaultdict[str, MetricTotals] = field(
        default_factory=lambda: defaultdict(MetricTotals)
    )  # by node
    states: dict[str, dict[str, Any]] = field(default_factory=dict)  # as each map left its own
    events: list[TaskEvent] = field(default_factory=list)
    sent_bytes: int = 0
    drafts: dict[str, DraftTally] = field(default_factory=dict)  # by generate call
    generating: set[str] = field(default_factory=set)  # the calls whose round is under way
    accumulated: dict[str, frozenset[int]] = field(default_factory=dict)  # by train call, its early rows
    unchecked: dict[str, dict[int, Group]] = field(
        default_factory=dict
    )  # by node, since its failures were judged
    _parts: int = 0
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def new_part(self) -> int:
        """A number for work that is sent to its devices at one time."""
        with self._lock:
            self._parts += 1
            return self._parts

    def add_reports(self, task: str, part: int, reports: Iterable[TaskReport]) -> None:
        with self._lock:
            for report in reports:
                self.events.append(TaskEvent(task, self.step, report.device, report.start, report.end, part))
                self.sent_bytes += report.sent_bytes
                self.metrics[task].merge(report.metrics)
                if report.drafts:
                    self.drafts.setdefault(task, DraftTally()).merge(report.drafts)


@dataclass(frozen=True)
class EndedStep:
    record: StepRecord
    batch: ClosedBatch

    def samples_of(self, sampler: GenerateNode) -> SampleSet:
        return SampleSet.whole(self.batch.groups.values(), sampler.generation.samples_per_prompt)

    def has(self, value: Value) -> bool:
        return all(value.key in group.values for group in self.batch.groups.values())

    def entries(self, value: Value) -> list:
        """All that the step has of a value, in the order of the samples."""
        found = []
        for group in self.batch.groups.values():
            found += [entry for _, entry in sorted(group.values[value.key].items())]
        return found

    def metrics_of(self, node: str) -> dict[str, float]:
        return self.record.metrics[node].results()
