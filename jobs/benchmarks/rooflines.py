"""One layer's real code on meta tensors, operation by operation, beside the planner's price for it on an H100.

    python -m jobs.benchmarks.rooflines

Each operation takes the longer of its bytes at the card's sustained bandwidth and its FLOPs at the sustained rate of
its type. That is the least that these kernels can take, whatever the planner's formulas say.
"""

import json
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from planner.dataflow.graph import CallKind, CallWorkload
from planner.engines.paging import blocks_for
from planner.estimator.layer_time import decode_layer_seconds, layer_seconds
from planner.estimator.machine import BUILTIN, Machine
from planner.estimator.memory import working_bytes
from planner.geometry.layout import Layout, Placement
from planner.geometry.rank_sizes import rank_sizes
from planner.hardware.profiles import H100
from planner.shapes.catalog import known_config
from planner.shapes.model import ModelShape
from rlhf_ray.engines.generation.batches import FIELDS, DecodeBatch
from rlhf_ray.engines.generation.recurrent_states import RecurrentStates
from rlhf_ray.models.kernels.compiling import MetaLaunches
from rlhf_ray.models.layers.block import ForwardOptions, ForwardState
from rlhf_ray.models.layers.decoder import PipelineStage
from rlhf_ray.models.layers.pack import PackedBatch
from rlhf_ray.models.ops.paged_attention import KVCache
from rlhf_ray.models.parallel.collectives import CommGroup
from rlhf_ray.models.spec import ModelSpec

aten = torch.ops.aten
META = torch.device("meta")
MACHINE = Machine(H100, 8, 2)
LAYERS = (
    ("openai/gpt-oss-20b", 0),  # with a window
    ("openai/gpt-oss-20b", 1),
    ("nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B", 0),
    ("Qwen/Qwen3.5-9B", 0),
)
_GATHERS = (aten.index_select, aten.index, aten.gather)  # they read only what they give
_SCATTERS = (aten.index_copy_, aten.index_add_)  # they write only what they are given


class Roofline(TorchDispatchMode):
    """A compiled function is one kernel, which reads its arguments and writes its results."""

    def __init__(self, attention_flops: float = 0.0) -> None:
        """Those of a flash kernel's forward pass, which meta tensors do not tell: they lack the lengths."""
        super().__init__()
        self._attention_flops = attention_flops
        self.seconds = 0.0
        self.launches = self.live_bytes = self.peak_bytes = 0
        self._storages: set[int] = set()
        self._fused = False

    def run(self, function: Callable[[], Any]) -> Any:
        with patch.object(MetaLaunches, "run", self._fuse), self:
            return function()

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._fused or func.is_view or func.__name__.startswith("_unsafe_view"):
            return result
        inputs, outputs = _tensors((args, kwargs)), _tensors(result)
        self._hold(outputs, inputs)
        operation = func.overloadpacket
        if "empty" in func.__name__ or not outputs:
            return result
        if operation in _GATHERS:
            inputs = outputs
        elif operation in _SCATTERS:
            inputs = outputs = inputs[-1:]
        if "flash_attention" in func.__name__ or "varlen_attn" in func.__name__:
            self.seconds += (
                self._attention_flops * (2.5 if "backward" in func.__name__ else 1) / MACHINE.attention_flops
            )
        self._count(inputs + outputs, _flops(operation, args, result))
        return result

    def _fuse(self, function: Callable, *args: Any) -> Any:
        self._fused = True
        result = function(*args)
        self._fused = False
        self._hold(_tensors(result), _tensors(args))
        self._count(_tensors((args, result)), 0)
        return result

    def _count(self, tensors: list[Tensor], flops: float) -> None:
        moved = sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)
        rate = MACHINE.flops / (16 if tensors[0].dtype == torch.float32 else 1)
        self.seconds += max(moved / MACHINE.bandwidth, flops / rate)
        self.launches += 1

    def _hold(self, outputs: list[Tensor], inputs: list[Tensor]) -> None:
        given = {id(tensor.untyped_storage()) for tensor in inputs}
        for storage in (tensor.untyped_storage() for tensor in outputs):
            if id(storage) not in self._storages | given:
                self._storages.add(id(storage))
                self.live_bytes += storage.nbytes()
                weakref.finalize(storage, self._drop, id(storage), storage.nbytes())
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def _drop(self, key: int, size: int) -> None:
        self._storages.remove(key)
        self.live_bytes -= size


class TracedPasses(NamedTuple):
    forward_seconds: float
    seconds: float  # forward and backward
    forward_launches: int
    launches: int
    kept_bytes: int  # from the forward pass to the backward pass
    peak_bytes: int


def catalog_spec(name: str, **changes: Any) -> ModelSpec:
    config = (known_config(name) or {}) | changes
    return ModelSpec(name, ModelShape.from_config(config), json.dumps(config), "lm")


