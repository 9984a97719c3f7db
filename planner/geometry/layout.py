"""Where and how one call runs: its mesh of devices, its parallel layout and its memory options."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple


class Coordinates(NamedTuple):
    """A rank's index along each axis of a layout."""

    dp: int
    tp: int
    pp: int
    cp: int = 0


@dataclass(frozen=True)
class Layout:
    """Degrees of data, tensor, pipeline, context and expert parallelism.

    Ranks count through TP first, then CP, DP and PP, so the axis that talks most stays inside a node. EP adds no
    ranks: each run of `ep` ranks of a stage holds all experts once. With an `ep` of 1, TP splits the experts.
    Nor does `vpp`, which interleaves the pipeline: each stage holds that many chunks of layers, dealt out in turn.
    """

    dp: int = 1
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    vpp: int = 1

    @property
    def size(self) -> int:
        return self.stage_size * self.pp

    @property
    def stage_size(self) -> int:
        return self.dp * self.cp * self.tp

    @property
    def copies(self) -> int:
        """The ranks that hold the same weights, over which ZeRO shards."""
        return self.dp * self.cp

    @property
    def expert_ranks(self) -> int:
        """Over which a layer's experts are spread."""
        return self.ep if self.ep > 1 else self.tp

    @property
    def expert_copies(self) -> int:
        return self.stage_size // self.expert_ranks

    @property
    def shares_experts(self) -> bool:
        """Whether DP replicas send tokens to each other's experts."""
        return self.cp * self.tp % self.ep > 0

    def coordinates(self, rank: int) -> Coordinates:
        copy = rank // self.tp % self.copies
        return Coordinates(copy // self.cp, rank % self.tp, rank // self.stage_size, copy % self.cp)

    def rank(self, dp: int, tp: int, pp: int, cp: int = 0) -> int:
        return ((pp * self.dp + dp) * self.cp + cp) * self.tp + tp

    def __str__(self) -> str:
        optional = {"vpp": self.vpp, "cp": self.cp, "ep": self.ep}
        extra = "".join(f" {name}{degree}" for name, degree in optional.items() if degree > 1)
        return f"dp{self.dp} tp{self.tp} pp{self.pp}{extra}"


@dataclass(frozen=True)
class Placement:
    """One call's part of a plan. Rank `r` of the layout runs on `devices[r]`."""

    devices: range
    layout: Layout = Layout()
    zero: int = 0  # 1 shards optimizer state over DP (training); 3 shards weights too (training, inference)
    micro_batch_tokens: int = 4096  # per forward pass; a longer sequence gets a pass of its own
    recompute: bool = False
    sequence_parallel: bool = False
    offload: bool = False  # between calls, weights and optimizer state wait in host memory
    kv_cache_tokens: int | None = None  # per DP replica of a generate call; None holds every sequence at once
    queue: bool = (
        True  # a generate call's replicas take samples from one queue; otherwise each is dealt its share
    )
    tail_replicas: int = 0  # its first so many take over the stragglers, and the others are freed; 0 is never
    tail_share: float = 0.1  # of its samples, that are unfinished then
    draft_tokens: int | None = None  # of each sample in a round; None follows the live batch size
    defer_reduction: bool = False  # under ZeRO 3, gradients add up whole until an update's last micro-batch

    def replica_devices(self, replicas: Iterable[int]) -> tuple[range, ...]:
        """Those of some DP replicas, in runs."""
        layout = self.layout
        firsts = sorted(layout.rank(dp, 0, pp) for dp, pp in product(replicas, range(layout.pp)))
        runs: list[range] = []
        for first in firsts:
            own = self.devices[first : first + layout.tp * layout.cp]
            runs.append(range(runs.pop().start, own.stop) if runs and runs[-1].stop == own.start else own)
        return tuple(runs)

    def replicas_outside(self, busy: Iterable[range]) -> tuple[int, ...]:
        """The DP replicas that have none of those devices."""
        start, stop = self.devices.start, self.devices.stop
        ranks = (
            device - start for run in busy for device in range(max(run.start, start), min(run.stop, stop))
        )
        taken = {self.layout.coordinates(rank).dp for rank in ranks}
        return tuple(dp for dp in range(self.layout.dp) if dp not in taken)

    @property
    def shards_weights(self) -> bool:
        return self.zero == 3 and self.layout.copies > 1

    @property
    def lockstep(self) -> bool:
        """Whether every forward pass needs other DP replicas, so that none can run alone."""
        return self.shards_weights or self.layout.shares_experts
