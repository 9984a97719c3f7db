"""A CPU worker's resident memory."""

import ctypes
import gc
import platform
import re
from pathlib import Path


def release_freed_memory() -> None:
    """Workers have the C library keep what they free, which would count as theirs."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def forget_peak() -> None:
    """Linux only."""
    release_freed_memory()
    Path("/proc/self/clear_refs").write_text("5")


def peak_bytes() -> int:
    """Since the start, or since `forget_peak`."""
    (kib,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kib) * 1024
