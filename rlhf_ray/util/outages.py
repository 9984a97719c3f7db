"""Tells a service that is down from an error that the model's own output has caused."""

import socket
import traceback

OUTAGE_STATUSES = (401, 408, 429, 502, 503, 504)
_MAX_CAUSES = 16
_SOCKET_TIMEOUT = "timed out"
_NETWORK_PACKAGES = {
    "aiohttp",
    "grpc",
    "http",
    "httpcore",
    "httpcore2",
    "socket",
    "ssl",
    "urllib3",
    "websockets",
}


def is_outage(error: BaseException) -> bool:
    """Every HTTP client has errors of its own, but they are raised from Python's, or carry the status.

    A TimeoutError is also how tools and graders end a program that loops, so only one from the network counts.
    """
    timed_out = False
    cause: BaseException | None = error
    for _ in range(_MAX_CAUSES):
        if cause is None:
            break
        if isinstance(cause, ConnectionError | socket.gaierror) or _has_outage_status(cause):
            return True
        if isinstance(cause, TimeoutError):
            timed_out = True
            if cause.errno is not None or str(cause) == _SOCKET_TIMEOUT:
                return True
        if timed_out and _came_through_network(
            cause
        ):  # asyncio raises it from the call that it has cancelled
            return True
        cause = cause.__cause__ or cause.__context__
    return False


def _came_through_network(error: BaseException) -> bool:
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__", "").partition(".")[0] in _NETWORK_PACKAGES:
            return True
    return False


def _has_outage_status(error: BaseException) -> bool:
    for holder in (error, getattr(error, "response", None)):
        for name in ("status_code", "status"):
            status = getattr(holder, name, None)
            if isinstance(status, int) and status in OUTAGE_STATUSES:
                return True
    return False
