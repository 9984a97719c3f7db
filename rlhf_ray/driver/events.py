"""When each task ran, and how long it took."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple


class TaskEvent(NamedTuple):
    task: str
    step: int
    device: int | None  # None is the driver, or its helpers
    start: float  # seconds since the epoch
    end: float
    part: int = 0  # shared by the events of work that was sent to its devices at one time


def task_seconds(events: Iterable[TaskEvent]) -> dict[str, float]:
    """Each task's time on its slowest device."""
    by_device: defaultdict[tuple[str, int | None], float] = defaultdict(float)
    for event in events:
        by_device[event.task, event.device] += event.end - event.start
    seconds: dict[str, float] = {}
    for (task, _), spent in by_device.items():
        seconds[task] = max(seconds.get(task, 0.0), spent)
    return seconds


def working_seconds(events: Iterable[TaskEvent]) -> dict[str, float]:
    """Each task's time as the planner counts it: the sum over its parts, each from when all its devices had begun.

    Only this compares the clocks of nodes.
    """
    parts: defaultdict[tuple[str, int], list[TaskEvent]] = defaultdict(list)
    for event in events:
        parts[event.task, event.part].append(event)
    seconds: defaultdict[str, float] = defaultdict(float)
    for (task, _), own in parts.items():
        starts: dict[int | None, float] = {}
        for event in own:
            starts.setdefault(event.device, event.start)
        all_started = max(starts.values())
        later = [event._replace(start=min(max(event.start, all_started), event.end)) for event in own]
        seconds[task] += task_seconds(later)[task]
    return dict(seconds)
