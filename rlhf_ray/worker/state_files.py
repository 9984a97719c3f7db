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
    """Returns the file's entry in the manifest."""
    boxes = {
        _key(part, piece): box_view(tensors[piece.tensor], piece.at, _size(piece)).cpu().contiguous()
        for part, tensors in state.items()
        for piece in pieces
    }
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
        files = [stack.enter_context(safe_open(path, "pt")) for path in paths]
        keys = [(file, key) for file in files for key in file.keys() if key.startswith("weights|")]  # noqa: SIM118
        stored = [(file, _piece(key)) for file, key in keys]
        if {piece.tensor for piece in wanted} <= {piece.tensor for _, piece in stored}:
            _read(stored, wanted, state)
            return
        for part, tensors in state.items():
            checkpoint = StoredWeights(spec, _StockState(stored, part))
            for piece in wanted:
                read_piece(spec, checkpoint, piece, piece_view(tensors, piece))


class _StockState:
    """One part of a stock model's state, as if it were the model's own weights."""

    def __init__(self, stored: Sequence[tuple[Any, ShardPiece]], part: str) -> None:
        self._part, self._stored = part, dict[str, list[tuple[Any, ShardPiece]]]()
        for file, piece in stored:
            self._stored.setdefault(stock_stored_name(piece.tensor), []).append((file, piece))
        self.dims = {
            name: local_dims(piece._replace(at=tuple(start for start, _ in piece.box)) for _, piece in own)[
                own[0][1].tensor
            ]
            for name, own in self._stored.items()
        }

    def read(self, name: str, box: Box) -> Tensor:
        piece = ShardPiece(self._stored[name][0][1].tensor, box, (0,) * len(box))
        found = torch.empty(_size(piece))
        _read(self._stored[name], [piece], {self._part: {piece.tensor: found}})
        return found


def _read(
    stored: Sequence[tuple[Any, ShardPiece]],
    wanted: Sequence[ShardPiece],
    state: Mapping[str, Mapping[str, Tensor]],
) -> None:
    for route in match_pieces({index: [piece] for index, (_, piece) in enumerate(stored)}, {-1: wanted}, 1):
        file, piece = stored[route.source]
        box = tuple(slice(at, at + size) for at, size in zip(route.source_at, route.size, strict=True))
        for part, tensors in state.items():
            box_view(tensors[route.tensor], route.target_at, route.size).copy_(
                file.get_slice(_key(part, piece))[box]
            )
        note_progress()


def _key(part: str, piece: ShardPiece) -> str:
    return f"{part}|{piece.tensor}|{','.join(f'{start}:{stop}' for start, stop in piece.box)}"


def _piece(key: str) -> ShardPiece:
    _, tensor, spans = key.split("|")
    box = tuple(
        (int(start), int(stop)) for start, stop in (span.split(":") for span in spans.split(",") if span)
    )
    return ShardPiece(tensor, box, (0,) * len(box))


def _size(piece: ShardPiece) -> list[int]:
    return [stop - start for start, stop in piece.box]


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**24):
            checksum = zlib.crc32(block, checksum)
            note_progress()
    return checksum
