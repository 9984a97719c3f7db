"""The program that loads user code once, and forks a process of it for each socket that it is sent.

So an episode's process starts in milliseconds, shares what the code has loaded, sees nothing that another episode
has changed, and can be killed without harm to the others.
"""

import contextlib
import gc
import os
import pickle
import signal
import socket
import struct
import sys
from typing import Any, NamedTuple, NoReturn

from ..errors import JobError
from ..util.outages import is_outage
from ..util.processes import adopt_orphans, fork_watchdog, kill_tree
from ..util.user_code import user_traceback
from .user_code import UserCode

HEADER = struct.Struct("!Q")  # the length of the pickle that follows
INTERRUPT = signal.SIGUSR1  # ends the call that is running, so that its environment can still be closed


class Interrupted(KeyboardInterrupt):
    """Neither `except Exception` nor an event loop stops it."""


class CallAnswer(NamedTuple):
    result: Any = None
    problem: str = ""  # what it raised
    outage: bool = False


def framed(message: Any) -> bytes:
    data = pickle.dumps(message)
    return HEADER.pack(len(data)) + data


def main(descriptor: int, parent: int) -> None:
    fork_watchdog(descriptor, parent)
    control = socket.socket(fileno=descriptor)
    control.set_inheritable(False)
    with contextlib.suppress(EOFError, ConnectionError):
        try:
            folders, spec = _receive(control)
            sys.path += [folder for folder in folders if folder not in sys.path]
            code = UserCode(pickle.loads(spec))
        except Exception as error:
            control.sendall(framed(_describe_error(error)))
        else:
            control.sendall(framed(""))
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)
            adopt_orphans()  # of a process that has crashed
            gc.freeze()  # a collection would write to every shared page, and so copy it
            while descriptors := socket.recv_fds(control, 1, 1)[1]:
                # If no process can be forked, the socket is closed, and only that episode fails.
                with socket.socket(fileno=descriptors[0]) as connection, contextlib.suppress(OSError):
                    if not os.fork():
                        control.close()
                        _serve(code, connection)
    kill_tree(os.getpid())


def _serve(code: UserCode, connection: socket.socket) -> NoReturn:
    """Answers each (method, arguments) with a CallAnswer. User code runs in the main thread."""
    running = False

    def interrupt(*_: Any) -> None:
        if running:
            raise Interrupted

    try:
        os.setsid()
        connection.set_inheritable(False)
        adopt_orphans()
        # Or its own children would hide that it has died.
        os.register_at_fork(after_in_child=connection.close)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(INTERRUPT, interrupt)
        connection.sendall(framed(os.getpid()))
        while True:
            method, args, kwargs = _receive(connection)
            try:
                running = True
                reply = framed(CallAnswer(getattr(code, method)(*args, **kwargs)))
                running = False
            except BaseException as error:
                running = False
                reply = framed(CallAnswer(problem=_describe_error(error), outage=is_outage(error)))
            connection.sendall(reply)
    finally:
        kill_tree(os.getpid())
        os._exit(0)


def _describe_error(error: BaseException) -> str:
    return str(error) if isinstance(error, JobError) else user_traceback(error)


def _receive(connection: socket.socket) -> Any:
    def exactly(count: int) -> bytearray:
        data = bytearray()
        while len(data) < count:
            if not (part := connection.recv(count - len(data))):
                raise EOFError
            data += part
        return data

    return pickle.loads(exactly(*HEADER.unpack(exactly(HEADER.size))))
