"""Questions for a worker's process that have nothing to do with its models."""

import os
import resource
import sys
from contextlib import suppress
from pathlib import Path

import ray
import torch

from .pool import DEATH_NOTICE_SECONDS, Pool


def blind_to(pool: Pool, marker: Path) -> dict[int, str]:
    """The devices that cannot see a file, or cannot write beside it, with their nodes' addresses."""
    found = pool.run("start-up", lambda _, worker: worker.__ray_call__.remote(_address_if_blind, marker))
    return {device: address for device, address in found.items() if address}


def peak_memory(pool: Pool, device: int) -> ray.ObjectRef:
    """In bytes: what torch has reserved on a GPU, or a CPU worker's resident memory."""
    return pool.workers[device].__ray_call__.options(name=f"memory device {device}").remote(_peak_bytes)


def peak_memory_now(pool: Pool, device: int) -> int | None:
    """None if the worker does not answer."""
    with suppress(KeyError, ray.exceptions.RayError):
        return ray.get(peak_memory(pool, device), timeout=DEATH_NOTICE_SECONDS)
    return None


def _address_if_blind(_: object, marker: Path) -> str | None:
    return None if marker.exists() and os.access(marker.parent, os.W_OK) else ray.util.get_node_ip_address()


def _peak_bytes(_: object) -> int:
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_reserved()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
