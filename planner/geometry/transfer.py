"""Routes: who sends which box of which tensor to whom, to turn one layout of a model into another.

Nothing moves that is already in place, a sender on the same node is preferred, and senders are balanced.
Layers of one kind are cut alike, so a route stands for many layers and routes stay few.
"""

import math
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from ..shapes.layers import LayerSpec
from ..shapes.model import ModelShape
from .layout import Layout
from .shards import Box, Sharding, ShardPiece, end_pieces, held_layers, layer_pieces, layer_tensor

BUCKET_BYTES = 128 * 2**20  # the most that a device stages at once, for sending and again for receiving

PiecesByDevice = Mapping[int, Sequence[ShardPiece]]  # by device


class TransferRoute(NamedTuple):
    """A box of `size` goes from an offset in the source's local tensor to an offset in the target's."""

    source: int
    target: int
    tensor: str
    size: tuple[int, ...]
    source_at: tuple[int, ...]
    target_at: tuple[int, ...]
    layers: tuple[int, ...] | None = None  # where set, `tensor` is a name inside each of these layers

    @property
    def elements(self) -> int:
        return math.prod(self.size) * (1 if self.layers is None else len(self.layers))

    def tensors(self) -> list[str]:
        if self.layers is None:
            return [self.tensor]
        return [layer_tensor(layer, self.tensor) for layer in self.layers]


def find_routes(
    shape: ModelShape, source: Sharding, target: Sharding, devices_per_node: int
) -> tuple[TransferRoute, ...]:
    """The routes that fill every trained tensor of `target` from `source`, local copies included."""
    ends = [(side.devices, side.layout, side.sharded) for side in (source, target)]
    return _routes(shape, ends[0], ends[1], devices_per_node)


def route_traffic(
    shape: ModelShape, source: Sharding, target: Sharding, devices_per_node: int
) -> dict[tuple[int, int], int]:
    """Elements by (source device, target device)."""
    elements: Counter[tuple[int, int]] = Counter()
    for route in find_routes(shape, source, target, devices_per_node):
        elements[route.source, route.target] += route.elements
    return dict(elements)


def match_pieces(
    held: PiecesByDevice,
    wanted: PiecesByDevice,
    devices_per_node: int,
    layers: tuple[int, ...] | None = None,
    sent: Counter[int] | None = None,
) -> list[TransferRoute]:
    """Intersects wanted pieces with held ones. `sent` carries each sender's load from call to call."""
    sent = Counter() if sent is None else sent
    repeats = 1 if layers is None else len(layers)
    grids = _grids(held)
    parts: dict[ShardPiece, list] = {}  # DP replicas want the same pieces
    found = []
    for target, pieces in wanted.items():
        node = target // devices_per_node
        for piece in pieces:
            if piece not in parts:
                parts[piece] = [
                    (tuple(stop - start for start, stop in box), _offset(piece, box), box, holders)
                    for box, holders in grids[piece.tensor].overlaps(piece.box)
                ]
            for size, target_at, box, holders in parts[piece]:
                source = target
                if target not in holders:
                    near = holders.keys() & range(node * devices_per_node, (node + 1) * devices_per_node)
                    source = min(sorted(near) or holders, key=sent.__getitem__)
                    sent[source] += math.prod(size) * repeats
                source_at = _offset(holders[source], box)
                found.append(TransferRoute(source, target, piece.tensor, size, source_at, target_at, layers))
    return found


def owned_pieces(held: PiecesByDevice) -> dict[int, list[ShardPiece]]:
    """Gives each element to exactly one of its holders, evenly: what each device writes to a checkpoint."""
    shares: dict[int, list[ShardPiece]] = {device: [] for device in held}
    load: Counter[int] = Counter()
    for tensor, grid in _grids(held).items():
        for box, holders in grid.cells.items():
            owner = min(holders, key=load.__getitem__)
            load[owner] += math.prod(stop - start for start, stop in box)
            shares[owner].append(ShardPiece(tensor, box, _offset(holders[owner], box)))
    return shares


_End = tuple[range, Layout, bool]


@lru_cache(maxsize=16)
def _routes(
    shape: ModelShape, source: _End, target: _End, devices_per_node: int
) -> tuple[TransferRoute, ...]:
    sent: Counter[int] = Counter()
    found = match_pieces(_ends(shape, *source), _ends(shape, *target), devices_per_node, None, sent)
    for kind in shape.layer_kinds:
        for (have, held), (want, wanted) in product(
            _stages(shape, kind, *source), _stages(shape, kind, *target)
        ):
            if layers := tuple(n for n in sorted(have & want) if shape.layer_specs[n] == kind):
                found += match_pieces(held, wanted, devices_per_node, layers, sent)
    return tuple(found)


def _ends(shape: ModelShape, devices: range, layout: Layout, sharded: bool) -> PiecesByDevice:
    return {
        device: end_pieces(shape, layout, rank, sharded=sharded, trained_only=True)
        for rank, device in enumerate(devices)
    }


def _stages(
    shape: ModelShape, kind: LayerSpec, devices: range, layout: Layout, sharded: bool
) -> list[tuple[set[int], PiecesByDevice]]:
    stages: list[dict[int, Sequence[ShardPiece]]] = [{} for _ in range(layout.pp)]
    for rank, device in enumerate(devices):
        pieces = layer_pieces(shape, kind, layout, rank, sharded=sharded, trained_only=True)
        stages[layout.coordinates(rank).pp][device] = pieces
    return [(set(held_layers(shape, layout, stage)), held) for stage, held in enumerate(stages)]


class _Grid:
    """One tensor, cut at every edge of a held piece, so that a device holds a cell wholly or not at all."""

    def __init__(self, held: list[tuple[int, ShardPiece]]) -> None:
        axes = zip(*(piece.box for _, piece in held), strict=True)
        self.cuts = [sorted({edge for span in spans for edge in span}) for spans in axes]
        self.cells: dict[Box, dict[int, ShardPiece]] = defaultdict(dict)
        for device, piece in held:
            for cell in self._touched(piece.box):
                self.cells[cell][device] = piece

    def overlaps(self, box: Box) -> Iterator[tuple[Box, dict[int, ShardPiece]]]:
        for cell in self._touched(box):
            yield (
                tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(cell, box, strict=True)),
                self.cells[cell],
            )

    def _touched(self, box: Box) -> Iterator[Box]:
        spans = []
        for cuts, (start, stop) in zip(self.cuts, box, strict=True):
            between = range(bisect_right(cuts, start) - 1, bisect_left(cuts, stop)) if start < stop else ()
            spans.append([(cuts[index], cuts[index + 1]) for index in between])
        return product(*spans)


def _grids(held: PiecesByDevice) -> dict[str, _Grid]:
    by_tensor = defaultdict(list)
    for device, pieces in held.items():
        for piece in pieces:
            by_tensor[piece.tensor].append((device, piece))
    return {tensor: _Grid(holders) for tensor, holders in by_tensor.items()}


def _offset(piece: ShardPiece, box: Box) -> tuple[int, ...]:
    """Where a box inside a piece starts in the local tensor."""
    return tuple(at + inner[0] - outer[0] for at, outer, inner in zip(piece.at, piece.box, box, strict=True))
