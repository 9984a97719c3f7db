"""The order of rows as a pure function of position, so that a resume needs one integer."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray


def rows_at(position: int, count: int, size: int, seed: int, shuffle: bool) -> NDArray[np.int64]:
    """`count` indices from offset `position` of the endless stream of epochs over `size` rows."""
    epochs, rows = np.divmod(np.arange(position, position + count, dtype=np.int64), size)
    if shuffle:
        for epoch in np.unique(epochs):
            within = epochs == epoch
            rows[within] = _permutation(size, seed, int(epoch))[rows[within]]
    return rows


@lru_cache(maxsize=4)
def _permutation(size: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed % 2**64, epoch]).permutation(size)
