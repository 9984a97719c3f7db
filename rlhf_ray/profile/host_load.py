"""How much of a host's cores other processes took while a profile was measured."""

import os
import socket
import time
from collections.abc import Sequence
from typing import NamedTuple

import psutil


class Reading(NamedTuple):
    """One process's counters, in seconds."""

    host: str
    clock: float
    own: float
    busy: dict[int, float]  # by core that it may run on


def read_counters() -> Reading:
    """Time that a hypervisor gave to another machine counts as busy."""
    cores = psutil.cpu_times(percpu=True)
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(cores))
    busy = {
        core: sum(getattr(times, kind, 0.0) for kind in ("user", "nice", "system", "steal"))
        for core, times in enumerate(cores)
        if core in allowed
    }
    return Reading(socket.gethostname(), time.monotonic(), time.process_time(), busy)


def others_share(before: Sequence[Reading], after: Sequence[Reading], hosts: set[str]) -> float:
    """Of the cores of the busiest of `hosts`. Both sequences have one reading of each of our processes, in order."""
    shares = [0.0]
    for host in hosts:
        pairs = [(start, end) for start, end in zip(before, after, strict=True) if start.host == host]
        busy = {
            core: end.busy[core] - start.busy[core]
            for start, end in pairs
            for core in start.busy.keys() & end.busy
        }
        own = sum(end.own - start.own for start, end in pairs)
        capacity = len(busy) * max(end.clock - start.clock for start, end in pairs)
        if capacity:
            shares.append((sum(busy.values()) - own) / capacity)
    return min(1.0, max(shares))
