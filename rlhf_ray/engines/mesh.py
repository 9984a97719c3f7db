"""The process groups of a layout on some ranks of the default world."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist

from planner.geometry.layout import Layout

from ..models.parallel.collectives import CommGroup

# What a group carries. Python objects go through gloo, which takes no GPU memory and keeps no GPU busy.
GroupTraffic = Literal["objects", "collectives", "onwards", "back"]

BULK_ELEMENTS = 2**18  # of a message: enough to take NCCL's protocol for bulk traffic


@dataclass(frozen=True)
class Mesh:
    """One rank's view of a layout. Each group's `rank` is its coordinate along that axis."""

    device: torch.device
    layout: Layout
    rank: int  # in the layout
    all: CommGroup  # for Python objects and CPU tensors
    copies: CommGroup  # DP and CP together: the ranks that hold the same weights
    tp: CommGroup
    cp: CommGroup
    ep: CommGroup
    expert_copies: CommGroup  # the ranks that hold the same experts
    pp: CommGroup  # carries what flows towards the last layer
    back: CommGroup  # the same ranks, for what flows the other way: opposing sends never queue behind each other
    stage: CommGroup  # DP, CP and TP together
    ends: CommGroup  # the first and last stage; a group of one elsewhere

    @property
    def replica(self) -> int:
        """Its DP replica's number."""
        return self.layout.coordinates(self.rank).dp

    @property
    def first(self) -> bool:
        return self.pp.rank == 0

    @property
    def last(self) -> bool:
        return self.pp.rank == self.pp.size - 1

    @property
    def leads(self) -> bool:
        """Whether it is the first rank of its DP replica."""
        return self.first and self.tp.rank == self.cp.rank == 0

    @property
    def reports(self) -> bool:
        """True on the one rank of each DP replica that returns results."""
        return self.last and self.tp.rank == self.cp.rank == 0

    def has_head(self, chunk: int) -> bool:
        """Whether that chunk of its stage ends the model."""
        return self.last and chunk == self.layout.vpp - 1

    def connect_groups(self, names: Iterable[str]) -> None:
        """NCCL takes the buffers of each kind of collective at its first use, when torch may have left no room."""
        if self.device.type == "cpu":
            return
        # A pipeline's two groups are connected already.
        for name in (name for name in names if name not in ("pp", "back")):
            group: CommGroup = getattr(self, name)
            message = torch.zeros(group.size, BULK_ELEMENTS, device=self.device)
            group.sum_(message)
            if name in ("tp", "copies", "expert_copies"):
                group.gather(group.sum_scatter(message))
            if name in ("cp", "ep"):
                group.exchange(message, [1] * group.size, [1] * group.size)


class MeshFactory:
    """Creates each group once. `timeout` bounds every wait in them; None is torch's default."""

    def __init__(self, device: torch.device | str, timeout: timedelta | None = None) -> None:
        self.device, self.timeout = torch.device(device), timeout
        self.rank, self.world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        # torch would warn that a group's messages run in order, which a pipeline expects.
        os.environ.setdefault("TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING", "0")
        self._handles: dict[tuple[tuple[int, ...], GroupTraffic], Any] = {}

    def get(self, ranks: Sequence[int], layout: Layout) -> Mesh | None:
        """Every rank of the world calls this, in one order. Those outside `ranks` get None."""
        ranks = list(ranks)
        if len(ranks) != layout.size or ranks != sorted(set(ranks) & set(range(self.world))):
            raise ValueError(
                f"{layout} needs {layout.size} rising ranks below {self.world}, but got {ranks}."
            )
        grid = torch.tensor(ranks).view(layout.pp, layout.copies, layout.tp)
        pipelines = grid.flatten(1).T
        groups = {
            "all": self._mine(grid.view(1, -1), "objects"),
            "copies": self._mine(grid.transpose(1, 2).flatten(0, 1)),
            "tp": self._mine(grid.flatten(0, 1)),
            "cp": self._mine(grid.view(-1, layout.cp, layout.tp).transpose(1, 2).flatten(0, 1)),
            "ep": self._mine(grid.view(-1, layout.ep)),
            "expert_copies": self._mine(
                grid.view(layout.pp, -1, layout.expert_ranks).transpose(1, 2).flatten(0, 1)
            ),
            "pp": self._mine(pipelines, "onwards"),
            "back": self._mine(pipelines, "back"),
            "stage": self._mine(grid.flatten(1)),
            "ends": self._mine(pipelines[:, sorted({0, layout.pp - 1})]),
        }
        if self.rank not in ranks:
            return None
        mesh = Mesh(self.device, layout, ranks.index(self.rank), **groups)
        _connect(mesh)
        return mesh

    def group(self, ranks: Sequence[int], traffic: GroupTraffic) -> CommGroup:
        """Every rank of the world calls this, in one order. Those outside `ranks` get a group of one."""
        members, gpu = tuple(ranks), self.device.type != "cpu"
        if len(members) > 1 and (members, traffic) not in self._handles:
            # NCCL makes a communicator at a group's first collective, so one that is never used costs nothing.
            # For messages it would make one for each pair, unless the group is given its device.
            self._handles[members, traffic] = dist.new_group(
                list(members),
                timeout=self.timeout,
                backend="gloo" if traffic == "objects" else None,
                device_id=self.device if gpu and traffic in ("onwards", "back") else None,
            )
        if len(members) == 1 or self.rank not in members:
            return CommGroup()
        return CommGroup(len(members), members.index(self.rank), self._handles[members, traffic])

    def _mine(self, table: torch.Tensor, traffic: GroupTraffic = "collectives") -> CommGroup:
        """Makes a group of each row, and gives the one that holds this rank."""
        return max((self.group(row, traffic) for row in table.tolist()), key=lambda group: group.size)


def _connect(mesh: Mesh) -> None:
    """NCCL connects two ranks at their first message and blocks meanwhile, which mid-pipeline could hang."""
    stages = mesh.pp.size
    token = torch.zeros(1, device=mesh.device)
    links = []
    for stage in range(stages - 1):
        links += [(mesh.pp, stage, stage + 1), (mesh.back, stage + 1, stage)]
    if stages > 2:  # for the tokens that generation draws
        links.append((mesh.back, stages - 1, 0))
    if mesh.layout.vpp > 1:
        links += [(mesh.pp, stages - 1, 0), (mesh.back, 0, stages - 1)]
    for group, source, target in links:
        if group.rank == source:
            dist.send(token, group=group.handle, group_dst=target)
        elif group.rank == target:
            dist.recv(token, group=group.handle, group_src=source)
