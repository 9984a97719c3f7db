"""One worker's share of a checkpoint: a safetensors file of boxes, each named by where it belongs.

A key is `part|tensor|start:stop,start:stop`, in the logical tensor, so any layout can read what any other wrote.
"""

import os
import zlib
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from planner.geometry.shards import Box, ShardPiece, local_dims
from planner.geometry.transfer import match_pieces

from ..models.checkpoint.naming import stock_stored_name
from ..models.checkpoint.stored import StoredWeights
from ..models.loading import piece_view, read_piece
from ..models.spec import ModelSpec
from ..util.progress import note_progress
from .reallocate import box_view


def write_state(
    path: Path, state: Mapping[str, Mapping[str, Tensor]], pieces: Sequence[ShardPiece]
) -> dict[str, Any]:
    """Writes those pieces of each part of the state, and returns the file's entry in the manifest."""
    boxes = {}
    for part, tensors in state.items():
        for piece in pieces:
            view = box_view(tensors[piece.tensor], piece.at, _size(piece))
            boxes[_key(part, piece)] = view.cpu().contiguous()
    save_file(boxes, path)
    return seal_file(path)


def seal_file(path: Path) -> dict[str, Any]:
    """Flushes a file to its disk, and describes it so that damage will show."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
    return {"name": path.name, "bytes": path.stat().st_size, "crc32": _checksum(path)}


def is_intact(folder: Path, entry: Mapping[str, Any]) -> bool:
    path = folder / entry["name"]
    return path.is_file() and path.stat().st_size == entry["bytes"] and _checksum(path) == entry["crc32"]


@torch.no_grad()
def read_state(
    spec: ModelSpec,
    paths: Sequence[str],
    wanted: Sequence[ShardPiece],
    state: Mapping[str, Mapping[str, Tensor]],
) -> None:
    """Fills `state` in place, reading only the boxes that overlap `wanted`.

    They may have been written on the stock path, as by a release that did not know the model's family.
    """
    with ExitStack() as stack:
        stored = []
        for path in paths:
            file = stack.enter_context(safe_open(path, "pt"))
            keys = file.keys()
            stored += [(file, _parse_key(key)) for key in keys if key.startswith("weights|")]
        if {piece.tensor for piece in wanted} <= {piece.tensor for _, piece in stored}:
            _read_boxes(stored, wanted, state)
            return
        for part, tensors in state.items():
            checkpoint = StoredWeights(spec, _StockState(stored, part))
            for piece in wanted:
                read_piece(spec, checkpoint, piece, piece_view(tensors, piece))


class _StockState:
    """One part of a stock model's state, as if it were the model's own weights."""

    def __init__(self, stored: Sequence[tuple[Any, ShardPiece]], part: str) -> None:
        self._part = part
        self._stored: dict[str, list[tuple[Any, ShardPiece]]] = {}
        for file, piece in stored:
            self._stored.setdefault(stock_stored_name(piece.tensor), []).append((file, piece))
        self.dims = {}
        for name, own in self._stored.items():
            # With each piece where its box begins, they span the whole tensor.
            pieces = [piece._replace(at=tuple(start for start, _ in piece.box)) for _, piece in own]
            self.dims[name] = local_dims(pieces)[pieces[0].tensor]

    def read(self, name: str, box: Box) -> Tensor:
        piece = ShardPiece(self._stored[name][0][1].tensor, box, (0,) * len(box))
        found = torch.empty(_size(piece))
        _read_boxes(self._stored[name], [piece], {self._part: {piece.tensor: found}})
        return found


def _read_boxes(
    stored: Sequence[tuple[Any, ShardPiece]],
    wanted: Sequence[ShardPiece],
    state: Mapping[str, Mapping[str, Tensor]],
) -> None:
    sources = {index: [piece] for index, (_, piece) in enumerate(stored)}
    for route in match_pieces(sources, {-1: wanted}, 1):
        file, piece = stored[route.source]
        box = tuple(slice(at, at + size) for at, size in zip(route.source_at, route.size, strict=True))
        for part, tensors in state.items():
            target = box_view(tensors[route.tensor], route.target_at, route.size)
            target.copy_(file.get_slice(_key(part, piece))[box])
        note_progress()


def _key(part: str, piece: ShardPiece) -> str:
    spans = ",".join(f"{start}:{stop}" for start, stop in piece.box)
    return f"{part}|{piece.tensor}|{spans}"


def _parse_key(key: str) -> ShardPiece:
    _, tensor, spans = key.split("|")
    box = []
    for span in spans.split(","):
        if span:
            start, stop = span.split(":")
            box.append((int(start), int(stop)))
    return ShardPiece(tensor, tuple(box), (0,) * len(box))


def _size(piece: ShardPiece) -> list[int]:
    return [stop - start for start, stop in piece.box]


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        for block in iter(lambda: file.read(2**24), b""):
            checksum = zlib.crc32(block, checksum)
            note_progress()
    return checksum
