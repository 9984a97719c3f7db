"""The order of rows as a pure function of position, so that a resume needs one integer."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

_PERIOD = 55_440  # rows, which every whole number up to 12 divides


def rows_at(position: int, count: int, size: int, seed: int, shuffle: bool) -> NDArray[np.int64]:
    """`count` indices from offset `position` of the endless stream of epochs over `size` rows."""
    epochs, rows = np.divmod(np.arange(position, position + count, dtype=np.int64), size)
    if shuffle:
        for epoch in np.unique(epochs):
            within = epochs == epoch
            rows[within] = _permutation(size, seed, int(epoch))[rows[within]]
    return rows


def mixed_rows_at(
    position: int, count: int, sizes: Sequence[int], weights: Sequence[float], seed: int, shuffle: bool
) -> NDArray[np.int64]:
    """As `rows_at`, over sources that lie in a row. They take turns evenly, each through epochs of its own."""
    pattern = _pattern(tuple(weights))
    periods, places = np.divmod(np.arange(position, position + count, dtype=np.int64), len(pattern))
    rows = np.zeros(count, np.int64)
    for source, size in enumerate(sizes):
        if len(own := np.flatnonzero(pattern[places] == source)):
            turns = np.flatnonzero(pattern == source)
            earlier = periods[own[0]] * len(turns) + np.searchsorted(turns, places[own[0]])
            rows[own] = sum(sizes[:source]) + rows_at(
                int(earlier), len(own), size, seed + 7919 * source, shuffle
            )
    return rows


@lru_cache(maxsize=4)
def _pattern(weights: tuple[float, ...]) -> NDArray[np.int64]:
    """Whose turn it is, for one period. Each source has at least one."""
    counts = [max(1, round(_PERIOD * weight / sum(weights))) for weight in weights]
    moments = np.concatenate([(np.arange(count) + 0.5) / count for count in counts])
    return np.repeat(np.arange(len(counts)), counts)[np.argsort(moments, kind="stable")]


@lru_cache(maxsize=64)
def _permutation(size: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed % 2**64, epoch]).permutation(size)
