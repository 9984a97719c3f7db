"""A temporary file for the images that a data set holds as bytes, so that no process keeps them in memory."""

import fcntl
import socket
import tempfile
import threading
import weakref
from contextlib import suppress
from pathlib import Path

from .files import FileSpan

_PREFIX = "rlhf-ray-images-"


class ImageSpool:
    """Any thread may add to it. Its file lasts for as long as this object does."""

    def __init__(self) -> None:
        _remove_orphans()
        self._file = tempfile.NamedTemporaryFile(prefix=_PREFIX, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        fcntl.flock(self._file, fcntl.LOCK_EX)
        self._host = socket.gethostname()
        self._size = 0
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple:
        """Another process reads the file by its name, and does not own it."""
        return type(None), ()

    def add(self, content: bytes) -> FileSpan:
        with self._lock:
            span = FileSpan(self._host, self._file.name, self._size, len(content))
            left = memoryview(content)
            while left:
                left = left[self._file.write(left) :]
            self._size += len(content)
        return span


def _remove_orphans() -> None:
    """A process that was killed has left its file, but no lock on it. An empty one may be about to get its lock."""
    for path in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError), path.open("rb") as file:
            if path.stat().st_size:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()
