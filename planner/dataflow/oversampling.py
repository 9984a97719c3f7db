"""How many rows dynamic sampling draws at once. This changes its speed, and never which rows it keeps."""

from math import ceil

MOST_BATCHES = 4  # at once, which bounds the memory for samples


def rows_to_draw(missing: int, kept_share: float, batch_size: int) -> int:
    """A further round waits for its longest sample again, so it draws a standard deviation more than it expects."""
    share = max(kept_share, 1e-3)
    return min(ceil((missing + (missing * (1 - share)) ** 0.5) / share), MOST_BATCHES * batch_size)
