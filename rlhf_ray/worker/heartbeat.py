"""A worker's heartbeat: a thread that tells the driver, while a task runs, how far it is and where it stands."""

import linecache
import pickle
import sys
import threading
import time
import traceback
from contextlib import suppress
from itertools import count
from pathlib import PurePath
from typing import NamedTuple

import ray

from ..cluster.ray_internals import put_shared_value
from ..util.progress import PROGRESS

BEAT_SECONDS = 1.0
_COLLECTIVES = "torch/distributed/"
_RAY_FOLDER = f"{PurePath(ray.__file__).parent}/"


class Heartbeat(NamedTuple):
    """What a worker says of itself once a second."""

    number: int
    notes: int  # of progress, counted since the process began
    task: str
    task_seconds: float
    done: dict[str, int]
    place: str  # the function that the worker is in; empty while it waits for others


def start_heartbeat(key: str) -> None:
    """Beats under that key for as long as the process lives. Call it from the thread that runs the tasks."""
    thread = threading.Thread(target=_beat, args=(key, threading.get_ident()), name="heartbeat", daemon=True)
    thread.start()


def _beat(key: str, watched_thread: int) -> None:
    for number in count():
        heartbeat = Heartbeat(
            number=number,
            notes=PROGRESS.notes,
            task=PROGRESS.task,
            task_seconds=time.monotonic() - PROGRESS.task_start,
            done=dict(PROGRESS.done),
            place=_place_of(watched_thread),
        )
        # While a link is down, the driver's watch on the hosts decides.
        with suppress(ray.exceptions.RayError):
            put_shared_value(key, pickle.dumps(heartbeat))
        time.sleep(BEAT_SECONDS)


def _place_of(thread: int) -> str:
    """A thread's innermost frame that is not Ray's. A worker with no task has none."""
    for frame, line in traceback.walk_stack(sys._current_frames()[thread]):  # noqa: SLF001
        file = frame.f_code.co_filename
        # Some instructions belong to no line.
        source = linecache.getline(file, line or 0)
        # The wait for a collective's handle has no frame of its own.
        if _COLLECTIVES in file or source.rstrip().endswith(".wait()"):
            break
        if not file.startswith(_RAY_FOLDER):
            return f"{frame.f_code.co_name} ({PurePath(file).name}:{line})"
    return ""
