"""Keeps a second run out of a folder that a live one is using."""

import fcntl
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import JobError

BEAT_SECONDS = 5.0
STALE_SECONDS = 60.0  # after which the run that last touched its mark counts as dead


@contextmanager
def locked_folder(folder: Path) -> Iterator[None]:
    """Raises JobError if it is in use, or cannot be written."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("a")
    except OSError as error:
        raise JobError(f"output: cannot write to {folder}: {error.strerror}.") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _in_use(folder) from None
        except OSError:  # Lustre, and some mounts of NFS, have no locks
            pass
        else:
            yield
            return
    with _marked_as_live(folder):
        yield


@contextmanager
def _marked_as_live(folder: Path) -> Iterator[None]:
    mark = folder / ".live"
    with suppress(FileNotFoundError):
        if time.time() - mark.stat().st_mtime > STALE_SECONDS:
            mark.unlink()
    try:
        mark.touch(exist_ok=False)
    except FileExistsError:
        raise _in_use(folder, f" One that was killed frees it within {STALE_SECONDS:g} s.") from None
    ended = threading.Event()

    def beat() -> None:
        while not ended.wait(BEAT_SECONDS):
            with suppress(OSError):
                mark.touch()

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join(BEAT_SECONDS)
        mark.unlink(missing_ok=True)


def _in_use(folder: Path, remark: str = "") -> JobError:
    return JobError(f"output: a live run is using {folder}. Stop it, or choose another folder.{remark}")
