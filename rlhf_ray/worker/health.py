"""The checks of a device and of its links, which run before any model is loaded."""

from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from ..engines.mesh import BULK_ELEMENTS

SECONDS = 50.0  # for each check; NCCL needs a few to connect two GPUs


def check_device(device: torch.device) -> int | None:
    """Makes a device the process's own, and checks a product on it. Returns a GPU's bytes."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    numbers = torch.arange(64 * 64).view(64, 64) % 7
    there = numbers.to(device, torch.float32)
    if not torch.equal((there @ there).long().cpu(), numbers @ numbers):
        raise RuntimeError("it gave a wrong matrix product")
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None


def neighbour_pairs(devices: Sequence[int]) -> list[list[tuple[int, int]]]:
    """Two rounds of pairs, which link all devices in a chain."""
    rounds = []
    for first in (0, 1):
        pairs = list(zip(devices[first::2], devices[first + 1 :: 2], strict=False))
        if pairs:
            rounds.append(pairs)
    return rounds


def check_link(pairs: Sequence[tuple[int, int]], device: torch.device) -> str | None:
    """Every rank calls this. Says what is wrong with the link of its own pair, if anything.

    Each pair has a group of its own, so a broken link stops its two ends and no other rank.
    """
    try:
        groups = {pair: dist.new_group(list(pair), timedelta(seconds=SECONDS)) for pair in pairs}
        for pair in pairs:
            if dist.get_rank() not in pair:
                continue
            message = torch.full((BULK_ELEMENTS,), dist.get_rank() + 1.0, device=device)
            dist.all_reduce(message, group=groups[pair])
            if not message.eq(sum(pair) + 2).all():
                return "a message arrived changed"
            dist.destroy_process_group(groups[pair])
    except RuntimeError as error:
        return str(error)
    return None
