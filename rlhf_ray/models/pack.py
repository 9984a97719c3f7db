"""Sequences laid end to end without padding, each shared prefix once."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from .attention import AttentionSegment, TiledAttention
from .devices import upload
from .flash import FlashAttention
from .forward_constants import AttentionConfig


class PackedBatch:
    """`prefix_groups` are (length of the common prefix, the sequences that start with it).

    All sequences start with the same `common_prefix` tokens, such as a system prompt.

    `places[s][p]` is the row of position p of sequence s. `rows` are those that the head reads.
    """

    static = False

    def __init__(
        self,
        prefix_groups: Sequence[tuple[int, Sequence[np.ndarray]]],
        device: torch.device,
        flash: bool = False,
        common_prefix: int = 0,
    ) -> None:
        self.sequences = [sequence for _, sequences in prefix_groups for sequence in sequences]
        self.places: list[np.ndarray] = []
        self.segments, size = [AttentionSegment(range(common_prefix))], common_prefix
        for shared, sequences in prefix_groups:
            prefix = range(size, size := size + max(0, shared - common_prefix))
            self.segments.append(AttentionSegment(prefix, common_prefix=common_prefix))
            for sequence in sequences:
                own = range(size, size := size + len(sequence) - common_prefix - len(prefix))
                self.segments.append(AttentionSegment(own, prefix, common_prefix))
                self.places.append(self.segments[-1].keys)
        self.segments = [segment for segment in self.segments if segment.own]
        table = np.empty((2, size), np.int64)
        for sequence, places in zip(self.sequences, self.places, strict=True):
            table[0, places], table[1, places] = sequence, np.arange(len(sequence))
        self.tokens, self.positions = upload(table, device)
        self.rows: Tensor | None = None
        self._flash = flash

    def read_at(self, positions: Sequence[np.ndarray | list[int]]) -> None:
        """Have the head read these positions of each sequence."""
        rows = np.concatenate([places[wanted] for places, wanted in zip(self.places, positions, strict=True)])
        self.rows = upload(rows, self.tokens.device)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, how: AttentionConfig) -> Tensor:
        return self._attention(q, k, v, how)

    @cached_property
    def averages(self) -> Tensor:
        """[sequences, rows]: times a value for each row, it gives each sequence's mean."""
        weights = np.zeros((len(self.places), len(self.tokens)), np.float32)
        for row, places in zip(weights, self.places, strict=True):
            row[places] = 1 / len(places)
        return upload(weights, self.tokens.device)

    @cached_property
    def _attention(self) -> FlashAttention | TiledAttention:
        return (FlashAttention if self._flash else TiledAttention)(self.segments, self.tokens.device)
