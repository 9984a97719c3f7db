"""Processes for users' code, which can be killed with all that they have started, and which end with their parent."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import psutil

_WATCH_SECONDS = 0.25

# Not multiprocessing: its fork copies the parent's threads, and its spawn imports the caller's __main__.
_PROGRAM = (
    "import importlib, sys; module, descriptor, parent, *sys.path[:] = sys.argv[1:]; del sys.argv[1:]; "
    "importlib.import_module(module).main(int(descriptor), int(parent))"
)


def start_program(
    module: str, descriptor: int, reads_input: bool = False, /, **defaults: str
) -> subprocess.Popen[bytes]:
    """Runs the module's `main(descriptor, parent)` in a session of its own. `defaults` are for its environment."""
    return subprocess.Popen(
        [sys.executable, "-u", "-c", _PROGRAM, module, str(descriptor), str(os.getpid()), *sys.path],
        stdin=None if reads_input else subprocess.DEVNULL,
        stdout=2,  # standard output is kept for results
        pass_fds=[descriptor],
        start_new_session=True,
        env={"OPENBLAS_NUM_THREADS": "1", **defaults, **os.environ},
    )


def kill_tree(leader: int) -> None:
    """Kill a session's leader, its process group, and descendants that have left the group."""
    descendants = []
    with contextlib.suppress(psutil.Error):
        descendants = psutil.Process(leader).children(recursive=True)
    for process in descendants:
        if process.pid != os.getpid():
            with contextlib.suppress(psutil.Error):
                process.kill()
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def fork_watchdog(descriptor: int, parent: int) -> None:
    """End this process and its children once the parent is gone, even if that was killed.

    A thread could not: user code may hold the interpreter lock for ever, as a regular expression can.
    """
    worker = psutil.Process()
    if os.fork():
        return
    try:
        os.close(descriptor)
        while os.getppid() == worker.pid and worker.ppid() == parent:
            time.sleep(_WATCH_SECONDS)
    finally:
        kill_tree(worker.pid)
        os._exit(0)
