"""A rank's share of a model, counted rather than listed. Where a split is uneven, the fullest rank's."""

from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import NamedTuple

from ..shapes.model import ModelShape
from .layout import Layout
from .shards import ShardPiece, end_pieces, is_trained, layer_pieces, rank_heads, stage_layers


class StageSizes(NamedTuple):
    layers: int
    first: bool
    last: bool
    weights: int  # elements
    trained: int  # the elements that have gradients: all, or the adapters


@dataclass(frozen=True, eq=False)
class RankSizes:
    shape: ModelShape
    tp: int
    query: int  # widths: heads x head size
    key: int
    ffn: int  # of one expert, where there are experts
    experts: int  # held here
    outputs: int  # rows of the head
    products: tuple[tuple[int, int], ...]  # (inputs, outputs) of a layer's two attention and two FFN products
    layer_weights: int
    stages: tuple[StageSizes, ...]
    kinds: tuple[tuple[StageSizes, int], ...]  # the distinct stages, and how many there are of each

    @property
    def embedding(self) -> int:
        """Elements, on the first stage."""
        return -(-self.shape.vocab // self.tp) * self.shape.hidden

    @property
    def ffn_passes(self) -> float:
        """How often the average token passes through an FFN of this rank."""
        return self.shape.active_experts * self.experts / self.shape.experts if self.experts else 1.0


@lru_cache(maxsize=4096)
def rank_sizes(shape: ModelShape, tp: int, pp: int, balanced: bool = False) -> RankSizes:
    hidden = shape.hidden
    heads = [rank_heads(shape, tp, rank) for rank in range(tp)]
    query, key = (max(len(held[side]) for held in heads) * shape.head_dim for side in (0, 1))
    experts = -(-shape.experts // tp)
    ffn = shape.ffn if experts else -(-shape.ffn // tp)
    products = ((hidden, query + 2 * key), (query, hidden), (hidden, (1 + shape.gated) * ffn), (ffn, hidden))
    outputs = shape.labels or -(-shape.vocab // tp)
    layer, layer_trained = _layer_elements(shape, tp)

    counts = [len(stage_layers(shape, pp, stage)) for stage in range(pp)]
    if balanced:
        counts = _balance(shape.layers, pp, hidden * outputs / layer)
    stages = []
    for index, layers in enumerate(counts):
        first, last = index == 0, index == pp - 1
        held = end_pieces(shape, Layout(tp=tp, pp=pp), index * tp) if first or last else []
        ends, ends_trained = _elements(shape, held)
        stages.append(
            StageSizes(layers, first, last, layers * layer + ends, layers * layer_trained + ends_trained)
        )
    kinds = tuple((stage, stages.count(stage)) for stage in dict.fromkeys(stages))
    return RankSizes(shape, tp, query, key, ffn, experts, outputs, products, layer, tuple(stages), kinds)


@lru_cache(maxsize=256)
def _layer_elements(shape: ModelShape, tp: int) -> tuple[int, int]:
    return max(_elements(shape, layer_pieces(shape, Layout(tp=tp), rank)) for rank in range(tp))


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