def trace_passes(
    spec: ModelSpec, index: int, sequences: int, length: int, train: bool = True, recompute: bool = False
) -> TracedPasses:
    """Layer `index` over whole sequences. Each weight's gradient is dropped as soon as it is made."""
    batch = PackedBatch([(0, [np.zeros(length, int)])] * sequences, META, spec.shape.takes_flash(2))
    layer, run, x = _layer(spec, index, batch)
    run.options = ForwardOptions(recompute=recompute)
    for weight in layer.parameters():
        weight.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", None))
    mixer: Any = spec.shape.layer_specs[index].mixer
    keys_seen = np.minimum(np.arange(1, length + 1), getattr(mixer, "window", None) or length)
    roofline = Roofline(attention_flops=4.0 * sequences * keys_seen.sum() * mixer.sizes.query.size)
    with torch.set_grad_enabled(train):
        output, _ = roofline.run(lambda: layer(x.requires_grad_(), run))
    forward_seconds, forward_launches, kept_bytes = roofline.seconds, roofline.launches, roofline.live_bytes
    if train:
        roofline.run(lambda: output.backward(x.detach()))
    return TracedPasses(
        forward_seconds,
        roofline.seconds,
        forward_launches,
        roofline.launches,
        kept_bytes,
        roofline.peak_bytes,
    )


@torch.no_grad()
def trace_decode_step(spec: ModelSpec, index: int, rows: int) -> float:
    """Seconds for the recurrent layer `index`, as a CUDA graph holds it."""
    mixer: Any = spec.shape.layer_specs[index].mixer
    keys, values, _ = mixer.bands
    states, seats = RecurrentStates(rows), torch.arange(rows, device=META)
    window = torch.empty(
        rows, mixer.kernel - 1, 2 * keys.size + values.size, dtype=torch.bfloat16, device=META
    )
    states.write("inputs", 0, seats, window)
    states.write(
        "state", 0, seats, torch.empty(rows, mixer.heads, mixer.key_dim, mixer.value_dim, device=META)
    )
    inputs = torch.empty(rows, FIELDS + blocks_for(1), dtype=torch.long, device=META)
    batch = DecodeBatch(KVCache(1, 1, 1, torch.bfloat16, META), inputs, True, states)
    layer, run, x = _layer(spec, index, batch)
    roofline = Roofline()
    roofline.run(lambda: layer(x, run))
    return roofline.seconds


def priced_seconds(shape: ModelShape, index: int, sequences: int, length: int) -> tuple[float, float]:
    """Forward, and both passes, on a host that takes no time."""
    machine = Machine(replace(H100, launch_seconds=0.0), 8, 2, engine=BUILTIN)
    share = rank_sizes(shape, Layout()).layers[shape.layer_kinds.index(shape.layer_specs[index])]
    layer = layer_seconds(machine, share, sequences * length, sequences * length**2 / 2, False)
    return layer.forward, layer.forward + layer.backward


def priced_bytes(
    shape: ModelShape, index: int, sequences: int, length: int, kind: CallKind, recompute: bool = False
) -> float:
    """The activations of a model that has only that layer."""
    work = CallWorkload(sequences, 1, 1, length - 1, 1, length - 1)
    placement = Placement(range(1), micro_batch_tokens=sequences * length, recompute=recompute)
    alone = shape.with_layers([shape.layer_specs[index]])
    return working_bytes(MACHINE, kind, alone, work, placement, 0)["activations"]


def _layer(spec: ModelSpec, index: int, batch: Any) -> tuple[torch.nn.Module, ForwardState, Tensor]:
    stage = PipelineStage(spec, Layout(), 0, CommGroup(), torch.bfloat16, META)
    run, tokens = ForwardState(batch, ForwardOptions(), CommGroup()), len(batch.tokens)
    for key, (frequencies, _) in stage.rotaries.items():
        rotation = torch.empty(tokens, 1, 2 * len(frequencies), dtype=torch.bfloat16, device=META)
        run.rotations[key] = rotation, rotation
    return stage.blocks[index], run, torch.empty(tokens, spec.shape.hidden, dtype=torch.bfloat16, device=META)


def _tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and not leaf.is_cpu]


def _flops(operation: Any, args: tuple, result: Any) -> float:
    if operation.__name__ == "_grouped_mm":  # the groups divide one dimension among them
        return 2 * args[0].numel() * args[1].shape[-1]
    if operation is aten.linalg_solve_triangular:
        return args[1].numel() * args[0].shape[-1]
    if operation in (aten.mm, aten.addmm, aten.bmm, aten.baddbmm):
        return flop_registry[operation](*args, out_val=result)
    return 0


def main() -> None:
    print("| Layer | Sequences | Traced | Priced | Kept for a token | Peak | Priced |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for name, index in LAYERS:
        spec = catalog_spec(name)
        for sequences, length in ((16, 512), (1, 8192)):
            traced = trace_passes(spec, index, sequences, length)
            _, seconds = priced_seconds(spec.shape, index, sequences, length)
            peak_bytes = priced_bytes(spec.shape, index, sequences, length, "train")
            cells = [f"{name}, layer {index}", f"{sequences} x {length}"]
            cells += [f"{each * 1e3:.1f} ms" for each in (traced.seconds, seconds)]
            sizes = traced.kept_bytes, traced.peak_bytes, peak_bytes
            cells += [f"{size / (sequences * length) / 1024:.0f} KiB" for size in sizes]
            print(f"| {' | '.join(cells)} |")
        if spec.shape.recurrent:
            share = rank_sizes(spec.shape, Layout()).layers[0]
            times = trace_decode_step(spec, index, 256), decode_layer_seconds(MACHINE, share, 256, 0)
            cells = [f"{name}, layer {index}", "256 decode", *(f"{each * 1e3:.2f} ms" for each in times)]
            print(f"| {' | '.join(cells)} | | | |")


if __name__ == "__main__":
    main()
