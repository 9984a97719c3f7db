"""Reads metrics.jsonl and events.jsonl, which a live run is still writing."""

import json
from array import array
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

Series = np.ndarray  # [points, 2]: step and value, by rising step
EVENTS = {"restart": "A restart", "plan": "A change of plan", "edit": "An edit of the job's code"}


class MetricsReader:
    """Holds a run's metrics, and reads only the lines that are new."""

    def __init__(self, path: Path) -> None:
        self.series: dict[str, Series] = {}
        self._path = path
        self._stamp: tuple[int, int, int] | None = None
        self._offset = 0
        self._last_line = b""

    def read_new_lines(self) -> bool:
        """Returns whether the file has changed. A line that a crash cut short is left out, and so is a null."""
        if not self._path.exists():
            return False
        status = self._path.stat()
        stamp = (status.st_ino, status.st_size, status.st_mtime_ns)
        if stamp == self._stamp:
            return False
        with self._path.open("rb") as file:
            # A resume writes the file anew, without the steps that it takes again.
            if not (self._stamp and self._stamp[0] == status.st_ino and self._still_has_last_line(file)):
                self.series = {}
                self._offset = 0
                self._last_line = b""
            file.seek(self._offset)
            added = self._read_points(file)
        for name in list(added):
            numbers = added.pop(name)  # so that a long run is not held twice
            earlier = self.series.get(name, np.empty((0, 2)))
            points = _by_rising_step(np.concatenate([earlier, np.frombuffer(numbers).reshape(-1, 2)]))
            if len(points):
                self.series[name] = points
        self._stamp = stamp
        return True

    def _still_has_last_line(self, file: BinaryIO) -> bool:
        file.seek(self._offset - len(self._last_line))
        return file.read(len(self._last_line)) == self._last_line

    def _read_points(self, file: BinaryIO) -> dict[str, array]:
        """By metric, steps and values in turn."""
        points: dict[str, array] = defaultdict(lambda: array("d"))
        for text in file:
            # A line without its end may still be growing, so it is read again next time.
            if text.endswith(b"\n"):
                self._offset += len(text)
                self._last_line = text
            with suppress(ValueError, TypeError, KeyError, AttributeError, OverflowError):
                line = json.loads(text)
                step = int(line.pop("step"))
                for name, value in line.items():
                    if isinstance(value, (int, float)):
                        points[name].extend((step, float(value)))
        return points


def read_series(path: Path) -> dict[str, Series]:
    reader = MetricsReader(path)
    reader.read_new_lines()
    return reader.series


def read_events(path: Path) -> list[dict[str, Any]]:
    """Restarts, changes of plan and edits, each with the step after which it came."""
    events = {}
    stored = path.read_bytes() if path.exists() else b""
    for text in stored.splitlines():
        with suppress(ValueError, TypeError, KeyError):
            line = json.loads(text)
            step = int(line["step"])
            kind = line["event"]
            events[step, kind] = {"step": step, "kind": kind, "text": f"{EVENTS[kind]} after step {step}"}
    return list(events.values())


def last_step(series: dict[str, Series]) -> int:
    return int(max((points[-1, 0] for points in series.values()), default=0))


def _by_rising_step(points: Series) -> Series:
    """Only finite values. Of two for one step, the later."""
    newest_first = points[np.isfinite(points[:, 1])][::-1]
    _, places = np.unique(newest_first[:, 0], return_index=True)
    return newest_first[places]
