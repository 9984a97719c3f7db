"""What a fork server and its processes exchange with their owner. Each message is a pickle after its length."""

import asyncio
import pickle
import signal
import socket
import struct
from typing import Any, NamedTuple

# Ends the call that is running, and leaves its process alive.
INTERRUPT = signal.SIGUSR1
# The first byte of each request to a server. The first comes with a socket, and the second is followed by a pid.
START_PROCESS = b"p"
REPORT_EXIT = b"e"
# A message that may come before an answer: a person is at a debugger, and will take their time.
AT_BREAKPOINT = "at a breakpoint"

_LENGTH = struct.Struct("!Q")
_DEBUGGING_SECONDS = 86_400.0
# A socket refuses a far longer timeout.
_MAX_TIMEOUT_SECONDS = 1e6


class LoadAnswer(NamedTuple):
    """A server's answer to its code."""

    problem: str = ""  # why the code did not load
    can_fork: bool = True  # otherwise the server is itself the only process that it gives


class MethodCall(NamedTuple):
    """A request to a process, for a method of the object that its server has loaded."""

    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class CallAnswer(NamedTuple):
    """A process's answer to a `MethodCall`."""

    result: Any = None
    problem: str = ""  # what it raised
    outage: bool = False


def frame_message(message: Any) -> bytes:
    data = pickle.dumps(message)
    return _LENGTH.pack(len(data)) + data


def receive_message(connection: socket.socket) -> Any:
    """Raises EOFError if the other end has gone."""
    (length,) = _LENGTH.unpack(_receive_exactly(connection, _LENGTH.size))
    return pickle.loads(_receive_exactly(connection, length))


def receive_answer(connection: socket.socket, seconds: float) -> Any:
    """As `receive_message`. Raises TimeoutError after that many seconds, unless a breakpoint is reached."""
    connection.settimeout(min(seconds, _MAX_TIMEOUT_SECONDS))
    while True:
        message = receive_message(connection)
        if message != AT_BREAKPOINT:
            return message
        connection.settimeout(_DEBUGGING_SECONDS)


async def read_message(reader: asyncio.StreamReader) -> Any:
    """As `receive_message`, for an event loop. None if the other end has gone."""
    try:
        (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
        data = await reader.readexactly(length)
    except (asyncio.IncompleteReadError, ConnectionError):
        return None
    return pickle.loads(data)


def _receive_exactly(connection: socket.socket, count: int) -> bytearray:
    data = bytearray(count)
    left = memoryview(data)
    while left:
        try:
            received = connection.recv_into(left)
        except ConnectionError:
            received = 0
        if not received:
            raise EOFError
        left = left[received:]
    return data
