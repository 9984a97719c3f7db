"""When each task ran, and how long it took."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple


class TaskEvent(NamedTuple):
    task: str
    step: int
    device: int | None  # None is the driver
    start: float  # seconds since the epoch
    end: float


def task_seconds(events: Iterable[TaskEvent], without_waits: bool = False) -> dict[str, float]:
    """Each task's time on its slowest device.

    `without_waits` leaves out what a device waited for the others to start. Only that compares nodes' clocks.
    """
    by_task: dict[str, dict[int | None, list[TaskEvent]]] = defaultdict(lambda: defaultdict(list))
    for event in events:
        by_task[event.task][event.device].append(event)
    seconds = {}
    for task, by_device in by_task.items():
        all_started = max(own[0].start for own in by_device.values()) if without_waits else float("-inf")
        seconds[task] = max(_seconds_after(all_started, own) for own in by_device.values())
    return seconds


def _seconds_after(moment: float, events: list[TaskEvent]) -> float:
    return sum(max(0.0, event.end - max(event.start, moment)) for event in events)
