"""Processes that can be killed with all that they have started, and which end with their parent.

A daemon leaves its parent and its process group, but keeps its environment variables. So one variable lists the
marks of those that own a process, and a watchdog kills all that bear its mark.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import psutil

_MARKS = "RLHF_RAY_OWNERS"
_WATCH_SECONDS = 0.25
_START_SECONDS = 300.0
_KILL_SECONDS = 5.0
# A process may start another before it is killed.
_KILL_ROUNDS = 10
_PR_SET_CHILD_SUBREAPER = 36

# Not multiprocessing: its fork copies the parent's threads, and its spawn imports the caller's __main__.
_PROGRAM = (
    "import importlib, sys; module, descriptor, parent, *sys.path[:] = sys.argv[1:]; del sys.argv[1:]; "
    "importlib.import_module(module).main(int(descriptor), int(parent))"
)


class ProcessWatchdog:
    """Kills all that was started with its `environment`: when it is closed, or when this process is gone."""

    def __init__(self) -> None:
        self._mark = uuid.uuid4().hex
        self.environment = _marked_environment(self._mark)
        starter = subprocess.Popen(
            _program_command(__name__, -1),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
            env=os.environ | self.environment,
        )
        starter.wait(_START_SECONDS)

    def close(self) -> None:
        _kill_marked(self._mark)


def main(_: int, parent: int) -> None:
    """The program that starts the process of a `ProcessWatchdog`."""
    if _fork_detached():
        _watch_processes([parent])


def start_program(
    module: str,
    descriptor: int,
    *,
    reads_input: bool = False,
    output: int | None = None,
    defaults: Mapping[str, str] = {},
) -> subprocess.Popen[bytes]:
    """Runs the module's `main(descriptor, parent)` in a session of its own.

    What it prints goes to the descriptor `output`, or else to standard error. `defaults` are for its environment.
    """
    marks = _marked_environment(uuid.uuid4().hex)
    return subprocess.Popen(
        _program_command(module, descriptor),
        stdin=None if reads_input else subprocess.DEVNULL,
        # Standard output is kept for results.
        stdout=2 if output is None else output,
        stderr=output,
        pass_fds=[descriptor],
        start_new_session=True,
        env={"OPENBLAS_NUM_THREADS": "1", **defaults, **os.environ, **marks},
    )


def fork_watchdog(descriptor: int, parent: int) -> None:
    """Kills this program and all that it has started, once it or its parent is gone, even if that was killed.

    A thread could not: user code may hold the interpreter lock for ever, as a regular expression can.
    """
    program = os.getpid()
    if _fork_detached():
        os.close(descriptor)
        _watch_processes([program, parent])


def adopt_orphans() -> None:
    """On Linux, a daemon that this process starts stays its descendant, where `kill_tree` finds it."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def kill_tree(leader: int) -> set[int]:
    """Kills a session's leader, its process group, and descendants that have left the group. Gives its descendants."""
    killed: set[int] = set()
    for _ in range(_KILL_ROUNDS):
        found = _find_descendants([leader]) - killed
        if not found:
            break
        _kill_each(found)
        killed |= found
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)
    return killed


def is_alive(process: psutil.Process) -> bool:
    """False also for one that has ended and is not reaped yet."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def wait_until_gone(killed: Iterable[int]) -> None:
    """A kill takes a moment. This waits for a few seconds at most."""
    deadline = time.monotonic() + _KILL_SECONDS
    for pid in killed:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            while is_alive(process) and time.monotonic() < deadline:
                time.sleep(0.002)


def _program_command(module: str, descriptor: int) -> list[str]:
    return [sys.executable, "-u", "-c", _PROGRAM, module, str(descriptor), str(os.getpid()), *sys.path]


def _marked_environment(mark: str) -> dict[str, str]:
    marks = [*os.environ.get(_MARKS, "").split(), mark]
    # Without SPT_NOENV, a process that sets its title, as Ray's do, writes that over its variables.
    return {_MARKS: " ".join(marks), "SPT_NOENV": "1"}


def _fork_detached() -> bool:
    """True in a new process that is no descendant of this one, so that it outlives whatever kills this tree."""
    child = os.fork()
    if child:
        os.waitpid(child, 0)
        return False
    os.setsid()
    if os.fork():
        os._exit(0)
    nowhere = os.open(os.devnull, os.O_RDWR)
    # Or a reader of the program's output would wait for this process.
    for stream in range(3):
        os.dup2(nowhere, stream)
    return True


def _watch_processes(pids: Sequence[int]) -> None:
    """Once one of them is gone, kills all that bears this process's own mark. Never returns."""
    try:
        watched = [psutil.Process(pid) for pid in pids]
        while all(map(is_alive, watched)):
            time.sleep(_WATCH_SECONDS)
    finally:
        _kill_marked(os.environ[_MARKS].split()[-1])
        os._exit(0)


def _kill_marked(mark: str) -> None:
    """With their descendants, some of which may have other variables. Returns when they have ended."""
    deadline = time.monotonic() + _KILL_SECONDS
    while time.monotonic() < deadline:
        marked = {pid for pid in psutil.pids() if pid != os.getpid() and _bears_mark(pid, mark)}
        if not marked:
            return
        _kill_each(marked | _find_descendants(marked))
        time.sleep(0.02)


def _bears_mark(pid: int, mark: str) -> bool:
    try:
        return mark in psutil.Process(pid).environ().get(_MARKS, "")
    except (psutil.Error, OSError):
        return False


def _kill_each(pids: Iterable[int]) -> None:
    for pid in pids:
        if pid != os.getpid():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)


def _find_descendants(pids: Iterable[int]) -> set[int]:
    found: set[int] = set()
    waiting = list(pids)
    while waiting:
        children = child_pids(waiting.pop()) - found
        found |= children
        waiting += children
    return found


def child_pids(pid: int) -> set[int]:
    """A process's own children. psutil reads every process of the machine for this, so Linux's own list comes first."""
    children: set[int] = set()
    with contextlib.suppress(psutil.Error, OSError):
        if not Path("/proc/thread-self/children").exists():
            return {child.pid for child in psutil.Process(pid).children()}
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with contextlib.suppress(OSError):
                children.update(map(int, (thread / "children").read_text().split()))
    return children
