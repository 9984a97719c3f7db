"""Passes on what user code prints, up to a limit, so that a loop which prints cannot fill the disk with logs."""

import os
import threading
import time
from contextlib import suppress

MIB_AN_HOUR = 1
_HOUR_SECONDS = 3600


class CappedOutput:
    """A pipe to standard error. Processes write to `file`, and never have to wait for it."""

    def __init__(self, writers: str) -> None:
        """`writers` are named when they reach the limit."""
        notice = (
            f"\n{writers} have printed {MIB_AN_HOUR} MiB here. The rest of this hour's output is dropped.\n"
        )
        reading, writing = os.pipe()
        self.file = os.fdopen(writing, "w")
        self._thread = threading.Thread(target=_pass_on, args=[reading, notice], daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Once its processes have ended."""
        self.file.close()
        self._thread.join(1)


def _pass_on(reading: int, notice: str) -> None:
    bytes_left = 0
    hour_ends = time.monotonic()
    with open(reading, "rb", buffering=0) as pipe:
        for printed in iter(lambda: pipe.read(2**16), b""):
            if time.monotonic() >= hour_ends:
                bytes_left = MIB_AN_HOUR * 2**20
                hour_ends = time.monotonic() + _HOUR_SECONDS
            if not bytes_left:
                continue
            shown = printed[:bytes_left]
            bytes_left -= len(shown)
            if not bytes_left:
                shown += notice.encode()
            with suppress(OSError), open(2, "wb", closefd=False) as errors:
                errors.write(shown)
