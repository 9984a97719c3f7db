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


@dataclass(frozen=True)
class Layout:
    """Degrees of data, tensor and pipeline parallelism.

    Ranks count through TP first, then DP, then PP, so the axis that talks most stays inside a node.
    """

    dp: int = 1
    tp: int = 1
    pp: int = 1

    @property
    def size(self) -> int:
        return self.dp * self.tp * self.pp

    def coordinates(self, rank: int) -> Coordinates:
        return Coordinates(dp=rank // self.tp % self.dp, tp=rank % self.tp, pp=rank // (self.tp * self.dp))

    def rank(self, dp: int, tp: int, pp: int) -> int:
        return (pp * self.dp + dp) * self.tp + tp

    def __str__(self) -> str:
        return f"dp{self.dp} tp{self.tp} pp{self.pp}"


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

    def replica_devices(self, replicas: Iterable[int]) -> tuple[range, ...]:
        """Those of some DP replicas, in runs."""
        layout = self.layout
        firsts = sorted(layout.rank(dp, 0, pp) for dp, pp in product(replicas, range(layout.pp)))
        runs: list[range] = []
        for first in firsts:
            own = self.devices[first : first + layout.tp]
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
        return self.zero == 3 and self.layout.dp > 1
