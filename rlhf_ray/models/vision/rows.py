"""The images of one forward pass: which rows take their features, where those rows stand, and what they see."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...images.tokens import ImageIndex, ImageInput, PlacedImage, axis_positions
from ..devices import upload
from ..forward_constants import AttentionConfig
from ..ops.attention import masked_attention
from ..parallel.context import ContextSplit


class ImageRows(NamedTuple):
    """Of this CP rank, the rows that take one image's features."""

    image: ImageInput
    rows: np.ndarray
    tokens: np.ndarray  # for each of those, which of the image's


class ImageSpan(NamedTuple):
    """One image in one sequence."""

    sequence: int
    positions: np.ndarray  # of those of its tokens that run in this pass


class PassImages:
    """`places[s][p]` is the row of position p of sequence s, or -1 if that is cached. Sequences may share rows."""

    def __init__(
        self,
        sequences: Sequence[np.ndarray],
        places: Sequence[np.ndarray],
        images: ImageIndex,
        context: ContextSplit,
        device: torch.device,
    ) -> None:
        self.placed: list[list[PlacedImage]] = [images.locate(sequence) for sequence in sequences]
        self._places = places
        self._context = context
        self._device = device
        self.spans: list[ImageSpan] = []
        found: dict[ImageInput, list[tuple[np.ndarray, np.ndarray]]] = {}
        self._is_image = np.zeros(context.tokens, bool)
        for number, placed in enumerate(self.placed):
            for image, positions in placed:
                rows = places[number][positions]
                new = np.flatnonzero((rows >= 0) & ~self._is_image[rows])
                self._is_image[rows[new]] = True
                if len(new):
                    self.spans.append(ImageSpan(number, positions[new]))
                own_rows = rows[new] - context.first_row
                is_own = (own_rows >= 0) & (own_rows < context.rows)
                if is_own.any():
                    found.setdefault(image, []).append((own_rows[is_own], new[is_own]))
        self.image_rows = [
            ImageRows(image, *map(np.concatenate, zip(*parts, strict=True))) for image, parts in found.items()
        ]

    @cached_property
    def is_text(self) -> Tensor:
        """bool [this CP rank's rows, 1]"""
        return upload(~self._context.own(self._is_image[None]).T, self._device)

    def axes(self, positions: np.ndarray) -> Tensor | None:
        """[this CP rank's rows, 3]: time, row and column. `positions` are those of rows that are no sequence's.

        None if positions have one axis.
        """
        if not any(image.grid for placed in self.placed for image, _ in placed):
            return None
        table = np.tile(positions, (3, 1))
        for places, placed in zip(self._places, self.placed, strict=True):
            runs = places >= 0
            table[:, places[runs]] = axis_positions(len(places), placed)[:, runs]
        return upload(self._context.own(table).T, self._device)


def attend_across_image(
    q: Tensor, k: Tensor, v: Tensor, positions: np.ndarray, how: AttentionConfig
) -> Tensor:
    """For the queries [tokens, heads, width] of an image whose tokens see each other, at those positions.

    `k` and `v` are [KV heads, keys, width], from the sequence's start to the image's end.
    """
    bias = None
    if how.window is not None and positions[-1] >= how.window:
        behind = upload(positions, q.device)[:, None] - torch.arange(k.shape[1], device=q.device)
        bias = q.new_zeros(behind.shape).masked_fill_(behind >= how.window, -torch.inf)[None, None]
    return masked_attention(q.transpose(0, 1)[None], k[None], v[None], bias, how)[0].transpose(0, 1)
