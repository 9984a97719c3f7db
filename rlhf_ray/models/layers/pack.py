"""Sequences laid end to end without padding, each shared prefix once."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ...images.tokens import ImageIndex
from ..devices import upload
from ..forward_constants import AttentionConfig
from ..ops.attention import AttentionSegment, TiledAttention
from ..ops.flash import FlashAttention
from ..ops.scan import ScanInputs, SequenceScan
from ..parallel.collectives import CommGroup
from ..parallel.context import ContextSplit
from ..vision.rows import PassImages, attend_across_image


class PackedBatch:
    """`prefix_groups` are (length of the common prefix, the sequences that start with it).

    All sequences start with the same `common_prefix` tokens, such as a system prompt. A sequence may end inside
    either prefix, and then has no rows of its own.

    `places[s][p]` is the row of position p of sequence s. Under CP, `tokens` and `positions` are this rank's
    rows, and `rows` count from the first of those. `rows` are those that the head reads.
    """

    static = False
    reads_cache = False

    def __init__(
        self,
        prefix_groups: Sequence[tuple[int, Sequence[np.ndarray]]],
        device: torch.device,
        flash: bool = False,
        common_prefix: int = 0,
        cp: CommGroup = CommGroup(),  # noqa: B008 (it is frozen)
        images: ImageIndex = ImageIndex(()),  # noqa: B008 (it never changes)
    ) -> None:
        self.sequences = [sequence for _, sequences in prefix_groups for sequence in sequences]
        self.places: list[np.ndarray] = []
        self.segments = [AttentionSegment(range(common_prefix))]
        size = common_prefix
        for shared, sequences in prefix_groups:
            shared = min(shared, max(map(len, sequences)))
            prefix = range(size, size + max(0, shared - common_prefix))
            size = prefix.stop
            self.segments.append(AttentionSegment(prefix, common_prefix=common_prefix))
            for sequence in sequences:
                own = range(size, size + max(0, len(sequence) - common_prefix - len(prefix)))
                size = own.stop
                segment = AttentionSegment(own, prefix, common_prefix)
                self.segments.append(segment)
                self.places.append(segment.keys[: len(sequence)])
        self.segments = [segment for segment in self.segments if segment.own]
        table = np.empty((2, size), np.int64)
        for sequence, places in zip(self.sequences, self.places, strict=True):
            table[0, places] = sequence
            table[1, places] = np.arange(len(sequence))
        self.context = ContextSplit(cp, size)
        self.images: PassImages | None = None
        self.rotary_positions: Tensor | None = None
        if table[0].min(initial=0) < 0:
            self.images = PassImages(self.sequences, self.places, images, self.context, device)
            self.rotary_positions = self.images.axes(table[1])
        # An image's rows embed token 0, which is then replaced.
        self.tokens, self.positions = upload(self.context.own(table.clip(min=0)), device)
        self.rows: Tensor | None = None
        self._flash = flash

    def read_at(self, positions: Sequence[np.ndarray | list[int]]) -> None:
        """Have the head read these positions of each sequence. `reads` says which of them this rank has."""
        rows = np.concatenate([places[wanted] for places, wanted in zip(self.places, positions, strict=True)])
        rows = rows - self.context.first_row
        self.reads = np.flatnonzero((rows >= 0) & (rows < self.context.rows))
        self.read_rows = rows[self.reads]
        self.rows = upload(self.read_rows, self.tokens.device)

    def attend(self, slot: int | None, q: Tensor, k: Tensor, v: Tensor, how: AttentionConfig) -> Tensor:
        if slot is not None:
            self.store(slot, k, v)
        output = self._attention(q, k, v, how)
        if self.images is None or not how.whole_images:
            return output
        results = []
        for positions, rows, keys in self._image_spans:
            seen_k, seen_v = (x.index_select(0, keys).transpose(0, 1) for x in (k, v))
            results.append(attend_across_image(q.index_select(0, rows), seen_k, seen_v, positions, how))
        return output.index_copy(0, torch.cat([rows for _, rows, _ in self._image_spans]), torch.cat(results))

    def store(self, slot: int, k: Tensor, v: Tensor) -> None:
        """A plain pack has no cache."""

    def convolve(self, slot: int, x: Tensor, weight: Tensor) -> Tensor:
        return self._scan.convolve(x, weight)

    def scan(self, slot: int, inputs: ScanInputs) -> Tensor:
        return self._scan(inputs)[0]

    @cached_property
    def _image_spans(self) -> list[tuple[np.ndarray, Tensor, Tensor]]:
        """For each image: its positions, its rows, and the rows up to its end."""
        assert self.images
        device = self.tokens.device
        spans = []
        for sequence, positions in self.images.spans:
            places = self.places[sequence]
            spans.append(
                (positions, upload(places[positions], device), upload(places[: positions[-1] + 1], device))
            )
        return spans

    @cached_property
    def _scan(self) -> SequenceScan:
        return SequenceScan(self.places, self.context.tokens, self.tokens.device)

    @cached_property
    def averages(self) -> Tensor:
        """[sequences, rows]: times a value for each row, it gives each sequence's mean."""
        weights = np.zeros((len(self.places), self.context.tokens), np.float32)
        for row, places in zip(weights, self.places, strict=True):
            row[places] = 1 / len(places)
        return upload(self.context.own(weights), self.tokens.device)

    @cached_property
    def _attention(self) -> FlashAttention | TiledAttention:
        return (FlashAttention if self._flash else TiledAttention)(self.segments, self.tokens.device)
