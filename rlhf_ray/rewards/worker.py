"""The program of a reward process. User code runs in its main thread, where signals work."""

import contextlib
import os
import pickle
import signal
import time
from multiprocessing.connection import Connection

import psutil

from ..errors import JobError, RunError
from ..util.user_code import load_object, user_traceback
from .conventions import UserFunction
from .replies import ScoreFailure

_WATCH_SECONDS = 0.25


def main(descriptor: int, parent: int) -> None:
    _fork_watchdog(descriptor, parent)
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    with contextlib.suppress(EOFError, ConnectionError):
        _serve(connection)
    kill_tree(os.getpid())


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


def _serve(connection: Connection) -> None:
    setup = connection.recv_bytes()
    try:
        target, *settings = pickle.loads(setup)
        loaded = load_object(target, by_value=False) if isinstance(target, str) else target
        function = UserFunction(loaded, *settings)
    except Exception as error:
        connection.send(error if isinstance(error, JobError) else JobError(user_traceback(error)))
        return
    connection.send((function.per_sample, function.is_async))
    while True:
        request = connection.recv_bytes()
        reply: object
        try:
            reply = function(*pickle.loads(request))
        except RunError as error:
            reply = error
        except BaseException as error:  # timeouts in user code often derive from BaseException
            reply = ScoreFailure(user_traceback(error))
        connection.send(reply)


def _fork_watchdog(descriptor: int, parent: int) -> None:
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
