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

from ..shapes.model import Dims, ModelShape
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
    sharded: bool = False  # over DP too

    def trained_pieces(self, shape: ModelShape, device: int) -> list[ShardPiece]:
        return rank_pieces(
            shape, self.layout, self.devices.index(device), sharded=self.sharded, trained_only=True
        )


class _Tensor(NamedTuple):
    dims: Dims
    cut: str | None = None  # which of `_spans` a TP rank holds; None is the whole
    axis: int = 0


def logical_tensors(shape: ModelShape) -> dict[str, Dims]:
    """Every logical tensor, in the order of the forward pass."""
    ends = {name: tensor.dims for name, tensor in _ends(shape).items()}
    first = {name: ends.pop(name) for name in ("embedding", "positions") if name in ends}
    layer = _layer(shape)
    return (
        first
        | {layer_tensor(n, name): layer[name].dims for n in range(shape.layers) for name in layer}
        | ends
    )


@lru_cache(maxsize=64)
def parameter_count(shape: ModelShape) -> int:
    """Every logical parameter once, adapters included."""
    return sum(math.prod(dims) for dims in logical_tensors(shape).values())


def layer_tensor(layer: int, name: str) -> str:
    return f"layers.{layer}.{name}"


def is_trained(shape: ModelShape, tensor: str) -> bool:
    """LoRA trains its adapters and a scalar head, and nothing else."""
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


