"""Questions for a worker's process that have nothing to do with its models."""

import os
import resource
import sys
from contextlib import suppress
from pathlib import Path

import ray
import torch

from ..cluster.ray_internals import call_in_actor
from .pool import WorkerPool

ANSWER_SECONDS = 15.0  # for a worker to end the calls that it was given before the question


def find_blind_devices(pool: WorkerPool, marker: Path) -> dict[int, str]:
    """The devices that cannot see a file, or cannot write beside it, with their nodes' addresses."""
    found = pool.run("start-up", lambda _, worker: call_in_actor(worker, _address_if_blind, marker))
    return {device: address for device, address in found.items() if address}


def peak_memory(pool: WorkerPool, device: int) -> ray.ObjectRef:
    """Asks for a worker's peak bytes: what torch has reserved on a GPU, or a CPU worker's resident memory."""
    return call_in_actor(pool.workers[device], _peak_bytes, name=f"memory device {device}")


def peak_memory_now(pool: WorkerPool, device: int) -> int | None:
    """A worker's peak bytes, or None if it does not answer."""
    with suppress(KeyError, ray.exceptions.RayError):
        return ray.get(peak_memory(pool, device), timeout=ANSWER_SECONDS)
    return None


def _address_if_blind(_: object, marker: Path) -> str | None:
    if marker.exists() and os.access(marker.parent, os.W_OK):
        return None
    return ray.util.get_node_ip_address()


def _peak_bytes(_: object) -> int:
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_reserved()
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes
