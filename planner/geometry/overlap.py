"""Which passes overlap TP's collectives with their products. The engines and the estimator both ask here."""

from math import ceil

WORKSPACE_BYTES = 256 * 2**20  # that each GPU keeps for each TP group that overlaps, beside torch's allocator
MIN_OVERLAPPED_ROWS = 256  # on each rank. A product of fewer leaves much of a GPU idle.


def is_worth_overlapping(tokens: float, tp: int, row_bytes: int) -> bool:
    """For a pass of that many tokens under sequence parallelism. The workspace must hold a rank's rows twice."""
    rows = ceil(tokens / tp)
    return tp > 1 and rows >= MIN_OVERLAPPED_ROWS and 2 * rows * row_bytes <= WORKSPACE_BYTES
