"""The memory that a TP group's GPUs share for `overlap.py`, and the checks that come before its use.

Each GPU is checked alone with the other fast paths. A group is checked when it is first wanted.
"""

import logging
import os
import socket
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from planner.geometry.overlap import WORKSPACE_BYTES

from ..kernels.fast_path import FastPath
from . import overlap
from .collectives import CommGroup

log = logging.getLogger(__name__)

# Under Ray every worker calls its GPU number 0, which torch would take for one GPU that they share.
# Multicast goes by those numbers too, and the fused products do not use it.
_SETTINGS = ("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES", "TORCH_SYMM_MEM_DISABLE_MULTICAST")


class OverlapGroups:
    """What a process has found out about its TP groups."""

    def __init__(self) -> None:
        self._world: Any = None
        self._verdicts: dict[Any, bool] = {}  # by the group's handle
        self._shared_count = 0  # of the workspaces that this process has ever shared

    def usable(self, group: CommGroup, device: torch.device) -> bool:
        """Collective in the group, the first time. All its ranks get the same answer."""
        if group.size == 1 or not TP_OVERLAP.usable(device):
            return False
        if self._world is not dist.group.WORLD:
            self._world = dist.group.WORLD
            self._verdicts = {}
            _drop_workspaces()
        if group.handle not in self._verdicts:
            problem = self._connect(group, device)
            if problem:
                log.warning(
                    "tp_overlap does not work in a TP group, so it waits for its collectives. %s", problem
                )
            self._verdicts[group.handle] = problem is None
        return self._verdicts[group.handle]

    def _connect(self, group: CommGroup, device: torch.device) -> str | None:
        """Gives what stands in the way, if anything."""
        own = torch.tensor([[zlib.crc32(socket.gethostname().encode()), self._shared_count]])
        hosts, counts = group.gather(own.to(device)).cpu().T.tolist()
        if len(set(hosts)) > 1:
            return "Its GPUs are on several nodes."
        # torch numbers its meetings by process and not by group, so these ranks would wait under different keys.
        if len(set(counts)) > 1:
            return "Only some of its GPUs share memory in another group already."
        self._shared_count += 1
        for stage in (share_workspace, _compare_products):
            problem = None
            try:
                stage(group, device)
            except Exception as error:  # drivers raise many kinds
                problem = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
            failures = group.sum_(torch.full((1,), float(problem is not None), device=device))
            if failures.item() or problem:
                return problem or "It fails on another of its GPUs."
        return None


def share_workspace(group: CommGroup, device: torch.device) -> None:
    """At its full size, since it could not grow once torch's allocator has taken the card."""
    from torch.distributed import _symmetric_memory

    with _with_settings():
        _symmetric_memory.get_symm_mem_workspace(group.handle.group_name, WORKSPACE_BYTES)


def _drop_workspaces() -> None:
    """torch keeps them by the group's name, and a new world gives the old names to other groups."""
    from torch.distributed import _symmetric_memory

    _symmetric_memory._group_name_to_workspace_tensor.clear()  # noqa: SLF001


@contextmanager
def _with_settings() -> Iterator[None]:
    """Only for a while, since other processes should not inherit them."""
    added = [name for name in _SETTINGS if name not in os.environ]
    os.environ.update(dict.fromkeys(added, "1"))
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


def _compare_products(group: CommGroup, device: torch.device) -> None:
    """With NCCL's collectives, on small whole numbers, whose sums are exact in any order."""
    generator = torch.Generator().manual_seed(group.rank)
    x = torch.randint(8, (16, 32), generator=generator).float().to(device)
    matrix = torch.randint(8, (32, 32), generator=generator).float().to(device)
    whole = group.gather(x)
    wanted = [whole, whole @ matrix, group.sum_scatter(whole @ matrix)]
    found = [
        *overlap.gather_and_multiply(x, matrix, group),
        overlap.multiply_and_scatter(whole, matrix, group),
    ]
    torch.testing.assert_close(found, wanted, atol=0.5, rtol=0)


def _check(device: torch.device) -> None:
    """That the driver gives memory which other processes can map."""
    from torch.distributed._symmetric_memory import _SymmetricMemory

    with _with_settings():
        memory = _SymmetricMemory.empty_strided_p2p((64,), [1], torch.float32, device)
    values = torch.arange(64.0, device=device)
    torch.testing.assert_close(memory.copy_(values), values)


TP_OVERLAP = FastPath("tp_overlap", _check)
OVERLAP_GROUPS = OverlapGroups()
