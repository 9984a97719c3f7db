"""Reads the workers' heartbeats, to tell a long task from a hung one and to show how far a long one is.

A task may wait, through others, for any device of the pool. So progress on any device keeps every wait alive. Behind
a device that hangs, all others come to a halt within a step or two, and the limit counts from then.
"""

import logging
import pickle
import threading
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping

from planner.hardware.cluster import format_devices

from ..cluster.ray_internals import delete_shared_values, get_shared_values
from ..worker.heartbeat import BEAT_SECONDS, Heartbeat

log = logging.getLogger(__name__)

READ_SECONDS = 5.0  # between two readings; a shorter wait needs none
REPORT_SECONDS = 60.0  # between two lines on a long task
_MOST_PLACES = 3  # that an error lists


class ProgressWatch:
    """The newest heartbeats of a pool. Every thread that waits for the pool may call it."""

    def __init__(self) -> None:
        self.predicted_seconds: Mapping[str, float] = {}  # by call, under the plan in force
        self._prefix = f"heartbeat/{uuid.uuid4().hex}/"
        self._lock = threading.Lock()
        self._beats: dict[int, Heartbeat] = {}  # the newest, by device
        self._heard_at: dict[int, float] = {}  # when each was read
        # The monotonic times of the last reading, of the last one that showed progress, and of the last report.
        self._read_at = 0.0
        self._progressed_at = 0.0
        self._reported_at = 0.0

    def key_of(self, device: int) -> str:
        return f"{self._prefix}{device}"

    def is_stalled(self, devices: Iterable[int], since: float, timeout: float) -> bool:
        """Whether none of the devices has made progress for `timeout` seconds of a wait that began at `since`."""
        interval = min(READ_SECONDS, timeout / 4)
        with self._lock:
            if time.monotonic() - max(since, self._read_at) >= interval:
                self._read_beats(devices)
                self._report_long_tasks()
            return self._read_at - max(since, self._progressed_at) >= timeout

    def describe_stall(self, pending: Collection[int], timeout: float) -> str:
        """Names the devices that do not merely wait for others, where the heartbeats show them."""
        patience = max(timeout / 2, 3 * BEAT_SECONDS)
        states: dict[str, list[int]] = defaultdict(list)
        with self._lock:
            for device in sorted({*pending, *self._beats}):
                if self._read_at - self._heard_at.get(device, 0.0) > patience:
                    states["no sign of life"].append(device)
                elif self._beats[device].place:
                    states[f"in {self._beats[device].place}"].append(device)
        if not states:
            return f"All of {name_devices(pending)} wait for a collective or a task."
        # The odd one out is the likeliest cause.
        rarest = sorted(states, key=lambda state: len(states[state]))[:_MOST_PLACES]
        return " ".join(f"On {name_devices(states[state])}: {state}." for state in rarest)

    def close(self) -> None:
        delete_shared_values(self._prefix)

    def _read_beats(self, devices: Iterable[int]) -> None:
        keys = {device: self.key_of(device) for device in devices}
        values = get_shared_values(list(keys.values()))
        before = self._beats
        self._beats = {device: pickle.loads(values[key]) for device, key in keys.items() if key in values}
        self._read_at = time.monotonic()
        for device, beat in self._beats.items():
            if device not in before or beat.number != before[device].number:
                self._heard_at[device] = self._read_at
            if device not in before or beat.notes != before[device].notes:
                self._progressed_at = self._read_at

    def _report_long_tasks(self) -> None:
        if self._read_at - self._reported_at < REPORT_SECONDS:
            return
        beats_by_task = defaultdict(list)
        for beat in self._beats.values():
            if beat.task and beat.task_seconds >= REPORT_SECONDS:
                beats_by_task[beat.task].append(beat)
        for task, beats in beats_by_task.items():
            self._reported_at = self._read_at
            log.info("%s", _progress_line(task, beats, self.predicted_seconds.get(task)))


def name_devices(devices: Iterable[int]) -> str:
    numbers = sorted(devices)
    whole = range(numbers[0], numbers[-1] + 1)
    listed = format_devices(whole) if len(whole) == len(numbers) else ", ".join(map(str, numbers))
    return f"devices {listed}" if len(numbers) > 1 else f"device {listed}"


def _progress_line(task: str, beats: list[Heartbeat], predicted_seconds: float | None) -> str:
    line = f"{task} has run for {_duration(max(beat.task_seconds for beat in beats))}"
    if predicted_seconds:
        line += f", of {_duration(predicted_seconds)} predicted"
    done: Counter[str] = Counter()
    for beat in beats:
        done.update(beat.done)
    if done:
        line += ". Done so far: " + ", ".join(f"{count:,} {unit}" for unit, count in sorted(done.items()))
    return f"{line}."


def _duration(seconds: float) -> str:
    return f"{seconds / 60:.0f} min" if seconds >= 90 else f"{seconds:.0f} s"
