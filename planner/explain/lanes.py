"""The lanes of a timeline, which the terminal and the page both draw."""

from collections.abc import Sequence
from itertools import groupby

from ..hardware.cluster import format_devices
from ..plan import TimelineSpan


def timeline_lanes(timeline: Sequence[TimelineSpan]) -> list[tuple[range, list[TimelineSpan]]]:
    """Runs of devices that do the same, each with its tasks. Then each map, in a lane with no devices."""
    tasks: dict[int, list[TimelineSpan]] = {}
    for task in timeline:
        for device in task.devices:
            tasks.setdefault(device, []).append(task)
    found = []
    for _, run in groupby(sorted(tasks), key=lambda device: [id(task) for task in tasks[device]]):
        devices = list(run)
        found.append((range(devices[0], devices[-1] + 1), tasks[devices[0]]))
    end = max((task.end for task in timeline), default=0.0)
    maps = [task for task in timeline if not task.devices and task.end - task.start > end / 100]
    return found + [(range(0), [task]) for task in maps]


def lane_name(devices: range, tasks: Sequence[TimelineSpan], width: int) -> str:
    """A map runs in the driver, so its lane has its own name."""
    name = format_devices(devices) if devices else tasks[0].name
    return name if len(name) <= width else f"{name[: width - 1]}…"
