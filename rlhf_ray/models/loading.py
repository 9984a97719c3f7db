"""Reading pieces from a checkpoint, and nothing but those pieces."""

from collections.abc import Collection, Iterable, Mapping

import torch
from torch import Tensor

from planner.geometry.shards import Box, ShardPiece, logical_tensors, tensor_specs

from ..util.progress import note_progress
from .checkpoint.fresh import fresh_tensor, is_fresh
from .checkpoint.naming import StoredPart, parameter_name, stored_parts
from .checkpoint.stored import StoredWeights
from .spec import ModelSpec
from .stock import StockModel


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
        if is_fresh(spec, piece.tensor):
            piece_view(into, piece).copy_(
                fresh_tensor(spec, piece.tensor, logical[piece.tensor])[_slices(piece.box)]
            )
        else:
            read_piece(spec, checkpoint, piece, piece_view(into, piece))
        note_progress("tensors", 1)


def read_piece(spec: ModelSpec, checkpoint: StoredWeights, piece: ShardPiece, target: Tensor) -> None:
    for part in stored_parts(spec, piece.tensor, tensor_specs(spec.shape)[piece.tensor].dims):
        if part.expert is None:
            _copy(checkpoint, part, piece.box, target)
        elif part.expert in range(*piece.box[0]):
            _copy(checkpoint, part, piece.box[1:], target[part.expert - piece.box[0][0]])


def correction_names(spec: ModelSpec) -> dict[int, str]:
    """By layer, the stored names of the corrections to its router's scores."""
    layers = (
        spec.shape.expert_layers
        if spec.shape.splittable and "router_correction" in spec.family.parameters
        else ()
    )
    return {n: parameter_name(spec, f"layers.{n}.", "router_correction") for n in layers}


def router_corrections(spec: ModelSpec, layers: Collection[int], read: bool = True) -> dict[int, Tensor]:
    """Of those layers, in float32. They are no logical tensors, as nothing changes them. Unless `read`, zeros."""
    names = {n: name for n, name in correction_names(spec).items() if n in layers}
    checkpoint = StoredWeights(spec) if names and read else None
    return {
        n: checkpoint.read(name).to(torch.float32, copy=True)
        if checkpoint
        else torch.zeros(spec.shape.experts)
        for n, name in names.items()
    }


def piece_view(local: Mapping[str, Tensor], piece: ShardPiece) -> Tensor:
    """Where a piece lies in its local tensor."""
    spans = zip(piece.at, piece.box, strict=True)
    return local[piece.tensor][tuple(slice(at, at + stop - start) for at, (start, stop) in spans)]


def _copy(checkpoint: StoredWeights, part: StoredPart, box: Box, target: Tensor) -> None:
    low, high = max(box[0][0], part.rows.start), min(box[0][1], part.rows.stop)
    if low < high:
        shift = part.start - part.rows.start
        stored = ((low + shift, high + shift), *box[1:])
        values = checkpoint.read(
            part.name, (*stored[:-2], stored[-1], stored[-2]) if part.transposed else stored
        )
        target[low - box[0][0] : high - box[0][0]].copy_(values.mT if part.transposed else values)


def _slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(*span) for span in box)
