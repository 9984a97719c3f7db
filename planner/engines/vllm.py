"""The layouts that vLLM can run, and the ranks that form each of its engines."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from ..dataflow.graph import Call
from ..geometry import shards
from ..geometry.layout import Layout
from ..shapes.layers import Attention, Experts, Mlp
from ..shapes.model import ModelShape

VOCAB_PADDING = 64
# Up to this top-k, the tokens that top-p keeps can be counted among the top log-probs.
MAX_COUNTED_TOP_K = 128
ADAPTER_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # to one of which vLLM pads a LoRA adapter


class CallNeeds(NamedTuple):
    """What of a call narrows its layouts."""

    drafts: bool = False
    small_model: ModelShape | None = None  # that drafts
    records_routes: bool = False

    @classmethod
    def of(cls, call: Call) -> "CallNeeds":
        drafter = call.active_drafter
        return cls(drafter is not None, drafter.shape if drafter else None, call.records_routes)


def counts_by_logprobs(top_k: int, top_p: float) -> bool:
    """Of the `top_k` likeliest tokens, those that top-p has dropped have no finite log-prob."""
    return top_p < 1 and 0 < top_k <= MAX_COUNTED_TOP_K


def engine_layout(layout: Layout) -> Layout:
    """That of one engine: a DP replica, or all those that share their experts."""
    replicas = layout.ep // layout.tp if layout.shares_experts else 1
    return Layout(dp=replicas, tp=layout.tp, pp=layout.pp, ep=layout.ep)


def engine_devices(devices: range, layout: Layout) -> list[tuple[int, ...]]:
    """The devices of each engine, in the order of its own ranks."""
    width = engine_layout(layout).stage_size
    engines = []
    for first in range(0, layout.stage_size, width):
        starts = range(first, layout.size, layout.stage_size)
        engines.append(tuple(device for start in starts for device in devices[start : start + width]))
    return engines


def deals_whole_experts(shape: ModelShape, layout: Layout) -> bool:
    """Whether vLLM runs with its expert parallelism. Beside LoRA it cuts each expert instead, as it does by default."""
    return bool(shape.experts) and layout.expert_ranks > 1 and not shape.lora_rank


def padded_vocab(shape: ModelShape) -> int:
    return shape.vocab + -shape.vocab % VOCAB_PADDING


def layout_problem(shape: ModelShape, layout: Layout, needs: CallNeeds) -> str | None:
    """Why vLLM cannot run a model so; None if it can. Unlike the built-in engine, it only splits evenly."""
    if layout.cp * layout.vpp > 1:
        return "on vLLM, cp and vpp must be 1"
    if layout.pp > 1 and needs.drafts:
        return "vLLM drafts only with a pp of 1"
    if layout.pp > 1 and needs.records_routes:
        return "vLLM records routes only with a pp of 1"
    if shape.tower and len(shards.stage_layers(shape, layout.pp, 0)) < shape.tower.deep_layers:
        return f"vLLM needs the first {shape.tower.deep_layers} layers, which take an image's features, on one stage"
    for name, count in _cut_by_tp(shape, layout):
        if count % layout.tp:
            return f"vLLM needs tp to divide the model's {count} {name}"
    if needs.small_model:
        for name, count in _cut_by_tp(needs.small_model, layout):
            if count % layout.tp:
                return f"vLLM needs tp to divide the drafter's {count} {name}"
    return _expert_problem(shape, layout, needs)


@lru_cache(maxsize=1 << 14)
def nearest_layout(shape: ModelShape, layout: Layout, needs: CallNeeds, devices_per_node: int) -> Layout:
    """What the search takes for `layout`. Only a model whose TP fills a node gets stages, or TP across nodes."""
    fills_node = layout.tp >= devices_per_node
    ways = [layout] if fills_node or layout.pp == 1 else []
    if layout.ep > 1:
        ways.append(Layout(dp=layout.size // layout.tp, tp=layout.tp, ep=layout.ep))
    widest = layout.tp * layout.pp
    if not fills_node:
        widest = min(widest, devices_per_node)
    ways += [Layout(layout.size // tp, tp) for tp in range(widest, 0, -1) if layout.size % tp == 0]
    return next(
        way for way in ways if not (shards.layout_problem(shape, way) or layout_problem(shape, way, needs))
    )


def _cut_by_tp(shape: ModelShape, layout: Layout) -> Iterator[tuple[str, int]]:
    for mixer, ffn in shape.layer_kinds:
        if mixer:
            yield mixer.sizes.unit_name, mixer.sizes.query.units
        if isinstance(mixer, Attention) and layout.tp % mixer.kv_heads:
            yield "KV heads", mixer.kv_heads
        if isinstance(ffn, Mlp) or (ffn and not deals_whole_experts(shape, layout)):
            yield "FFN units", ffn.width
        if isinstance(ffn, Experts):
            yield "units of a shared expert", ffn.shared
    yield "padded vocabulary rows", padded_vocab(shape)


def _expert_problem(shape: ModelShape, layout: Layout, needs: CallNeeds) -> str | None:
    if layout.ep > 1 and shape.lora_rank:
        return "vLLM takes LoRA adapters only with an ep of 1"
    if layout.ep > 1 and layout.ep % layout.tp:
        return "vLLM spreads experts over whole DP replicas, so ep must be a multiple of tp"
    if deals_whole_experts(shape, layout) and shape.experts % layout.expert_ranks:
        degree = "ep" if layout.ep > 1 else "tp"
        return f"vLLM needs {degree} to divide the model's {shape.experts} experts"
    if layout.shares_experts and layout.pp > 1:
        return "on vLLM, an ep wider than tp needs a pp of 1"
    if layout.shares_experts and needs.small_model:
        return "on vLLM, a small model drafts only with an ep of at most tp"
    return None
