"""Reading pieces from a checkpoint, and nothing but those pieces."""

import zipfile
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from planner.geometry.shards import Box, ShardPiece, logical_tensors
from planner.shapes.model import Dims

from ..errors import JobError
from .files import weight_files
from .fresh import fresh_tensor, is_fresh
from .naming import StoredPart, module_name, stored_parts
from .spec import ModelSpec
from .stock import StockModel


class StoredWeights:
    """The stored tensors of a model of a known family, under the names that `naming` gives."""

    def __init__(self, spec: ModelSpec) -> None:
        self.dims: dict[str, Dims] = {}
        self._where: dict[str, tuple[Path, str]] = {}
        self._pickled = lru_cache(maxsize=1)(_unpickle)
        base = f"{spec.family.base}."
        for file in weight_files(spec.path, spec.commit):
            for stored, dims in list_stored(file).items():
                name = stored.replace("lm_head", spec.family.head)
                if not name.startswith((base, spec.family.head, "score")):  # saved from the base model
                    name = base + name
                self.dims[name], self._where[name] = dims, (file, stored)
        head, embedding = f"{spec.family.head}.weight", f"{module_name(spec, '', 'embedding')}.weight"
        if spec.shape.tied and head in self.dims and embedding not in self.dims:
            self.dims[embedding], self._where[embedding] = self.dims[head], self._where[head]

    def read(self, name: str, box: Box) -> Tensor:
        file, stored = self._where[name]
        if file.suffix != ".safetensors":
            return self._pickled(file)[stored][_slices(box)]
        # Opened for each read, so that the pages it maps do not add up in this process.
        with safe_open(file, "pt") as opened:
            return opened.get_slice(stored)[_slices(box)]


def list_stored(file: Path) -> dict[str, Dims]:
    try:
        if file.suffix != ".safetensors":
            return {name: tuple(tensor.shape) for name, tensor in _unpickle(file).items()}
        with safe_open(file, "pt") as opened:
            return {name: tuple(opened.get_slice(name).get_shape()) for name in opened.keys()}  # noqa: SIM118
    except Exception as error:  # the two readers raise many kinds
        raise JobError(f"{file} is truncated or damaged ({error}). Download or copy it again.") from None


@torch.no_grad()
def load_pieces(spec: ModelSpec, pieces: Iterable[ShardPiece], into: Mapping[str, Tensor]) -> None:
    """Fill local tensors with the model's initial weights. Meta tensors hold none, and need no files."""
    if any(tensor.is_meta for tensor in into.values()):
        return
    if not spec.shape.splittable:
        whole = StockModel.load(spec, torch.float32).tensors()
        for piece in pieces:
            piece_view(into, piece).copy_(torch.atleast_1d(whole[piece.tensor])[_slices(piece.box)])
        return
    checkpoint, logical = StoredWeights(spec), logical_tensors(spec.shape)
    for piece in pieces:
        target, dims = piece_view(into, piece), logical[piece.tensor]
        if is_fresh(spec, piece.tensor):
            target.copy_(fresh_tensor(spec, piece.tensor, dims)[_slices(piece.box)])
            continue
        for part in stored_parts(spec, piece.tensor, dims):
            if part.expert is None:
                _copy(checkpoint, part, piece.box, target)
            elif part.expert in range(*piece.box[0]):
                _copy(checkpoint, part, piece.box[1:], target[part.expert - piece.box[0][0]])


def piece_view(local: Mapping[str, Tensor], piece: ShardPiece) -> Tensor:
    """Where a piece lies in its local tensor."""
    spans = zip(piece.at, piece.box, strict=True)
    return local[piece.tensor][tuple(slice(at, at + stop - start) for at, (start, stop) in spans)]


def _copy(checkpoint: StoredWeights, part: StoredPart, box: Box, target: Tensor) -> None:
    low, high = max(box[0][0], part.rows.start), min(box[0][1], part.rows.stop)
    if low < high:
        shift = part.start - part.rows.start
        stored = ((low + shift, high + shift), *box[1:])
        values = checkpoint.read(part.name, stored[::-1] if part.transposed else stored)
        target[low - box[0][0] : high - box[0][0]].copy_(values.T if part.transposed else values)


def _slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(*span) for span in box)


def _unpickle(file: Path) -> dict[str, Any]:
    return torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
