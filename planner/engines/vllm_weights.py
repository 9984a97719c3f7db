"""Which part of the weights each of vLLM's ranks is sent, in what order, and along which routes.

vLLM's loaders take whole tensors, and cut their own shard out of each. So a bucket has room for whole tensors, but
only that shard is filled. Experts come one by one, so of them it has room for the rank's own alone.
"""

from collections import Counter
from collections.abc import Mapping
from functools import lru_cache
from itertools import groupby
from math import prod
from typing import NamedTuple

from ..geometry import shards, transfer
from ..geometry.layout import Layout
from ..geometry.shards import Sharding, ShardPiece
from ..geometry.transfer import BUCKET_BYTES, TransferRoute
from ..shapes.layers import Dims, LayerSpec, TensorSpec
from ..shapes.model import ModelShape
from .vllm import padded_vocab

# The matrices that vLLM cuts as our geometry does. It keeps some of the others whole, and they are all small.
_CUT_ALIKE = frozenset(
    {"qkv", "q", "q_up", "kv_up", "out", "up", "down", "in_qkv", "in_qkvz", "in_z", "state_in", "state_out"}
)
_SHARED_EXPERT = frozenset({"shared_up", "shared_down"})
_BY_VOCAB = frozenset({"embedding", "head"})


class BucketSlot(NamedTuple):
    """The room for one logical tensor in a bucket."""

    dims: Dims
    first_expert: int = 0


Bucket = dict[str, BucketSlot]  # by logical tensor


def sent_layout(shape: ModelShape, layout: Layout) -> Layout:
    """How an update is cut. vLLM takes LoRA's adapters whole."""
    return Layout(dp=layout.size) if shape.lora_rank else layout


def bucket_names(shape: ModelShape, layout: Layout, dtype_bytes: int) -> tuple[tuple[str, ...], ...]:
    """The trained logical tensors in the order of the forward pass."""
    return _bucket_names(shape, layout.expert_ranks, dtype_bytes)


def rank_buckets(
    shape: ModelShape, layout: Layout, rank: int, dtype_bytes: int, source_chunks: int = 1
) -> list[Bucket]:
    """What one rank is sent in each round of an update. That is nothing where the bucket is another stage's."""
    layout = sent_layout(shape, layout)
    held = {piece.tensor: piece for piece in shards.rank_pieces(shape, layout, rank, trained_only=True)}
    specs = shards.tensor_specs(shape)
    buckets = []
    for names in bucket_names(shape, layout, dtype_bytes):
        bucket = {}
        for name in filter(held.__contains__, names):
            expert = held[name].box[0][0] if _comes_by_expert(shape, specs[name]) else 0
            bucket[name] = BucketSlot(_slot_dims(shape, specs[name], layout.expert_ranks), expert)
        buckets.append(bucket)
    first = _first_bucket(layout, rank, len(buckets), source_chunks)
    return buckets[first:] + buckets[:first]


def weight_rounds(
    shape: ModelShape, source: Sharding, target: Sharding, devices_per_node: int, dtype_bytes: int
) -> list[list[TransferRoute]]:
    """For each round, the routes that bring each device of `target` its shards, into their places in its bucket."""
    target = Sharding(target.devices, sent_layout(shape, target.layout))
    buckets = bucket_names(shape, target.layout, dtype_bytes)
    numbers = {name: number for number, names in enumerate(buckets) for name in names}
    firsts = {
        device: _first_bucket(target.layout, rank, len(buckets), source.layout.pp * source.layout.vpp)
        for rank, device in enumerate(target.devices)
    }
    rounds: list[list[TransferRoute]] = [[] for _ in buckets]
    for route in _shard_routes(shape, source, target, devices_per_node):
        for name in route.tensors():
            turn = (numbers[name] - firsts[route.target]) % len(buckets)
            rounds[turn].append(route._replace(tensor=name, layers=None))
    return rounds


def largest_bucket_elements(shape: ModelShape, layout: Layout, dtype_bytes: int) -> int:
    return _largest_bucket_elements(shape, layout.expert_ranks, dtype_bytes)


def sent_matrices(shape: ModelShape, layout: Layout) -> float:
    """To one rank, as a checkpoint counts them: each projection of each expert is one."""
    return _all_matrices(shape, layout.expert_ranks) / sent_layout(shape, layout).pp


def _first_bucket(layout: Layout, rank: int, buckets: int, source_chunks: int) -> int:
    """DP replicas begin at different runs of the source's layers, so that all its stages send at once."""
    return layout.coordinates(rank).dp % source_chunks * buckets // source_chunks


