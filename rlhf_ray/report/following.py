"""Finds the steps in which one prompt was sampled. No file lists them, so each step's `row` column is read."""

import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from .step_file import UNREADABLE, StepFile

SLICE_SECONDS = 0.4  # of one request, so that the page can show progress and the server can answer others
MAX_INDEX_BYTES = 128 * 2**20


class PromptFinder:
    """Remembers which rows each file has, as far as its memory allows, so that the next prompt is found sooner."""

    def __init__(self) -> None:
        self._rows: dict[tuple[str, int, int], np.ndarray] = {}  # by path, inode and time of change
        self._bytes = 0

    def find_visits(self, folder: Path, steps: Mapping[int, str], key: str, first: int) -> dict[str, Any]:
        """Looks through `steps` from step `first` on, for a short while.

        Returns `visits`, each with a step and the rewards of the prompt's samples in it, and `next`, the step to go on
        from, which is None at the end.
        """
        deadline = time.monotonic() + SLICE_SECONDS
        row = int(key.rpartition("/")[2])
        visits: list[dict[str, Any]] = []
        looked = False
        for step, name in steps.items():
            if step < first:
                continue
            if looked and time.monotonic() > deadline:
                return {"visits": visits, "next": step}
            looked = True
            with suppress(*UNREADABLE, KeyError):
                if row in self._read_rows(folder / name) and (rewards := _read_rewards(folder / name, key)):
                    visits.append({"step": step, "rewards": rewards})
        return {"visits": visits, "next": None}

    def _read_rows(self, path: Path) -> np.ndarray:
        status = path.stat()
        stamp = (str(path), status.st_ino, status.st_mtime_ns)
        if stamp in self._rows:
            return self._rows[stamp]
        with StepFile(path) as file:
            rows = np.unique(file.read_column("row").to_numpy())
        rows = rows.astype(np.min_scalar_type(rows.max(initial=0)))
        if self._bytes + rows.nbytes <= MAX_INDEX_BYTES:
            self._rows[stamp] = rows
            self._bytes += rows.nbytes
        return rows


def _read_rewards(path: Path, key: str) -> list[float | None]:
    with StepFile(path) as file:
        samples = file.read_samples(["row", "reward"], file.find_group(key))
        return [sample.get("reward") for _, sample in samples]
