"""Has the C library keep freed memory for the next step, as CUDA's caching allocator does."""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # from <malloc.h>


def keep_freed_memory() -> None:
    """For a process that computes on the CPU. It then stays at its peak size.

    glibc gives large blocks back to the kernel, so every step would fault in and zero each page of its
    activations again. Other allocators, and a user's own settings for this one, are left alone.
    """
    tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
        name in os.environ
        for name in ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_MMAP_MAX_")
    )
    if platform.libc_ver()[0] == "glibc" and not tuned:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_MAX, 0)
        mallopt(_TRIM_THRESHOLD, -1)  # never
