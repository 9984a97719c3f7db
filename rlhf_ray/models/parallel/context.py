"""Context parallelism, after DeepSpeed-Ulysses (Jacobs et al., 2023).

Each rank holds an equal run of a pack's rows. For a mixer it trades them for some heads of all rows. So every rank has
the same causal work whatever the lengths, and any kernel that takes a pack runs unchanged.
"""

from dataclasses import dataclass
from math import prod

import numpy as np
import torch
from torch import Tensor

from planner.geometry.shards import even_split

from .collectives import CommGroup, all_to_all


@dataclass(frozen=True)
class ContextSplit:
    """Of `tokens` rows. The last ranks are filled up with rows that nothing reads."""

    group: CommGroup = CommGroup()  # noqa: RUF009 (it is frozen)
    tokens: int = 0

    @property
    def rows(self) -> int:
        """On each rank."""
        return -(-self.tokens // self.group.size)

    @property
    def first_row(self) -> int:
        return self.group.rank * self.rows

    def own(self, table: np.ndarray) -> np.ndarray:
        """This rank's columns of [any, tokens]."""
        mine = table[:, self.first_row : self.first_row + self.rows]
        return np.pad(mine, ((0, 0), (0, self.rows - mine.shape[1])))

    def shares(self, heads: int) -> list[range]:
        """The heads that each rank runs. One that is left without any repeats the last, to no effect."""
        size = self.group.size
        return [even_split(heads, size, rank) or range(heads - 1, heads) for rank in range(size)]

    def to_heads(self, x: Tensor, shares: list[range]) -> Tensor:
        """From [rows, heads, ...] to [tokens, this rank's share, ...]."""
        if self.group.size == 1:
            return x
        parts = [x[:, share.start : share.stop].flatten() for share in shares]
        sent = [len(part) for part in parts]
        arrived = all_to_all(torch.cat(parts), self.group, sent, [sent[self.group.rank]] * len(shares))
        return arrived.view(-1, len(shares[self.group.rank]), *x.shape[2:])[: self.tokens]

    def to_rows(self, y: Tensor, heads: int) -> Tensor:
        """From [tokens, this rank's share, ...] to [rows, heads, ...]."""
        size, rest = self.group.size, y.shape[2:]
        if size == 1:
            return y
        counts = [len(even_split(heads, size, rank)) for rank in range(size)]
        received = [self.rows * count * prod(rest) for count in counts]
        mine = y[:, : counts[self.group.rank]].flatten()
        mine = torch.nn.functional.pad(mine, (0, size * received[self.group.rank] - len(mine)))
        parts = all_to_all(mine, self.group, [received[self.group.rank]] * size, received).split(received)
        return torch.cat(
            [part.view(self.rows, count, *rest) for part, count in zip(parts, counts, strict=True)], 1
        )

    def joined(self, values: Tensor, places: Tensor, count: int) -> Tensor:
        """All ranks' results, of which this one's go at `places`. Each rank then takes the gradient of its own."""
        mine = values.new_zeros(count, *values.shape[1:]).index_copy(0, places, values)
        return mine + (self.group.sum_(mine.detach().clone()) - mine.detach())
