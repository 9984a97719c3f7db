"""One rank's share of a decoder: the layers of its stage, on plain local shards, for every family."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from planner.geometry import shards
from planner.geometry.layout import Layout
from planner.shapes.model import Dims

from . import experts
from .collectives import CommGroup, gather_over_tp, reduce_over_tp
from .devices import upload
from .elementwise import RmsNormConfig, add_rms_norm, rms_norm, split_heads, swiglu
from .forward_constants import AttentionConfig
from .matmul import embedding, linear
from .naming import fused_parts
from .spec import ModelSpec

HeadFunction = Callable[[Tensor, Tensor | None], Any]  # a head: takes features [rows, hidden] and its weight

_TANH_GELU = partial(functional.gelu, approximate="tanh")
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), _TANH_GELU),
}


class ForwardBatch(Protocol):
    """Tokens, and what they attend to: each other in a pack, or a KV cache."""

    tokens: Tensor
    positions: Tensor
    rows: Tensor | None  # those that the head reads; None is all
    static: bool  # shapes may not depend on values, as under a CUDA graph

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, how: AttentionConfig) -> Tensor: ...


@dataclass(frozen=True)
class ForwardOptions:
    adapters: bool = True
    recompute: bool = False
    sequence_parallel: bool = False
    balance: bool = False  # also give the experts' load-balancing loss


class _ForwardState:
    """What the layers of one forward pass share."""

    def __init__(self, batch: Any, options: ForwardOptions, tp: CommGroup) -> None:
        self.batch, self.options, self.tp = batch, options, tp
        self.rotations: dict[str | None, tuple[Tensor, Tensor]] = {}

    def combine(self, partial: Tensor) -> Tensor:
        return reduce_over_tp(partial, self.tp, self.options.sequence_parallel)

    def spread(self, hidden: Tensor) -> Tensor:
        return gather_over_tp(hidden, self.tp, self.options.sequence_parallel, len(self.batch.tokens))


class _Block(nn.Module):
    """Parameters under their logical names, without storage until `to_empty`."""

    def __init__(self, spec: ModelSpec, dims: dict[str, Dims], dtype: torch.dtype) -> None:
        super().__init__()
        self.shape, self.numerics, self.gemma = spec.shape, spec.numerics, spec.family.gemma
        self.rms = RmsNormConfig(spec.numerics.norm_eps, float(self.gemma))
        for name, size in dims.items():
            empty = torch.empty(size, dtype=dtype, device="meta")
            self.register_parameter(name, nn.Parameter(empty, shards.is_trained(spec.shape, name)))

    @property
    def w(self) -> dict[str, Any]:
        """Looked up at each use, because FSDP swaps sharded and whole parameters in here."""
        return self._parameters

    def normed(self, x: Tensor, name: str) -> Tensor:
        weight = self.w[name]
        if "norm" in self.shape.biases:
            return functional.layer_norm(x, weight.shape, weight, self.w[f"{name}_bias"], self.rms.eps)
        return rms_norm(x, weight, self.rms)


class DecoderLayer(_Block):
    def __init__(
        self, spec: ModelSpec, dims: dict[str, Dims], dtype: torch.dtype, index: int, tp: CommGroup
    ) -> None:
        super().__init__(spec, dims, dtype)
        shape = spec.shape
        self.index, self.how = index, spec.numerics.attention[index]
        queries, keys = shards.rank_heads(shape, tp.size, tp.rank)
        self.heads, self.kv_heads = len(queries), len(keys)
        # Where a cut falls among the query heads of a KV head, zero queries make the groups equal again.
        group = shape.heads // shape.kv_heads
        missing = (queries.start - keys.start * group, keys.stop * group - queries.stop)
        self.padding = missing if len(keys) > 1 and any(missing) else None
        self.first_expert = shards.even_split(shape.experts, tp.size, tp.rank).start
        self.activation = _activation(spec.numerics.activation)
        self.lora_scale = spec.lora.scale if spec.lora else 0.0
        q, kv, ffn = self.heads * shape.head_dim, self.kv_heads * shape.head_dim, dims["down"][-1]
        widths = {"q": q, "k": kv, "v": kv, "gate": ffn, "up": ffn}
        self.stacked = {
            name: {part: widths[part] for part in fused_parts(shape, name)} for name in ("qkv", "up")
        }

    def forward(self, x: Tensor, run: _ForwardState) -> tuple[Tensor, Tensor | None]:
        """[tokens, hidden] in and out, with the load-balancing loss if that is wanted."""
        if run.options.recompute and torch.is_grad_enabled():
            return checkpoint(self._forward, x, run, use_reentrant=False, preserve_rng_state=False)
        return self._forward(x, run)

    def _forward(self, x: Tensor, run: _ForwardState) -> tuple[Tensor, Tensor | None]:
        attended = self._attention(run.spread(self.normed(x, "attention_norm")), run)
        if self.numerics.parallel_residual:
            fed, balance = self._ffn(run.spread(self.normed(x, "ffn_norm")), run)
            return x + self._biased(
                self._biased(run.combine(attended + fed), "out_bias"), "down_bias"
            ), balance
        attended = self._biased(run.combine(attended), "out_bias")
        if self.shape.post_norms:
            attended = self.normed(attended, "post_attention_norm")
        if "norm" in self.shape.biases:
            x = x + attended
            normed = self.normed(x, "ffn_norm")
        else:
            x, normed = add_rms_norm(x, attended, self.w["ffn_norm"], self.rms)
        fed, balance = self._ffn(run.spread(normed), run)
        fed = self._biased(run.combine(fed), "down_bias")
        return x + (self.normed(fed, "post_ffn_norm") if self.shape.post_norms else fed), balance

    def _attention(self, x: Tensor, run: _ForwardState) -> Tensor:
        qkv = self._project(x, "qkv", run, self.w.get("qkv_bias"))
        qkv = qkv.contiguous().view(len(x), -1, self.shape.head_dim)
        if self.how.rotary:
            weights = self.w.get("q_norm"), self.w.get("k_norm")
            q, k, v = split_heads(qkv, self.kv_heads, run.rotations[self.how.rotary], weights, self.rms)
        else:
            q, k, v = qkv.split([self.heads, self.kv_heads, self.kv_heads], 1)
        if self.padding:
            output = run.batch.attend(self.index, functional.pad(q, (0, 0, *self.padding)), k, v, self.how)
            output = output.narrow(1, self.padding[0], self.heads)
        else:
            output = run.batch.attend(self.index, q, k, v, self.how)
        return self._project(output.flatten(1), "out", run)

    def _ffn(self, x: Tensor, run: _ForwardState) -> tuple[Tensor, Tensor | None]:
        w = self.w
        if not self.shape.experts:
            return self._project(
                self._activate(self._project(x, "up", run, w.get("up_bias"))), "down", run
            ), None
        active, normalize = self.shape.active_experts, self.numerics.normalize_gates
        probabilities, gates, chosen = experts.route_tokens(x, w["router"], active, normalize)
        balance = (
            experts.balance_loss(probabilities, chosen, run.batch.averages) if run.options.balance else None
        )
        mix = experts.choose_mixer(w["down"], run.batch.static)
        return mix(x, gates, chosen - self.first_expert, w["up"], w["down"], self._activate), balance

    def _activate(self, x: Tensor) -> Tensor:
        if not self.shape.gated:
            return self.activation(x)
        if self.activation is functional.silu:
            return swiglu(x)
        gate, up = x.chunk(2, -1)
        return self.activation(gate) * up

    def _project(self, x: Tensor, name: str, run: _ForwardState, bias: Tensor | None = None) -> Tensor:
        y = linear(x, self.w[name], bias)
        if not (self.lora_scale and run.options.adapters):
            return y
        if not (widths := self.stacked.get(name)):
            return self._adapted(y, x, name)
        columns = zip(widths, y.split(list(widths.values()), 1), strict=True)
        return torch.cat([self._adapted(part, x, original) for original, part in columns], 1)

    def _adapted(self, y: Tensor, x: Tensor, name: str) -> Tensor:
        a = self.w.get(f"{name}_lora_a")
        return y if a is None else torch.addmm(y, x @ a.T, self.w[f"{name}_lora_b"].T, alpha=self.lora_scale)

    def _biased(self, x: Tensor, name: str) -> Tensor:
        return x + self.w[name] if name in self.w else x


class PipelineStage(_Block):
    """Its parameters have the names and sizes of the rank's local tensors."""

    def __init__(
        self,
        spec: ModelSpec,
        layout: Layout,
        rank: int,
        tp: CommGroup,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        shape, stage = spec.shape, layout.coordinates(rank).pp
        super().__init__(spec, shards.local_dims(shards.end_pieces(shape, layout, rank)), dtype)
        self.tp, self.last = tp, stage == layout.pp - 1
        self.vocab = shards.even_split(shape.vocab, tp.size, tp.rank)
        dims = shards.local_dims(shards.layer_pieces(shape, layout, rank))
        self.blocks = [
            DecoderLayer(spec, dims, dtype, n, tp) for n in shards.stage_layers(shape, layout.pp, stage)
        ]
        self.layers = nn.ModuleDict({str(layer.index): layer for layer in self.blocks})
        self.embedding_scale = torch.tensor(shape.hidden**0.5).to(dtype).item()
        self.rotaries = {
            key: (upload(torch.tensor(frequencies), device), factor)
            for key, (frequencies, factor) in spec.numerics.rotaries.items()
        }

    def tensors(self) -> dict[str, nn.Parameter]:
        return dict(self.named_parameters())

    @property
    def head_weight(self) -> Tensor:
        return self.w["head" if "head" in self.w else "embedding"]

    def forward(
        self, batch: ForwardBatch, x: Tensor | None, read: HeadFunction, options: ForwardOptions
    ) -> tuple[Any, Tensor | None]:
        """Takes the stage before's output, if any. Gives the next one's input, or what `read` gives.

        The second result is the sum of these layers' load-balancing losses.
        """
        run = _ForwardState(batch, options, self.tp)
        hidden = run.combine(self._embed(batch)) if x is None else x
        for key, (frequencies, factor) in self.rotaries.items():
            angles = batch.positions[:, None, None] * frequencies
            cos, sin = (angles.cos() * factor).to(hidden.dtype), (angles.sin() * factor).to(hidden.dtype)
            run.rotations[key] = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
        total = None
        for layer in self.blocks:
            hidden, balance = layer(hidden, run)
            total = balance if total is None else total + balance
        if not self.last:
            return hidden, total
        hidden = run.spread(hidden)
        features = self.normed(hidden if batch.rows is None else hidden.index_select(0, batch.rows), "norm")
        return read(features, self.head_weight), total

    def _embed(self, batch: ForwardBatch) -> Tensor:
        """This rank's term of the sum: zeros for the tokens whose rows are elsewhere."""
        token = self.numerics.frozen_token
        frozen = token - self.vocab.start if token is not None and token in self.vocab else None
        if self.tp.size == 1:
            x = embedding(batch.tokens, self.w["embedding"], frozen)
        else:
            local = batch.tokens - self.vocab.start
            inside = local.clamp(0, len(self.vocab) - 1)
            x = embedding(inside, self.w["embedding"], frozen) * (inside == local)[:, None]
        if self.shape.learned_positions:
            x = x.add(
                functional.embedding(batch.positions, self.w["positions"]), alpha=int(self.tp.rank == 0)
            )
        return x * self.embedding_scale if self.gemma else x


def _activation(name: str) -> Callable[[Tensor], Tensor]:
    if name in _ACTIVATIONS:
        return _ACTIVATIONS[name]
    from transformers.activations import ACT2FN

    return ACT2FN[name].forward
