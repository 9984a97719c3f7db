"""Keeps records in an unnamed temporary file, so that a data set costs 8 bytes of memory a row."""

import os
import tempfile
import weakref
from array import array
from typing import Any


class RecordStore:
    """An append-only list of byte strings. Reads are safe from several threads."""

    def __init__(self, content: bytes = b"", ends: "array[int] | None" = None) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the store)
        weakref.finalize(self, self._file.close)
        self._file.write(content)
        self._ends = ends or array("q", [0])

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> bytes:
        index = range(len(self))[index]
        return self._read(self._ends[index], self._ends[index + 1])

    def __reduce__(self) -> tuple[Any, ...]:
        return RecordStore, (self._read(0, self._ends[-1]), self._ends)

    def append(self, record: bytes) -> None:
        self._file.write(record)
        self._ends.append(self._ends[-1] + len(record))

    def _read(self, start: int, end: int) -> bytes:
        self._file.flush()
        blocks = range(start, end, 2**30)  # one read returns at most 2 GiB
        return b"".join(os.pread(self._file.fileno(), min(2**30, end - at), at) for at in blocks)
