"""The program of a reward process. User code runs in its main thread, where signals work."""

import contextlib
import os
import pickle
import sys
from functools import partial
from multiprocessing.connection import Connection

from ..errors import JobError, RunError
from ..util.processes import fork_watchdog, kill_tree
from ..util.user_code import load_object, user_traceback
from .conventions import UserFunction
from .replies import ScoreFailure

AT_BREAKPOINT = "at a breakpoint"  # a message that lifts the call's timeout


def main(descriptor: int, parent: int) -> None:
    fork_watchdog(descriptor, parent)
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    with contextlib.suppress(EOFError, ConnectionError):
        _serve(connection)
    kill_tree(os.getpid())


def _serve(connection: Connection) -> None:
    setup = connection.recv_bytes()
    try:
        interactive, target, *settings = pickle.loads(setup)
        if os.environ.get("PYTHONBREAKPOINT", "ray.").startswith("ray."):  # importing Ray sets it
            sys.breakpointhook = partial(_at_breakpoint, connection if interactive else None)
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
            reply = ScoreFailure.of_error(error)
        connection.send(reply)


def _at_breakpoint(connection: Connection | None) -> None:
    import pdb

    if connection is None:
        raise RunError("has reached breakpoint(), which has a terminal only under `rlhf-ray check`.")
    connection.send(AT_BREAKPOINT)
    pdb.Pdb().set_trace(sys._getframe(1))  # noqa: SLF001