def rank_heads(shape: ModelShape, tp: int, rank: int) -> tuple[range, range]:
    """A TP rank's query heads, and the KV heads that they read, which a neighbour may hold too."""
    queries = even_split(shape.heads, tp, rank)
    group = max(1, shape.heads // shape.kv_heads)
    return queries, range(queries.start // group, -(-queries.stop // group))


def layout_problem(shape: ModelShape, layout: Layout) -> str | None:
    """Why a model cannot run in a layout; None if it can."""
    if not shape.splittable and layout.tp * layout.pp > 1:
        return "the model runs on its stock forward pass, so tp and pp must be 1"
    if layout.pp > shape.layers:
        return f"pp {layout.pp} is more than the model's {shape.layers} layers"
    units = {"attention heads": shape.heads, "vocabulary rows": shape.vocab}
    units |= {"experts": shape.experts} if shape.experts else {"FFN units": shape.ffn}
    for name, count in units.items():
        if layout.tp > max(count, 1):
            return f"tp {layout.tp} is more than the model's {count} {name}"
    return None


def rank_pieces(
    shape: ModelShape, layout: Layout, rank: int, *, sharded: bool = False, trained_only: bool = False
) -> list[ShardPiece]:
    """All that a rank holds. `sharded` cuts each local tensor again, on dimension 0 over DP."""
    layer = layer_pieces(shape, layout, rank, sharded=sharded, trained_only=trained_only)
    return end_pieces(shape, layout, rank, sharded=sharded, trained_only=trained_only) + [
        ShardPiece(layer_tensor(n, piece.tensor), piece.box, piece.at)
        for n in stage_layers(shape, layout.pp, layout.coordinates(rank).pp)
        for piece in layer
    ]


def layer_pieces(
    shape: ModelShape, layout: Layout, rank: int, *, sharded: bool = False, trained_only: bool = False
) -> list[ShardPiece]:
    """What a rank holds of each layer of its stage, named without the `layers.N.` prefix."""
    return _pieces(shape, _layer(shape), layout, rank, sharded, trained_only)


def end_pieces(
    shape: ModelShape, layout: Layout, rank: int, *, sharded: bool = False, trained_only: bool = False
) -> list[ShardPiece]:
    """What a rank holds outside the layers. For a stock model, that is everything."""
    stage = layout.coordinates(rank).pp
    first, last = stage == 0, stage == layout.pp - 1
    here = {"embedding": first or (last and shape.tied and not shape.labels), "positions": first}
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


def _pieces(
    shape: ModelShape, held: dict[str, _Tensor], layout: Layout, rank: int, sharded: bool, trained_only: bool
) -> list[ShardPiece]:
    dp, tp, _ = layout.coordinates(rank)
    spans = _spans(shape, layout.tp, tp)
    found = []
    for name, (dims, cut, axis) in held.items():
        if trained_only and not is_trained(shape, name):
            continue
        rest = [(0, size) for size in dims[1:]]
        if cut and axis:
            rest[axis - 1] = spans[cut][0]
        rows = spans[cut] if cut and not axis else [(0, dims[0])]
        count = sum(stop - start for start, stop in rows)
        mine = fsdp_chunk(count, layout.dp, dp) if sharded else range(count)
        offset = 0
        for start, stop in rows:
            low, high = max(offset, mine.start), min(offset + stop - start, mine.stop)
            if low < high:
                box = ((start + low - offset, start + high - offset), *rest)
                found.append(ShardPiece(name, box, (low - mine.start,) + (0,) * len(rest)))
            offset += stop - start
    return found


@lru_cache(maxsize=1024)
def _spans(shape: ModelShape, tp: int, rank: int) -> dict[str, list[tuple[int, int]]]:
    def span(run: range, width: int = 1, offset: int = 0) -> tuple[int, int]:
        return (offset + run.start) * width, (offset + run.stop) * width

    def joined(*parts: tuple[int, int]) -> list[tuple[int, int]]:
        return [(0, parts[-1][1])] if tp == 1 else list(parts)

    queries, keys = rank_heads(shape, tp, rank)
    q, k = span(queries, shape.head_dim), span(keys, shape.head_dim, shape.heads)
    ffn = even_split(shape.ffn, tp, rank)
    return {
        "q": [q],
        "kv": [span(keys, shape.head_dim)],
        "qkv": joined(q, k, span(keys, shape.head_dim, shape.heads + shape.kv_heads)),
        "ffn": [span(ffn)],
        "gate_up": joined(span(ffn), span(ffn, offset=shape.ffn)),
        "experts": [span(even_split(shape.experts, tp, rank))],
        "vocab": [span(even_split(shape.vocab, tp, rank))],
    }


@lru_cache(maxsize=64)
def _layer(shape: ModelShape) -> dict[str, _Tensor]:
    if shape.stock_tensors:
        return {}
    hidden, up = shape.hidden, shape.ffn * (1 + shape.gated)
    found = _norm(shape, "attention_norm")
    found["qkv"] = _Tensor(((shape.heads + 2 * shape.kv_heads) * shape.head_dim, hidden), "qkv")
    if shape.qk_norm:
        found |= dict.fromkeys(("q_norm", "k_norm"), _Tensor((shape.head_dim,)))
    found["out"] = _Tensor((hidden, shape.heads * shape.head_dim), "q", 1)
    found |= _norm(shape, "ffn_norm")
    if shape.experts:
        found["router"] = _Tensor((shape.experts, hidden))
        found["up"] = _Tensor((shape.experts, up, hidden), "experts")
        found["down"] = _Tensor((shape.experts, hidden, shape.ffn), "experts")
    else:
        found["up"] = _Tensor((up, hidden), "gate_up" if shape.gated else "ffn")
        found["down"] = _Tensor((hidden, shape.ffn), "ffn", 1)
    if shape.post_norms:
        found |= _norm(shape, "post_attention_norm") | _norm(shape, "post_ffn_norm")
    for name in ("qkv", "out", "up", "down"):
        if name in shape.biases:
            dims, cut, axis = found[name]
            found[f"{name}_bias"] = _Tensor(dims[:1], None if axis else cut)
    return found | _adapters(shape)


def _adapters(shape: ModelShape) -> dict[str, _Tensor]:
    """Of an adapter's two matrices, TP cuts the one that touches the cut side of its projection."""
    cuts = {
        "q": "q",
        "k": "kv",
        "v": "kv",
        "qkv": "qkv",
        "out": "q",
        "gate": "ffn",
        "up": "ffn",
        "down": "ffn",
    }
    found = {}
    for name, (outputs, inputs) in shape.projections.items():
        if shape.lora_rank and (name in shape.lora_targets or not shape.lora_targets or not shape.splittable):
            by_input = name in ("out", "down")
            found[f"{name}_lora_a"] = _Tensor((shape.lora_rank, inputs), cuts[name] if by_input else None, 1)
            found[f"{name}_lora_b"] = _Tensor((outputs, shape.lora_rank), None if by_input else cuts[name])
    return found


@lru_cache(maxsize=64)
def _ends(shape: ModelShape) -> dict[str, _Tensor]:
    if shape.stock_tensors:
        return {name: _Tensor(dims) for name, dims in shape.stock_tensors}
    found = {"embedding": _Tensor((shape.vocab, shape.hidden), "vocab")}
    if shape.learned_positions:
        found["positions"] = _Tensor((shape.max_positions, shape.hidden))
    found |= _norm(shape, "norm")
    if shape.labels:
        found["head"] = _Tensor((shape.labels, shape.hidden))
    elif not shape.tied:
        found["head"] = found["embedding"]
    return found


def _norm(shape: ModelShape, name: str) -> dict[str, _Tensor]:
    names = (name, f"{name}_bias") if "norm" in shape.biases else (name,)
    return dict.fromkeys(names, _Tensor((shape.hidden,)))
