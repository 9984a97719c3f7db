"""What the parts of the decoder share: their weights, and the state of one forward pass."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from planner.geometry import shards
from planner.geometry.overlap import is_worth_overlapping
from planner.shapes.layers import Dims

from ..forward_constants import AttentionConfig
from ..ops.elementwise import RmsNormConfig, rms_norm
from ..ops.matmul import linear
from ..parallel.collectives import CommGroup, gather_over_tp, reduce_over_tp
from ..parallel.context import ContextSplit
from ..parallel.overlap import gathered_linear, scattered_linear
from ..spec import ModelSpec
from ..vision.rows import PassImages

_TANH_GELU = partial(functional.gelu, approximate="tanh")
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "relu2": lambda x: functional.relu(x).square(),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), _TANH_GELU),
}


class ForwardBatch(Protocol):
    """Tokens, and what they attend to: each other in a pack, or a KV cache.

    A `slot` counts a stage's layers that have a cache, or those that have a recurrent state.
    """

    tokens: Tensor
    positions: Tensor
    rows: Tensor | None  # those that the head reads; None is all
    static: bool  # shapes may not depend on values, as under a CUDA graph
    reads_cache: bool
    context: ContextSplit
    images: PassImages | None
    # Where they differ from `positions`, those for rotation: [rows, 3] by axis, or [rows, 1] for all axes alike.
    rotary_positions: Tensor | None

    def attend(self, slot: int, q: Tensor, k: Tensor, v: Tensor, how: AttentionConfig) -> Tensor: ...


@dataclass(frozen=True)
class ForwardOptions:
    adapters: bool = True
    recompute: bool = False
    sequence_parallel: bool = False
    overlap: bool = False  # under sequence parallelism, the TP group can hide its collectives behind products
    chunk: int | None = None  # of the stage's layers, that the pass runs; None if the stage has only one
    balance: bool = False  # also give the experts' load-balancing loss
    z_loss: bool = False  # and the routers' z-loss, which makes that a tensor [2]
    recorded: list[Tensor] | None = (
        None  # gets each expert layer's choices [rows that the head reads, active]
    )
    replayed: tuple[Tensor, Tensor] | None = None  # rows, and their choices [rows, all expert layers, active]


class ForwardState:
    """What the layers of one forward pass share."""

    def __init__(self, batch: Any, options: ForwardOptions, tp: CommGroup) -> None:
        self.batch, self.options, self.tp = batch, options, tp
        self.rotations: dict[str | None, tuple[Tensor, Tensor]] = {}

    def combine(self, partial: Tensor) -> Tensor:
        return reduce_over_tp(partial, self.tp, self.options.sequence_parallel)

    def spread(self, hidden: Tensor) -> Tensor:
        return gather_over_tp(hidden, self.tp, self.options.sequence_parallel, len(self.batch.tokens))


class WeightBlock(nn.Module):
    """Parameters under their logical names, without storage until `to_empty`."""

    def __init__(self, spec: ModelSpec, dims: dict[str, Dims], dtype: torch.dtype) -> None:
        super().__init__()
        self.shape, self.numerics = spec.shape, spec.numerics
        self.rms = RmsNormConfig(spec.numerics.norm_eps, float(spec.family.centred_norms))
        self.lora_scale = spec.lora.scale if spec.lora else 0.0
        self.stacked: dict[
            str, dict[str, int]
        ] = {}  # the original projections in each of ours, and their widths
        for name, size in dims.items():
            empty = torch.empty(size, dtype=dtype, device="meta")
            self.register_parameter(name, nn.Parameter(empty, shards.is_trained(spec.shape, name)))

    @property
    def w(self) -> dict[str, Any]:
        """Looked up at each use, because FSDP swaps sharded and whole parameters in here."""
        return self._parameters

    def normed(self, x: Tensor, name: str) -> Tensor:
        if (weight := self.w.get(name)) is None:
            return x
        if "norm" in self.shape.biases:
            return functional.layer_norm(x, weight.shape, weight, self.w[f"{name}_bias"], self.rms.eps)
        return rms_norm(x, weight, self.rms)

    def project(self, x: Tensor, name: str, run: ForwardState, biased: bool = True) -> Tensor:
        """A projection whose result is one term of a sum over TP must not be `biased`."""
        y = linear(x, self.w[name], self.w.get(f"{name}_bias") if biased else None)
        if not (self.lora_scale and run.options.adapters):
            return y
        if not (widths := self.stacked.get(name)):
            return self._adapted(y, x, name)
        columns = zip(widths, y.split(list(widths.values()), 1), strict=True)
        return torch.cat([self._adapted(part, x, original) for original, part in columns], 1)

    def spread_and_project(self, x: Tensor, name: str, run: ForwardState) -> Tensor:
        """Every token's projection, from this rank's rows of the residual stream."""
        if not self._overlaps(x, run):
            return self.project(run.spread(x), name, run)
        y = gathered_linear(x, self.w[name], run.tp, len(run.batch.tokens))
        bias = self.w.get(f"{name}_bias")
        return y if bias is None else y + bias

    def project_and_combine(self, x: Tensor, name: str, run: ForwardState) -> Tensor:
        """This rank's rows of the projection's sum over TP, without its bias."""
        if not self._overlaps(x, run):
            return run.combine(self.project(x, name, run, biased=False))
        return scattered_linear(x, self.w[name], run.tp)

    def adapter(self, name: str, run: ForwardState) -> tuple[Tensor, Tensor] | None:
        """A projection's A and B, if this pass applies them."""
        if not (run.options.adapters and f"{name}_lora_a" in self.w):
            return None
        return self.w[f"{name}_lora_a"], self.w[f"{name}_lora_b"]

    def _overlaps(self, x: Tensor, run: ForwardState) -> bool:
        """Adapters read and add to what a fused product never holds."""
        if not run.options.overlap or (self.lora_scale and run.options.adapters):
            return False
        return is_worth_overlapping(len(run.batch.tokens), run.tp.size, self.shape.hidden * x.element_size())

    def _adapted(self, y: Tensor, x: Tensor, name: str) -> Tensor:
        a = self.w.get(f"{name}_lora_a")
        return y if a is None else torch.addmm(y, x @ a.T, self.w[f"{name}_lora_b"].T, alpha=self.lora_scale)


def named_activation(name: str) -> Callable[[Tensor], Tensor]:
    if name in _ACTIVATIONS:
        return _ACTIVATIONS[name]
    from transformers.activations import ACT2FN

    return ACT2FN[name].forward
