"""What the recurrent layers remember of each running sample.

A sample's row is the one after its seat. Row 0 takes what the padding of a CUDA graph writes.
"""

from torch import Tensor


class RecurrentStates:
    """A table for each kind of state and each layer's slot. A table is made by the first prefill."""

    def __init__(self, seats: int) -> None:
        self._seats = seats
        self._tables: dict[tuple[str, int], Tensor] = {}

    def table(self, kind: str, slot: int) -> Tensor:
        return self._tables[kind, slot]

    def write(self, kind: str, slot: int, rows: Tensor, values: Tensor) -> None:
        if (kind, slot) not in self._tables:
            self._tables[kind, slot] = values.new_zeros(self._seats + 1, *values.shape[1:])
        self._tables[kind, slot].index_copy_(0, rows, values)

    def release_tables(self) -> None:
        self._tables = {}
