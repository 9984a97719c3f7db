"""The event simulator. It follows the scheduler's rule, which `tasks` states, over the same task graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from heapq import heappop, heappush

import networkx as nx

from ..dataflow.tasks import END, Task, unroll


class UnrolledTasks:
    """A task graph unrolled into flat lists, once, so that many placements can be simulated on it.

    Event `step * len(tasks) + i` is task i of that step. The period is measured over `measured` steps, after
    `warmup`; the steps that follow are there to compete for devices, as they would in a run.
    """

    def __init__(self, graph: nx.MultiDiGraph, warmup: int = 8, measured: int = 12) -> None:
        self.tasks: list[Task] = [task for _, task in graph.nodes(data="task")]
        staleness = max((task.call.staleness for task in self.tasks if task.call), default=0)
        self.first = warmup + staleness
        self.measured = measured * (1 + staleness)
        self.steps = self.first + self.measured + 2 + staleness
        index = {task.name: i for i, task in enumerate(self.tasks)}
        self.end = index[END]
        count = len(self.tasks)
        self.successors: list[list[int]] = [[] for _ in range(self.steps * count)]
        self.waits = [0] * (self.steps * count)
        for (step, source), (later, target) in unroll(graph, range(self.steps)).edges:
            self.successors[step * count + index[source]].append(later * count + index[target])
            self.waits[later * count + index[target]] += 1
        # By the chunk that starts a round of generation, those that wait for more of it: all are one run.
        self.continued: dict[int, list[int]] = {}
        for i, task in enumerate(self.tasks):
            if not task.waits:
                first = i
            else:
                self.continued.setdefault(first, []).append(i)
        self.sources = [event for event, waits in enumerate(self.waits) if not waits]


@dataclass(frozen=True)
class SimulatedRun:
    """When each event of a schedule ended, and the event that it had to wait for last (-1 for none)."""

    schedule: UnrolledTasks
    ends: list[float]
    causes: list[int]

    @property
    def step_seconds(self) -> float:
        schedule = self.schedule
        count = len(schedule.tasks)
        first = schedule.first * count + schedule.end
        return (self.ends[first + schedule.measured * count] - self.ends[first]) / schedule.measured

    def step_ends(self) -> list[float]:
        """When each task ends in one step of the steady state."""
        count = len(self.schedule.tasks)
        first = (self.schedule.first + self.schedule.measured) * count
        return self.ends[first : first + count]

    def critical_path(self) -> list[Task]:
        """The tasks that wait for each other, step after step, and so set the period."""
        tasks = self.schedule.tasks
        cycle = [tasks[event % len(tasks)] for event in self._cycle()[1:]]
        return [task for task in cycle if task.kind != "end"]

    def critical_steps(self) -> int:
        """How many steps one turn of the critical path spans: more than one only where generation lags."""
        cycle = self._cycle()
        return max(1, (cycle[-1] - cycle[0]) // len(self.schedule.tasks))

    def _cycle(self) -> list[int]:
        """Events that waited for each other, from one run of a task to a later run of the same."""
        schedule = self.schedule
        count = len(schedule.tasks)
        events = [(schedule.first + schedule.measured) * count + schedule.end]
        while (cause := self.causes[events[-1]]) >= 0:
            tasks = [event % count for event in events]
            events.append(cause)
            if cause % count in tasks:
                return events[tasks.index(cause % count) :][::-1]
        return events[::-1]


def device_mask(devices: range) -> int:
    return (1 << devices.stop) - (1 << devices.start)


@lru_cache(maxsize=1 << 10)
def _rivals(masks: tuple[int, ...]) -> list[list[int]]:
    """For each task, those that share a device with it."""
    by_mask = {own: [task for task, other in enumerate(masks) if own & other] for own in set(masks)}
    return [by_mask[own] for own in masks]


def simulate(schedule: UnrolledTasks, seconds: Sequence[float], masks: Sequence[int]) -> SimulatedRun:
    """Runs tasks of those durations on those devices (bit masks). Ties go to transfers, then the earlier step."""
    count = len(seconds)
    holds, lasts, masks = list(seconds), [0] * count, list(masks)
    for first, later in schedule.continued.items():
        lasts[first] = len(later)
        for task in later:
            holds[first], masks[task] = holds[first] + seconds[task], 0
    rivals = _rivals(tuple(masks))
    busy_until, last_run = [0.0] * count, [-1] * count
    successors, waits = schedule.successors, schedule.waits.copy()
    ends, causes = [0.0] * len(waits), [-1] * len(waits)
    ready = [0.0] * len(waits)
    yields = [task.target is None for task in schedule.tasks]
    queue = [(0.0, True, event) for event in schedule.sources]
    while queue:
        start, _, event = heappop(queue)
        task = event % count
        for rival in rivals[task]:
            if busy_until[rival] > start:
                start, causes[event] = busy_until[rival], last_run[rival]
        ends[event] = end = start + seconds[task]
        busy_until[task], last_run[task] = start + holds[task], event + lasts[task]
        for successor in successors[event]:
            if end >= ready[successor]:
                ready[successor], causes[successor] = end, event
            waits[successor] -= 1
            if not waits[successor]:
                heappush(queue, (ready[successor], yields[successor % count], successor))
    return SimulatedRun(schedule, ends, causes)
