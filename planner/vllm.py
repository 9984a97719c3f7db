"""What is different about a generate call on vLLM: its layouts, its speed, its process and its weights."""

from dataclasses import replace
from functools import lru_cache
from math import gcd, prod
from typing import Any

from . import shards, transfer
from .graph import Call, Dataflow
from .hardware import GIB
from .layout import Layout
from .machine import BUILTIN, Engine, Machine
from .model import ModelShape
from .moves import End, Move, rough_move_seconds, routed_move
from .transfer import BUCKET_BYTES, Route, Side

# On a GPU's constants, from `jobs.benchmarks.fit` on the vLLM runs of LLM-Inference-Bench.
FACTORS = {"kernel_seconds": 1.35, "sample_seconds": 4.32, "link_seconds": 0.841}
VLLM = Engine(chunked_head=False)
# These two are assumed, not measured.
OWN_BYTES = GIB  # beyond a worker's process: CUDA graphs and buffers, which stay while it sleeps
SLEEP_SECONDS = 0.5  # to give its GPU memory back and to map it again

VOCAB_PADDING = 64
LOAD_COPIES = 4  # of each byte on the device: out of the bucket, into a new layer, repacked, into place


def layout_problem(shape: ModelShape, devices: range, layout: Layout, devices_per_node: int) -> str | None:
    """Why vLLM cannot run a model there; None if it can. Unlike the built-in engine, it only splits evenly."""
    if layout.pp > 1:
        return "vLLM runs with dp and tp only, so pp must be 1"
    vocab = shape.vocab + -shape.vocab % VOCAB_PADDING
    counts = {"attention heads": shape.heads, "FFN units": shape.ffn, "padded vocabulary rows": vocab}
    if layout.tp % shape.kv_heads:
        counts["KV heads"] = shape.kv_heads
    for name, count in counts.items():
        if count % layout.tp:
            return f"vLLM needs tp to divide the model's {count} {name}"
    one_node = devices.start // devices_per_node == devices[-1] // devices_per_node
    if not one_node and gcd(devices.start, devices_per_node) % layout.tp:
        return (
            f"vLLM keeps tp inside a node, so tp must divide {devices_per_node} and the first device's number"
        )
    return None


def nearest_layout(shape: ModelShape, devices: range, layout: Layout, devices_per_node: int) -> Layout:
    """The widest TP that vLLM can run, up to the number of parts that `layout` cuts the model into."""
    size = len(devices)
    ways = (Layout(size // tp, tp) for tp in range(layout.tp * layout.pp, 0, -1) if size % tp == 0)
    return next(
        way
        for way in ways
        if not (shards.layout_problem(shape, way) or layout_problem(shape, devices, way, devices_per_node))
    )


def machine_for(machine: Machine, call: Call) -> Machine:
    """The machine as a call's engine drives it.

    No measurement shows the built-in engine to generate faster than vLLM, so it bears vLLM's overheads too.
    """
    if call.kind != "generate" or not machine.gpu or machine.engine != BUILTIN:
        return machine
    return _slowed(machine, call.engine == "vllm")


def process_bytes(machine: Machine, call: Call) -> float:
    """Of a second process on each of the call's devices, beside the worker."""
    return machine.hardware.reserved_gib * GIB + OWN_BYTES if call.engine == "vllm" else 0.0


def sleep_seconds(machine: Machine, flow: Dataflow, call: Call, weight_bytes: float) -> float:
    """Once a step, on GPUs that other calls use too. Weights that the next step replaces are just dropped."""
    if not machine.gpu:
        return 0.0
    refilled = flow.trainer(str(call.model)) and flow.shape(call).splittable
    return SLEEP_SECONDS + (0.0 if refilled else 2 * machine.host_seconds(weight_bytes))


def fill(machine: Machine, shape: ModelShape, source: End, devices: range, routed: bool = True) -> Move:
    """vLLM cuts tensors itself, so each device gets all of each, and with LoRA the frozen ones too."""
    shape, target = replace(shape, lora_rank=0), _whole(devices)
    if routed:
        move = routed_move(machine, shape, source, target)
    else:
        move = Move(rough_move_seconds(machine, shape, source, target), 0)
    size = sum(_elements(shape).values()) * machine.dtype_bytes
    return Move(move.seconds + 2 * LOAD_COPIES * size / machine.bandwidth, move.bytes)


def staging_bytes(machine: Machine, call: Call, shape: ModelShape) -> float:
    """The bucket that both processes see, vLLM's copy of it, and the layer that vLLM builds from that.

    This counts towards the call's own peak, since an engine that never sleeps keeps its cache meanwhile.
    """
    if call.engine != "vllm":
        return 0.0
    return 3 * _bucket_elements(shape, machine.dtype_bytes) * machine.dtype_bytes


@lru_cache(maxsize=16)
def buckets(shape: ModelShape, dtype_bytes: int) -> tuple[tuple[str, ...], ...]:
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


def routes(shape: ModelShape, source: Side, devices: range, devices_per_node: int) -> dict[str, list[Route]]:
    """By logical tensor, the routes that bring all of it to each of `devices`."""
    found: dict[str, list[Route]] = {}
    for part in dict.fromkeys([replace(shape, lora_rank=0), shape]):  # the second has only the adapters
        by_tensor: dict[str, list[Route]] = {}
        for route in transfer.routes(part, source, _whole(devices), devices_per_node):
            for name in route.tensors():
                by_tensor.setdefault(name, []).append(route._replace(tensor=name, layers=None))
        found |= by_tensor
    return found


def _whole(devices: range) -> End:
    return End(devices, Layout(dp=len(devices)), sharded=False, offload=False)


@lru_cache(maxsize=16)
def _elements(shape: ModelShape) -> dict[str, int]:
    return {name: prod(dims) for name, dims in shards.tensors(shape).items()}


@lru_cache(maxsize=16)
def _bucket_elements(shape: ModelShape, dtype_bytes: int) -> int:
    sizes = _elements(shape)
    return max(sum(sizes[name] for name in names) for names in buckets(shape, dtype_bytes))


@lru_cache(maxsize=64)
def _slowed(machine: Machine, on_vllm: bool) -> Machine:
    scaled: dict[str, Any] = {
        key: getattr(machine.hardware, key) * (factor if on_vllm else max(1, factor))
        for key, factor in FACTORS.items()
    }
    return replace(machine, hardware=replace(machine.hardware, **scaled), engine=VLLM if on_vllm else BUILTIN)