def _shard_routes(
    shape: ModelShape, source: Sharding, target: Sharding, devices_per_node: int
) -> list[TransferRoute]:
    sent: Counter[int] = Counter()

    def routes_of(kind: LayerSpec | None, layers: tuple[int, ...] | None) -> list[TransferRoute]:
        layer = layers[0] if layers else 0
        held = _stage_pieces(shape, source, kind, layer)
        specs = shards.layer_tensors(shape, kind) if kind else shards.tensor_specs(shape)
        wanted = {}
        for device, pieces in _stage_pieces(shape, target, kind, layer).items():
            wanted[device] = _as_vllm_holds(shape, target.layout, target.devices.index(device), pieces, specs)
        return transfer.match_pieces(held, wanted, devices_per_node, layers, sent)

    def stages_of(layer: int) -> tuple[int, int]:
        return _stage_of(shape, source.layout, layer), _stage_of(shape, target.layout, layer)

    routes = routes_of(None, None)
    for kind in shape.layer_kinds:
        alike = [layer for layer, spec in enumerate(shape.layer_specs) if spec == kind]
        for _, layers in groupby(alike, stages_of):
            routes += routes_of(kind, tuple(layers))
    return routes


def _stage_of(shape: ModelShape, layout: Layout, layer: int) -> int:
    return next(stage for stage in range(layout.pp) if layer in shards.held_layers(shape, layout, stage))


def _stage_pieces(
    shape: ModelShape, side: Sharding, kind: LayerSpec | None, layer: int
) -> dict[int, list[ShardPiece]]:
    """By device, what it holds of that layer or, without a `kind`, outside the layers."""
    layout = side.layout
    stage = _stage_of(shape, layout, layer)
    found = {}
    for rank, device in enumerate(side.devices):
        if kind is None:
            found[device] = shards.end_pieces(shape, layout, rank, sharded=side.sharded, trained_only=True)
        elif layout.coordinates(rank).pp == stage:
            found[device] = shards.layer_pieces(
                shape, kind, layout, rank, sharded=side.sharded, trained_only=True
            )
    return found


def _as_vllm_holds(
    shape: ModelShape, layout: Layout, rank: int, pieces: list[ShardPiece], specs: Mapping[str, TensorSpec]
) -> list[ShardPiece]:
    """From what the built-in engine would hold. A piece's `at` becomes its place in the slot."""
    # Where replicas share experts, each TP rank runs all of the shared one, on its part of the tokens.
    cut_alike = _CUT_ALIKE if layout.shares_experts else _CUT_ALIKE | _SHARED_EXPERT
    found = []
    for piece in pieces:
        name = piece.tensor
        spec = specs[name]
        if _comes_by_expert(shape, spec):
            found.append(piece)
        elif spec.routed or name in cut_alike:
            found.append(piece._replace(at=tuple(start for start, _ in piece.box)))
        elif name in _BY_VOCAB and spec.cut:
            rows = shards.even_split(padded_vocab(shape), layout.tp, layout.coordinates(rank).tp)
            box = (rows.start, min(rows.stop, shape.vocab)), (0, shape.hidden)
            found.append(ShardPiece(name, box, (rows.start, 0)))
        else:
            found.append(shards.whole_piece(name, spec.dims))
    return list(dict.fromkeys(found))


def _comes_by_expert(shape: ModelShape, spec: TensorSpec) -> bool:
    """gpt-oss, the family with sinks, stores all experts of a layer as one tensor."""
    return spec.routed and not shape.has_sinks


def _slot_dims(shape: ModelShape, spec: TensorSpec, expert_ranks: int) -> Dims:
    if _comes_by_expert(shape, spec):
        return spec.dims[0] // expert_ranks, *spec.dims[1:]
    return spec.dims


@lru_cache(maxsize=64)
def _trained_slots(shape: ModelShape, expert_ranks: int) -> dict[str, Dims]:
    specs = shards.tensor_specs(shape)
    trained = [name for name in specs if shards.is_trained(shape, name)]
    return {name: _slot_dims(shape, specs[name], expert_ranks) for name in trained}


@lru_cache(maxsize=64)
def _bucket_names(shape: ModelShape, expert_ranks: int, dtype_bytes: int) -> tuple[tuple[str, ...], ...]:
    found: list[list[str]] = [[]]
    used = 0
    for name, dims in _trained_slots(shape, expert_ranks).items():
        if found[-1] and (used + prod(dims)) * dtype_bytes > BUCKET_BYTES:
            found.append([])
            used = 0
        found[-1].append(name)
        used += prod(dims)
    return tuple(map(tuple, found))


@lru_cache(maxsize=64)
def _largest_bucket_elements(shape: ModelShape, expert_ranks: int, dtype_bytes: int) -> int:
    slots = _trained_slots(shape, expert_ranks)
    buckets = _bucket_names(shape, expert_ranks, dtype_bytes)
    return max(sum(prod(slots[name]) for name in names) for names in buckets)


@lru_cache(maxsize=64)
def _all_matrices(shape: ModelShape, expert_ranks: int) -> int:
    specs = shards.tensor_specs(shape)
    count = 0
    for name, dims in _trained_slots(shape, expert_ranks).items():
        spec = specs[name]
        count += max(1, len(spec.parts)) * (dims[0] if spec.routed else 1)
    return count
