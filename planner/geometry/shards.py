"""Shard geometry: which part of which tensor each rank of a layout holds.

A logical tensor has one name in every family, and a matrix is [outputs, inputs]. `qkv` stacks the rows of
queries, keys and values, and `up` those of gate and up; experts add a first dimension. Tied weights are the
one tensor `embedding`, held by both end stages. A rank's local tensor has the name of the logical one and is
the concatenation of its pieces.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from ..shapes.layers import Band, Dims, Experts, LayerSpec, Mlp, TensorSpec
from ..shapes.model import ModelShape
from ..shapes.towers import TOWER_PREFIX
from .layout import Layout

Box = tuple[tuple[int, int], ...]  # (start, stop) along each dimension


class ShardPiece(NamedTuple):
    tensor: str
    box: Box  # in the logical tensor
    at: tuple[int, ...]  # where the box starts in the local tensor


@dataclass(frozen=True)
class Sharding:
    """How one copy of a model, or of its training state, is spread over devices."""

    devices: range
    layout: Layout = Layout()  # noqa: RUF009 (it is frozen)
    sharded: bool = False  # over the ranks that hold the same weights too

    def trained_pieces(self, shape: ModelShape, device: int) -> list[ShardPiece]:
        return rank_pieces(
            shape, self.layout, self.devices.index(device), sharded=self.sharded, trained_only=True
        )


def logical_tensors(shape: ModelShape) -> dict[str, Dims]:
    """Every logical tensor, in the order of the forward pass."""
    return {name: tensor.dims for name, tensor in tensor_specs(shape).items()}


@lru_cache(maxsize=64)
def tensor_specs(shape: ModelShape) -> dict[str, TensorSpec]:
    ends = dict(_ends(shape))
    inputs = (*_tower_tensors(shape), "embedding", "positions")
    found: dict[str, TensorSpec] = {name: ends.pop(name) for name in inputs if name in ends}
    for n, layer in enumerate(shape.layer_specs):
        found |= {layer_tensor(n, name): tensor for name, tensor in layer_tensors(shape, layer).items()}
    return found | ends


@lru_cache(maxsize=64)
def parameter_count(shape: ModelShape) -> int:
    """Every logical parameter once, adapters included."""
    return sum(math.prod(dims) for dims in logical_tensors(shape).values())


def layer_tensor(layer: int, name: str) -> str:
    return f"layers.{layer}.{name}"


def is_trained(shape: ModelShape, tensor: str) -> bool:
    """LoRA trains its adapters and a scalar head. A vision tower is trained whole, or not at all."""
    if tensor.startswith((TOWER_PREFIX, *shape.stock_tower)):
        return shape.trains_tower
    if not shape.lora_rank or tensor.endswith(("lora_a", "lora_b")):
        return True
    return bool(shape.labels) and tensor.split(".")[0] in ("head", "score", "classifier", "pre_classifier")


def even_split(count: int, parts: int, part: int) -> range:
    """One of `parts` runs, whose lengths differ by at most one; the longer come first."""
    size, extra = divmod(count, parts)
    start = part * size + min(part, extra)
    return range(start, start + size + (part < extra))


def fsdp_chunk(count: int, parts: int, part: int) -> range:
    """The rows that `torch.chunk`, and so FSDP, gives to a part. The last parts may get none."""
    size = -(-count // parts)
    return range(min(part * size, count), min((part + 1) * size, count))


def stage_layers(shape: ModelShape, pp: int, stage: int) -> range:
    """The last stage also has the head, so it is never one of the longer."""
    return even_split(shape.layers, pp, stage)


def stage_chunks(shape: ModelShape, layout: Layout, stage: int) -> list[range]:
    """A stage's `vpp` runs of layers. Together they have as many as it would hold without interleaving."""
    return [
        stage_layers(shape, layout.pp * layout.vpp, chunk * layout.pp + stage) for chunk in range(layout.vpp)
    ]


def held_layers(shape: ModelShape, layout: Layout, stage: int) -> list[int]:
    return [layer for chunk in stage_chunks(shape, layout, stage) for layer in chunk]


