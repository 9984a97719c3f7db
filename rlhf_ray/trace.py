"""A run's tasks as a Chrome trace, which Perfetto opens: one row for each device, and one for each map."""

import json
from collections import deque
from pathlib import Path

from .files import atomic_file
from .runtime.dispatch import Event

KEPT_STEPS = 50  # the latest


class Trace:
    def __init__(self) -> None:
        self._steps: deque[list[Event]] = deque(maxlen=KEPT_STEPS)

    def add(self, events: list[Event]) -> None:
        self._steps.append(events)

    def write(self, path: Path) -> None:
        events = [event for step in self._steps for event in step]
        if not events:
            return
        origin = min(event.start for event in events)
        maps = sorted({event.task for event in events if event.device is None})
        rows = {(0, event.device): f"device {event.device}" for event in events if event.device is not None}
        rows |= {(1, index): name for index, name in enumerate(maps)}
        entries = [
            *(
                {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}
                for pid, name in enumerate(["workers", "driver"])
            ),
            *(
                {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": name}}
                for (pid, tid), name in rows.items()
            ),
            *(
                {
                    "ph": "X",
                    "name": event.task,
                    "pid": int(event.device is None),
                    "tid": maps.index(event.task) if event.device is None else event.device,
                    "ts": round((event.start - origin) * 1e6),
                    "dur": round((event.end - event.start) * 1e6),
                    "args": {"step": event.step},
                }
                for event in events
            ),
        ]
        with atomic_file(path) as partial:
            partial.write_text(
                json.dumps({"traceEvents": entries, "otherData": {"version": 1}}), encoding="utf-8"
            )
