"""A rank's share of a model, counted rather than listed. Where a split is uneven, the fullest rank's."""

from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate, pairwise
from math import log2, prod
from typing import NamedTuple

from ..shapes.layers import Band, Experts, LayerSpec, MixerSizes, Mlp
from ..shapes.model import ModelShape
from .layout import Layout
from .shards import (
    ShardPiece,
    end_pieces,
    held_layers,
    held_units,
    is_trained,
    layer_pieces,
    layer_tensors,
    local_dims,
)

# Assumed: how much more than its share the busiest rank's experts get, for each doubling of `ep`.
EXPERT_IMBALANCE = 0.05


@dataclass(frozen=True, eq=False)
class LayerSizes:
    """One kind of layer. Widths are heads x head size, before CP deals the heads out again."""

    shape: ModelShape
    spec: LayerSpec
    layout: Layout
    heads: int
    query: int
    key: int
    cached: int  # elements for each token
    state: int  # float32 elements for each sequence
    ffn: int  # the width of its dense FFN or shared expert
    products: tuple[tuple[int, int], ...]  # (inputs, outputs) of those that every token takes
    experts: int  # held here
    expert_products: tuple[tuple[int, int], ...]
    expert_passes: float  # through these experts, for each of the rank's tokens
    weights: int  # elements
    trained: int
    routed: int  # of the weights, those of experts

    @property
    def context_share(self) -> float:
        """Of these heads, that one CP rank runs."""
        return -(-self.heads // self.layout.cp) / max(1, self.heads)


class StageSizes(NamedTuple):
    layers: int
    first: bool
    last: bool
    weights: int  # elements
    trained: int  # the elements that have gradients: all, or the adapters
    routed: int  # of the weights, those of experts
    mix: tuple[tuple[LayerSizes, int], ...]  # its kinds of layer, and how many there are of each
    cached: int  # as in LayerSizes
    state: int

    @property
    def routed_trained(self) -> int:
        return self.routed if self.trained == self.weights else 0


@dataclass(frozen=True, eq=False)
class RankSizes:
    shape: ModelShape
    tp: int
    outputs: int  # rows of the head
    layers: tuple[LayerSizes, ...]  # one of each kind
    stages: tuple[StageSizes, ...]
    kinds: tuple[tuple[StageSizes, int], ...]  # the distinct stages, and how many there are of each

    @property
    def embedding(self) -> int:
        """Elements, on the first stage."""
        return -(-self.shape.vocab // self.tp) * self.shape.hidden

    @property
    def layer_weights(self) -> int:
        """Of the largest layer."""
        return max(layer.weights for layer in self.layers)


def rank_sizes(shape: ModelShape, layout: Layout, balanced: bool = False) -> RankSizes:
    return _rank_sizes(shape, layout.tp, layout.pp, layout.cp, layout.ep, layout.vpp, balanced)


def sharded_elements(stage: StageSizes, layout: Layout, trained: bool) -> float:
    """A rank's part of its weights under ZeRO. Experts stay whole, so some of their copies may get none."""
    total, routed = (stage.trained, stage.routed_trained) if trained else (stage.weights, stage.routed)
    if not routed:
        return total / layout.copies
    held = max(layer.experts for layer, _ in stage.mix)
    return (total - routed) / layout.copies + routed * -(-held // layout.expert_copies) / held


@lru_cache(maxsize=4096)
def _rank_sizes(shape: ModelShape, tp: int, pp: int, cp: int, ep: int, vpp: int, balanced: bool) -> RankSizes:
    outputs = shape.labels or -(-shape.vocab // tp)
    kinds = {spec: _layer_sizes(shape, spec, tp, cp, ep) for spec in shape.layer_kinds}
    layers = [kinds[spec] for spec in shape.layer_specs]
    numbers = [held_layers(shape, Layout(pp=pp, vpp=vpp), stage) for stage in range(pp)]
    if balanced:
        counts = _balance(shape.layers, pp, shape.hidden * outputs / layers[-1].weights)
        numbers = [list(range(start, stop)) for start, stop in pairwise([0, *accumulate(counts)])]
    stages = []
    for index in range(pp):
        first = index == 0
        last = index == pp - 1
        own = [layers[number] for number in numbers[index]]
        held = end_pieces(shape, Layout(tp=tp, pp=pp), index * tp) if first or last else []
        ends, ends_trained = _elements(shape, held)
        weights, trained, routed, cached, state = (
            sum(getattr(layer, name) for layer in own)
            for name in ("weights", "trained", "routed", "cached", "state")
        )
        mix = tuple((kind, own.count(kind)) for kind in kinds.values() if kind in own)
        stages.append(
            StageSizes(
                len(own), first, last, weights + ends, trained + ends_trained, routed, mix, cached, state
            )
        )
    distinct = tuple((stage, stages.count(stage)) for stage in dict.fromkeys(stages))
    return RankSizes(shape, tp, outputs, tuple(kinds.values()), tuple(stages), distinct)


@lru_cache(maxsize=1024)
def _layer_sizes(shape: ModelShape, spec: LayerSpec, tp: int, cp: int, ep: int) -> LayerSizes:
    def width(band: Band) -> int:
        return max(len(held_units(band, tp, rank)) for rank in range(tp)) * band.width

    layout, (mixer, ffn) = Layout(ep, tp, 1, cp, ep), spec
    sizes = mixer.sizes if mixer else MixerSizes("", Band(0))
    priced = replace(shape, stock_tensors=())  # a stock model's products are those of its nearest shape
    tensors = layer_tensors(priced, spec)
    ranks = (layer_pieces(priced, spec, layout, rank) for rank in range(tp))
    pieces = max(ranks, key=lambda held: _elements(shape, held))
    dims = local_dims(pieces)
    products = tuple((size[1], size[0]) for name, size in dims.items() if tensors[name].adaptable)
    routed = {name: size for name, size in dims.items() if tensors[name].routed}
    experts, passes, dense = 0, 0.0, ffn.width if isinstance(ffn, Mlp) else ffn.shared if ffn else 0
    if isinstance(ffn, Experts):
        experts = -(-ffn.count // layout.expert_ranks)
        passes = (
            ffn.active * experts / ffn.count * layout.expert_ranks / tp * (1 + EXPERT_IMBALANCE * log2(ep))
        )
    return LayerSizes(
        shape,
        spec,
        layout,
        -(-sizes.query.units // tp),
        width(sizes.query),
        width(sizes.key),
        width(sizes.cached),
        width(sizes.state),
        -(-dense // tp),
        products,
        experts,
        tuple((size[2], size[1]) for size in routed.values() if len(size) == 3),
        passes,
        *((0, 0) if shape.stock_tensors else _elements(shape, pieces)),
        0 if shape.stock_tensors else sum(map(prod, routed.values())),
    )


def _elements(shape: ModelShape, pieces: list[ShardPiece]) -> tuple[int, int]:
    """All, and those that are trained."""
    sizes = [(prod(stop - start for start, stop in piece.box), piece.tensor) for piece in pieces]
    return sum(size for size, _ in sizes), sum(size for size, name in sizes if is_trained(shape, name))


def _balance(layers: int, pp: int, head_layers: float) -> list[int]:
    """Layers per stage when the head weighs as much as `head_layers` of them."""
    if pp == 1:
        return [layers]
    last = max(0, round((layers + head_layers) / pp - head_layers))
    each, extra = divmod(layers - last, pp - 1)
    return [each + (stage < extra) for stage in range(pp - 1)] + [last]