def held_units(band: Band, parts: int, part: int) -> range:
    """A KV head may be held by a neighbour too."""
    if not band.readers:
        return even_split(band.units, parts, part)
    return read_heads(even_split(band.readers, parts, part), max(1, band.readers // band.units))


def read_heads(queries: range, group: int) -> range:
    """The KV heads of some query heads, of which `group` read each."""
    return range(queries.start // group, -(-queries.stop // group))


def layout_problem(shape: ModelShape, layout: Layout) -> str | None:
    """Why a model cannot run in a layout; None if it can."""
    if not shape.splittable and layout.tp * layout.pp * layout.cp * layout.ep > 1:
        return "the model runs on its stock forward pass, so tp and pp must be 1, as must cp and ep"
    if layout.pp > shape.layers:
        return f"pp {layout.pp} is more than the model's {shape.layers} layers"
    if layout.vpp > 1 and layout.pp == 1:
        return f"vpp {layout.vpp} interleaves the stages of a pipeline, so pp must be more than 1"
    if layout.pp * layout.vpp > shape.layers:
        return f"pp {layout.pp} x vpp {layout.vpp} is more than the model's {shape.layers} layers"
    if layout.ep > max(1, shape.experts):
        return f"ep {layout.ep} is more than the model's {shape.experts} experts"
    if layout.stage_size % layout.ep:
        return f"ep {layout.ep} does not divide the {layout.stage_size} devices of a pipeline stage"
    for name, count in _units(shape):
        if layout.tp > max(count, 1) and (name != "experts" or layout.ep == 1):
            return f"tp {layout.tp} is more than the model's {count} {name}"
    return None


def rank_pieces(
    shape: ModelShape, layout: Layout, rank: int, *, sharded: bool = False, trained_only: bool = False
) -> list[ShardPiece]:
    """All that a rank holds. `sharded` cuts each local tensor again, on dimension 0 over its copies."""
    by_kind = {
        layer: layer_pieces(shape, layer, layout, rank, sharded=sharded, trained_only=trained_only)
        for layer in shape.layer_kinds
    }
    return end_pieces(shape, layout, rank, sharded=sharded, trained_only=trained_only) + [
        ShardPiece(layer_tensor(n, piece.tensor), piece.box, piece.at)
        for n in held_layers(shape, layout, layout.coordinates(rank).pp)
        for piece in by_kind[shape.layer_specs[n]]
    ]


def layer_pieces(
    shape: ModelShape,
    layer: LayerSpec,
    layout: Layout,
    rank: int,
    *,
    sharded: bool = False,
    trained_only: bool = False,
) -> list[ShardPiece]:
    """What a rank holds of each such layer of its stage, named without the `layers.N.` prefix."""
    return _pieces(shape, layer_tensors(shape, layer), layout, rank, sharded, trained_only)


def end_pieces(
    shape: ModelShape, layout: Layout, rank: int, *, sharded: bool = False, trained_only: bool = False
) -> list[ShardPiece]:
    """What a rank holds outside the layers. For a stock model, that is everything."""
    stage = layout.coordinates(rank).pp
    first, last = stage == 0, stage == layout.pp - 1
    here = {"embedding": first or (last and shape.tied and not shape.labels), "positions": first}
    here |= dict.fromkeys(_tower_tensors(shape), first)
    held = {name: tensor for name, tensor in _ends(shape).items() if here.get(name, last)}
    return _pieces(shape, held, layout, rank, sharded, trained_only)


def whole_piece(tensor: str, dims: Dims) -> ShardPiece:
    return ShardPiece(tensor, tuple((0, size) for size in dims), (0,) * len(dims))


def local_dims(held: Iterable[ShardPiece]) -> dict[str, Dims]:
    """The dimensions of the local tensors that these pieces make up."""
    found: dict[str, Dims] = {}
    for name, box, at in held:
        ends = tuple(offset + stop - start for offset, (start, stop) in zip(at, box, strict=True))
        found[name] = tuple(map(max, ends, found.get(name, ends)))
    return found


@lru_cache(maxsize=256)
def layer_tensors(shape: ModelShape, layer: LayerSpec) -> dict[str, TensorSpec]:
    """With norms, biases and adapters."""
    if shape.stock_tensors:
        return {}
    found: dict[str, TensorSpec] = {}
    for name, part in zip(("attention", "ffn"), layer, strict=True):
        if part:
            found |= ({} if shape.no_pre_norms else _norm(shape, f"{name}_norm")) | part.tensors(shape.hidden)
            found |= _norm(shape, f"post_{name}_norm") if shape.post_norms else {}
    adapters = _adapters(shape, found)
    for name in shape.biases:
        if tensor := found.get(name):
            cut = () if tensor.axis else tensor.cut
            found[f"{name}_bias"] = tensor._replace(
                dims=tensor.dims[: 1 + tensor.routed], cut=cut, axis=0, adaptable=False
            )
    return found | adapters


@lru_cache(maxsize=64)
def _units(shape: ModelShape) -> list[tuple[str, int]]:
    """What TP deals out, and how many there are of each."""
    mixers = (layer.mixer.sizes for layer in shape.layer_kinds if layer.mixer)
    found = [*((sizes.unit_name, sizes.query.units) for sizes in mixers), ("vocabulary rows", shape.vocab)]
    for _, ffn in shape.layer_kinds:
        if isinstance(ffn, Mlp):
            found.append(("FFN units", ffn.width))
        elif isinstance(ffn, Experts):
            found += [("experts", ffn.count), *[("units of a shared expert", ffn.shared)] * bool(ffn.shared)]
    return found


def _pieces(
    shape: ModelShape,
    held: dict[str, TensorSpec],
    layout: Layout,
    rank: int,
    sharded: bool,
    trained_only: bool,
) -> list[ShardPiece]:
    found = []
    for name, (dims, cut, axis, *_, routed) in held.items():
        if trained_only and not is_trained(shape, name):
            continue
        parts = layout.expert_ranks if routed else layout.tp
        copy, part = divmod(rank % layout.stage_size, parts)
        rest = [(0, size) for size in dims[1:]]
        if cut and axis:
            rest[axis - 1] = _spans(cut, parts, part)[0]
        rows = _spans(cut, parts, part) if cut and not axis else [(0, dims[0])]
        count = sum(stop - start for start, stop in rows)
        mine = fsdp_chunk(count, layout.stage_size // parts, copy) if sharded else range(count)
        offset = 0
        for start, stop in rows:
            low, high = max(offset, mine.start), min(offset + stop - start, mine.stop)
            if low < high:
                box = ((start + low - offset, start + high - offset), *rest)
                found.append(ShardPiece(name, box, (low - mine.start,) + (0,) * len(rest)))
            offset += stop - start
    return found


@lru_cache(maxsize=4096)
def _spans(cut: tuple[Band, ...], parts: int, part: int) -> list[tuple[int, int]]:
    spans, offset = [], 0
    for band in cut:
        units = held_units(band, parts, part)
        spans.append((offset + units.start * band.width, offset + units.stop * band.width))
        offset += band.size
    return [(0, offset)] if parts == 1 else spans


def _adapters(shape: ModelShape, tensors: dict[str, TensorSpec]) -> dict[str, TensorSpec]:
    """Of an adapter's two matrices, TP cuts the one that touches the cut side of its projection."""
    found = {}
    for fused, tensor in tensors.items():
        if not (shape.lora_rank and tensor.adaptable):
            continue
        apart: dict[str, tuple[int, tuple[Band, ...]]] = {
            name: (band.size, (band,)) for name, band in zip(tensor.parts, tensor.cut, strict=False)
        }
        for name, (outputs, cut) in (apart or {fused: (tensor.dims[0], tensor.cut)}).items():
            if name in shape.lora_targets or not shape.lora_targets or not shape.splittable:
                found[f"{name}_lora_a"] = TensorSpec(
                    (shape.lora_rank, tensor.dims[1]), cut if tensor.axis else (), 1
                )
                found[f"{name}_lora_b"] = TensorSpec((outputs, shape.lora_rank), () if tensor.axis else cut)
    return found


@lru_cache(maxsize=64)
def _ends(shape: ModelShape) -> dict[str, TensorSpec]:
    if shape.stock_tensors:
        return {name: TensorSpec(dims) for name, dims in shape.stock_tensors}
    found = _tower_tensors(shape)
    found["embedding"] = TensorSpec((shape.vocab, shape.hidden), (Band(shape.vocab),))
    if shape.learned_positions:
        found["positions"] = TensorSpec((shape.max_positions, shape.hidden))
    found |= _norm(shape, "norm")
    if shape.labels:
        found["head"] = TensorSpec((shape.labels, shape.hidden))
    elif not shape.tied:
        found["head"] = found["embedding"]
    return found


def _tower_tensors(shape: ModelShape) -> dict[str, TensorSpec]:
    """Of a trained tower, which every rank of the first stage holds whole."""
    return {name: TensorSpec(dims) for name, dims in shape.tower.tensors} if shape.tower else {}


def _norm(shape: ModelShape, name: str) -> dict[str, TensorSpec]:
    names = (name, f"{name}_bias") if "norm" in shape.biases else (name,)
    return dict.fromkeys(names, TensorSpec((shape.hidden,)))
