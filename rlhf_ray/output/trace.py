"""A run's tasks as a Chrome trace, which Perfetto opens: one row for each device, and one for each map."""

import json
import math
import time
from collections import deque
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

from ..driver.events import TaskEvent
from ..util.files import atomic_file

VERSION = 1
KEPT_STEPS = 50  # the latest
REFRESH_SECONDS = 60.0


class ChromeTrace:
    def __init__(self, path: Path, step: int) -> None:
        """Goes on from the trace at `path`, without what it holds of the steps after `step`."""
        self._path, self._written = path, -math.inf
        self._steps: deque[list[TaskEvent]] = deque(maxlen=KEPT_STEPS)
        with suppress(OSError, ValueError, LookupError, TypeError):  # no run fails for the sake of its trace
            kept = [event for event in _events(json.loads(path.read_bytes())) if event.step <= step]
            self._steps.extend(list(events) for _, events in groupby(kept, lambda event: event.step))

    def add(self, events: list[TaskEvent]) -> None:
        self._steps.append(events)
        if time.monotonic() > self._written + REFRESH_SECONDS:
            self.write()

    def write(self) -> None:
        events = [event for step in self._steps for event in step]
        if events:
            with atomic_file(self._path) as partial:
                partial.write_text(json.dumps(_chrome(events)), encoding="utf-8")
            self._written = time.monotonic()


def _chrome(events: list[TaskEvent]) -> dict[str, Any]:
    origin = min(event.start for event in events)
    maps = sorted({event.task for event in events if event.device is None})
    rows = {(0, event.device): f"device {event.device}" for event in events if event.device is not None}
    rows |= {(1, index): name for index, name in enumerate(maps)}
    entries: list[dict[str, Any]] = []
    for pid, name in enumerate(["workers", "driver"]):
        entries.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}})
    for (pid, tid), name in rows.items():
        entries.append({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": name}})
    for event in events:
        pid, tid = (1, maps.index(event.task)) if event.device is None else (0, event.device)
        times = {"ts": round((event.start - origin) * 1e6), "dur": round((event.end - event.start) * 1e6)}
        entries.append(
            {"ph": "X", "name": event.task, "pid": pid, "tid": tid, **times, "args": {"step": event.step}}
        )
    return {"traceEvents": entries, "otherData": {"version": VERSION, "origin": origin}}


def _events(chrome: dict[str, Any]) -> list[TaskEvent]:
    origin = chrome["otherData"]["origin"]
    return [
        TaskEvent(
            entry["name"],
            entry["args"]["step"],
            None if entry["pid"] else entry["tid"],
            origin + entry["ts"] / 1e6,
            origin + (entry["ts"] + entry["dur"]) / 1e6,
        )
        for entry in chrome["traceEvents"]
        if entry["ph"] == "X"
    ]
