"""The layouts that vLLM can run, and the order and routes in which it gets its weights."""

from dataclasses import replace
from functools import lru_cache
from math import gcd, prod

from ..geometry import shards, transfer
from ..geometry.layout import Layout
from ..geometry.shards import Sharding
from ..geometry.transfer import BUCKET_BYTES, TransferRoute
from ..shapes.layers import Attention
from ..shapes.model import ModelShape

VOCAB_PADDING = 64
MAX_COUNTED_TOP_K = 128  # up to this top-k, the engine counts the tokens that top-p keeps


def layout_problem(shape: ModelShape, devices: range, layout: Layout, devices_per_node: int) -> str | None:
    """Why vLLM cannot run a model there; None if it can. Unlike the built-in engine, it only splits evenly."""
    for name in ("pp", "cp", "ep"):
        if getattr(layout, name) > 1:
            return f"vLLM runs with dp and tp only, so {name} must be 1"
    vocab = shape.vocab + -shape.vocab % VOCAB_PADDING
    counts = [("padded vocabulary rows", vocab)]
    for mixer, ffn in shape.layer_kinds:
        if isinstance(mixer, Attention) and layout.tp % mixer.kv_heads:
            counts.append(("KV heads", mixer.kv_heads))
        counts[:0] = [("FFN units", ffn.width)] if ffn else []
        counts[:0] = [(mixer.sizes.unit_name, mixer.sizes.query.units)] if mixer else []
    for name, count in counts:
        if count % layout.tp:
            return f"vLLM needs tp to divide the model's {count} {name}"
    one_node = devices.start // devices_per_node == devices[-1] // devices_per_node
    if not one_node and gcd(devices.start, devices_per_node) % layout.tp:
        return (
            f"vLLM keeps tp inside a node, so tp must divide {devices_per_node} and the first device's number"
        )
    return None


@lru_cache(maxsize=1 << 14)
def nearest_layout(shape: ModelShape, devices: range, layout: Layout, devices_per_node: int) -> Layout:
    """The widest TP that vLLM can run, up to the number of parts that `layout` cuts the model into."""
    size = len(devices)
    ways = (Layout(size // tp, tp) for tp in range(layout.tp * layout.pp, 0, -1) if size % tp == 0)
    return next(
        way
        for way in ways
        if not (shards.layout_problem(shape, way) or layout_problem(shape, devices, way, devices_per_node))
    )


@lru_cache(maxsize=16)
def weight_buckets(shape: ModelShape, dtype_bytes: int) -> tuple[tuple[str, ...], ...]:
    """Logical tensors in the order of sending. None is cut, and an adapter stays with the weight that it adapts."""
    sizes = _elements(shape)
    units: dict[str, list[str]] = {}
    for name in sizes:
        module = name.rpartition(".")[0] if shape.lora_rank else ""
        units.setdefault(module or name, []).append(name)
    found: list[list[str]] = [[]]
    for names in units.values():
        if found[-1] and sum(sizes[name] for name in found[-1] + names) * dtype_bytes > BUCKET_BYTES:
            found.append([])
        found[-1] += names
    return tuple(map(tuple, found))


def weight_routes(
    shape: ModelShape, source: Sharding, devices: range, devices_per_node: int
) -> dict[str, list[TransferRoute]]:
    """By logical tensor, the routes that bring all of it to each of `devices`."""
    found: dict[str, list[TransferRoute]] = {}
    for part in dict.fromkeys([replace(shape, lora_rank=0), shape]):  # the second has only the adapters
        by_tensor: dict[str, list[TransferRoute]] = {}
        for route in transfer.find_routes(
            part, source, Sharding(devices, Layout(dp=len(devices))), devices_per_node
        ):
            for name in route.tensors():
                by_tensor.setdefault(name, []).append(route._replace(tensor=name, layers=None))
        found |= by_tensor
    return found


@lru_cache(maxsize=16)
def _elements(shape: ModelShape) -> dict[str, int]:
    return {name: prod(dims) for name, dims in shards.logical_tensors(shape).items()}


@lru_cache(maxsize=16)
def largest_bucket_elements(shape: ModelShape, dtype_bytes: int) -> int:
    sizes = _elements(shape)
    return max(sum(sizes[name] for name in names) for names in weight_buckets(shape, dtype_bytes))
