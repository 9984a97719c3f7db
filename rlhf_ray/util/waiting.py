"""Says what a slow start is waiting for, in plain lines that a log keeps."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)

REMINDER_SECONDS = 60.0


@contextmanager
def waiting_for(what: str, quiet_seconds: float = 0.0) -> Iterator[None]:
    """`what` is such as "Loading the models". A block that ends within `quiet_seconds` says nothing."""
    ended, start = threading.Event(), time.monotonic()

    def remind() -> None:
        if quiet_seconds and not ended.wait(quiet_seconds):
            log.info("%s...", what)
        while not ended.wait(REMINDER_SECONDS):
            log.info("%s, for %.0f s so far...", what, time.monotonic() - start)

    if not quiet_seconds:
        log.info("%s...", what)
    threading.Thread(target=remind, daemon=True).start()
    try:
        yield
    finally:
        ended.set()
