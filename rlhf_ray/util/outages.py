"""Tells a service that is down from an error that the model's own output has caused."""

import socket

OUTAGE_STATUSES = (401, 408, 429, 502, 503, 504)
_MAX_CAUSES = 16


def is_outage(error: BaseException) -> bool:
    """Every HTTP client has errors of its own, but they are raised from Python's, or carry the status."""
    cause: BaseException | None = error
    for _ in range(_MAX_CAUSES):
        if cause is None:
            break
        if isinstance(cause, ConnectionError | TimeoutError | socket.gaierror) or _has_outage_status(cause):
            return True
        cause = cause.__cause__ or cause.__context__
    return False


def _has_outage_status(error: BaseException) -> bool:
    for holder in (error, getattr(error, "response", None)):
        for name in ("status_code", "status"):
            status = getattr(holder, name, None)
            if isinstance(status, int) and status in OUTAGE_STATUSES:
                return True
    return False
