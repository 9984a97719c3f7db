"""Has the C library keep freed memory for the next step, as CUDA's caching allocator does."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # from <malloc.h>
_LARGE_BYTES = 4 << 20
_mallopt: Any = None  # once the allocator is ours to tune


def keep_freed_memory() -> None:
    """For a process that computes on the CPU. It then stays at its peak size.

    glibc gives large blocks back to the kernel, so every step would fault in and zero each page of its
    activations again. Other allocators, and a user's own settings for this one, are left alone.
    """
    global _mallopt
    # torch reads this at its first tensor. Huge pages make the first touch of memory several times faster.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
        name in os.environ
        for name in ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_MMAP_MAX_")
    )
    if platform.libc_ver()[0] == "glibc" and not tuned:
        _mallopt = ctypes.CDLL(None).mallopt
        _mallopt(_MMAP_MAX, 0)
        _mallopt(_MMAP_THRESHOLD, _LARGE_BYTES)
        _mallopt(_TRIM_THRESHOLD, -1)  # never


@contextmanager
def sparing_memory() -> Iterator[None]:
    """Inside, a large block that fits no gap of the heap is borrowed from the kernel, and given back.

    Recomputation frees and allocates large blocks in turns. They leave gaps that would double the heap.
    """
    if _mallopt:
        _mallopt(_MMAP_MAX, 1 << 16)
    try:
        yield
    finally:
        if _mallopt:
            _mallopt(_MMAP_MAX, 0)
