"""Tells whether loading some code has made anything that forked processes would lack or share.

A fork has none of its parent's threads, and cannot use its CUDA context, which shows as threads and open devices.
It shares the parent's connections, files and scratch folders with its siblings, and loses the seed of `random`.
"""

import os
import random
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from ..util.processes import child_pids

# pyarrow's allocator starts this thread, and does without it after a fork.
_HARMLESS_THREAD = "jemalloc_bg_thd"
_SCRATCH_EVENTS = ("tempfile.mkdtemp", "tempfile.mkstemp")


class ForkSafetyCheck:
    """Make it before the code is loaded, and ask it afterwards."""

    def __init__(self) -> None:
        self._before = _process_footprint()
        self._scratch_paths: list[str] = []
        sys.addaudithook(self._note_scratch_path)

    def is_safe_to_fork(self) -> bool:
        if any(Path(path).exists() for path in self._scratch_paths):
            return False
        self._scratch_paths = []
        return _process_footprint() == self._before

    def _note_scratch_path(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in _SCRATCH_EVENTS and len(self._scratch_paths) < 100:
            self._scratch_paths.append(os.fsdecode(arguments[0]))


def _process_footprint() -> dict[str, Any]:
    _, numpy_words, numpy_place, *_ = np.random.get_state()
    return {
        "threads": _count_threads(),
        "descriptors": psutil.Process().num_fds(),
        "children": child_pids(os.getpid()),
        "random": random.getstate(),
        "numpy.random": (np.asarray(numpy_words).tobytes(), numpy_place),
    }


def _count_threads() -> int:
    count = 0
    for thread in psutil.Process().threads():
        name = ""
        with suppress(OSError):
            name = Path(f"/proc/self/task/{thread.id}/comm").read_text().strip()
        if name != _HARMLESS_THREAD:
            count += 1
    return count
