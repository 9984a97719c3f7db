"""One rank's share of a decoder: the layers of its stage, on plain local shards, for every family."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from planner.geometry import shards
from planner.geometry.layout import Layout
from planner.shapes.layers import Attention, DeltaNet, Experts, LatentAttention, Recurrence
from planner.shapes.towers import TOWER_PREFIX

from ..devices import keeping_buffers, upload
from ..ops.elementwise import add_rms_norm
from ..ops.matmul import embedding
from ..parallel.collectives import CommGroup
from ..spec import ModelSpec
from ..vision.embedder import ImageEmbedder
from .attention_mixers import grouped_attention, latent_attention
from .block import ForwardBatch, ForwardOptions, ForwardState, WeightBlock
from .ffn import ExpertBank, dense_ffn, ffn_activation, sparse_ffn
from .recurrent_mixers import delta_net, mamba

HeadFunction = Callable[[Tensor, Tensor | None], Any]  # a head: takes features [rows, hidden] and its weight
MixerFunction = Callable[[WeightBlock, Tensor, ForwardState], Tensor]


class DecoderLayer(WeightBlock):
    def __init__(
        self, spec: ModelSpec, layout: Layout, rank: int, index: int, ep: CommGroup, dtype: torch.dtype
    ) -> None:
        shape, at = spec.shape, layout.coordinates(rank)
        layer = shape.layer_specs[index]
        tensors = shards.layer_tensors(shape, layer)
        dims = shards.local_dims(shards.layer_pieces(shape, layer, layout, rank))
        routed = {name: dims.pop(name) for name in list(dims) if tensors[name].routed}
        super().__init__(spec, dims, dtype)
        self.index, self.feeds, self.activate = index, layer.ffn is not None, ffn_activation(spec)
        self.mix = _mixer(spec, index, shards.held_layers(shape, layout, at.pp))
        self.mixer_out = "state_out" if isinstance(layer.mixer, Recurrence) else "out"
        self.bank = ExpertBank(spec, routed, dtype, index, ep) if isinstance(layer.ffn, Experts) else None
        for name in dims:
            bands = zip(tensors[name].parts, tensors[name].cut, strict=False)
            self.stacked[name] = {
                part: len(shards.held_units(band, layout.tp, at.tp)) * band.width for part, band in bands
            }

    def forward(self, x: Tensor, run: ForwardState) -> tuple[Tensor, Tensor | None]:
        """[tokens, hidden] in and out, with the load-balancing loss if that is wanted."""
        if run.options.recompute and torch.is_grad_enabled():
            return checkpoint(self._forward, x, run, use_reentrant=False, preserve_rng_state=False)
        return self._forward(x, run)

    def _forward(self, x: Tensor, run: ForwardState) -> tuple[Tensor, Tensor | None]:
        mixed = self.mix(self, self.normed(x, "attention_norm"), run) if self.mix else None
        if mixed is None:
            normed = self.normed(x, "ffn_norm")
        elif self.numerics.parallel_residual:  # its two terms share one sum over TP
            fed = dense_ffn(self, run.spread(self.normed(x, "ffn_norm")), run, self.activate)
            both = run.combine(self.project(mixed, self.mixer_out, run, biased=False) + fed)
            return x + self._biased(self._biased(both, "out_bias"), "down_bias"), None
        else:
            combined = self.project_and_combine(mixed, self.mixer_out, run)
            del mixed
            update = self._update(combined, "out_bias", "post_attention_norm")
            if not self.feeds:
                return x + update, None
            if "norm" in self.shape.biases or self.shape.no_pre_norms:
                x = x + update
                normed = self.normed(x, "ffn_norm")
            else:
                x, normed = add_rms_norm(x, update, self.w["ffn_norm"], self.rms)
        fed, balance = self._ffn(normed, run)
        return x + self._update(fed, "down_bias", "post_ffn_norm"), balance

    def _ffn(self, x: Tensor, run: ForwardState) -> tuple[Tensor, Tensor | None]:
        """From this rank's rows to its rows of the sum over TP."""
        if self.bank:
            term, balance = sparse_ffn(self, self.bank, run.spread(x), run)
            return run.combine(term), balance
        inner = self.activate(self.spread_and_project(x, "up", run))
        return self.project_and_combine(inner, "down", run), None

    def _update(self, y: Tensor, bias: str, norm: str) -> Tensor:
        """What a mixer or an FFN adds to the residual stream."""
        y = _scaled(self._biased(y, bias), self.numerics.residual_scale)
        return self.normed(y, norm) if self.shape.post_norms else y

    def _biased(self, x: Tensor, name: str) -> Tensor:
        return x + self.w[name] if name in self.w else x


class PipelineStage(WeightBlock):
    """Its parameters have the names and sizes of the rank's local tensors."""

    def __init__(
        self,
        spec: ModelSpec,
        layout: Layout,
        rank: int,
        tp: CommGroup,
        dtype: torch.dtype,
        device: torch.device,
        ep: CommGroup = CommGroup(),  # noqa: B008 (it is frozen)
    ) -> None:
        shape, stage = spec.shape, layout.coordinates(rank).pp
        ends = shards.local_dims(shards.end_pieces(shape, layout, rank))
        super().__init__(
            spec, {name: ends[name] for name in ends if not name.startswith(TOWER_PREFIX)}, dtype
        )
        self.embedder = ImageEmbedder(spec, tp, dtype) if shape.tower and stage == 0 else None
        self.rotary_axes = upload(torch.tensor(spec.numerics.rotary_axes, dtype=torch.long), device)
        self.tp, self.last = tp, stage == layout.pp - 1
        self.vocab = shards.even_split(shape.vocab, tp.size, tp.rank)
        self.chunks = [
            [DecoderLayer(spec, layout, rank, n, ep, dtype) for n in chunk]
            for chunk in shards.stage_chunks(shape, layout, stage)
        ]
        self.blocks = [layer for chunk in self.chunks for layer in chunk]
        self.banks = {layer.index: layer.bank for layer in self.blocks if layer.bank}
        self.layers = nn.ModuleDict({str(layer.index): layer for layer in self.blocks})
        self.embedding_scale = torch.tensor(spec.numerics.embedding_scale).to(dtype).item()
        self.rotaries = {
            key: (upload(torch.tensor(frequencies), device), factor)
            for key, (frequencies, factor) in spec.numerics.rotaries.items()
        }

    def tensors(self) -> dict[str, nn.Parameter]:
        found = self.embedder.tower.tensors() if self.embedder and self.embedder.tower else {}
        for name, parameter in self.named_parameters():
            if not name.startswith("embedder."):
                found[name.replace(".bank.", ".")] = parameter
        return found

    def to_empty(self, *, device: Any, recurse: bool = True) -> "PipelineStage":
        """Buffers keep their values, which no checkpoint has."""
        with keeping_buffers(self):
            return super().to_empty(device=device, recurse=recurse)

    def carried_width(self, batch: ForwardBatch, chunk: int, leaving: bool = False) -> int:
        """Of the rows that enter a chunk, or leave it: the residual stream, and the features that are still to add."""
        if batch.images is None or self.shape.tower is None:
            return self.shape.hidden
        layers = self.chunks[chunk]
        done = layers[-1].index + 1 if leaving else layers[0].index
        return self.shape.hidden * (1 + max(0, self.shape.tower.deep_layers - done))

    @property
    def head_weight(self) -> Tensor:
        return self.w["head" if "head" in self.w else "embedding"]

    def forward(
        self, batch: ForwardBatch, x: Tensor | None, read: HeadFunction, options: ForwardOptions
    ) -> tuple[Any, Tensor | None]:
        """Takes the stage before's output, if any. Gives the next one's input, or what `read` gives.

        The second result is the sum of these layers' load-balancing losses.
        """
        if options.chunk is None and len(self.chunks) > 1:
            raise ValueError("An interleaved pipeline runs one chunk at a time, and so cannot generate.")
        layers = self.chunks[options.chunk or 0]
        run = ForwardState(batch, options, self.tp)
        hidden = run.combine(self._embed(batch)) if x is None else x
        deep_features = []
        if hidden.shape[1] > self.shape.hidden:
            hidden, *deep_features = (part.contiguous() for part in hidden.split(self.shape.hidden, 1))
        for key, (frequencies, factor) in self.rotaries.items():
            angles = self._rotary_positions(batch)[:, None] * frequencies
            cos, sin = (angles.cos() * factor).to(hidden.dtype), (angles.sin() * factor).to(hidden.dtype)
            run.rotations[key] = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
        total = None
        for layer in layers:
            hidden, balance = layer(hidden, run)
            if deep_features:
                hidden = hidden + deep_features.pop(0)
            if balance is not None:
                total = balance if total is None else total + balance
        if not self.last or layers is not self.chunks[-1]:
            return torch.cat([hidden, *deep_features], 1) if deep_features else hidden, total
        hidden = run.spread(hidden)
        features = self.normed(hidden if batch.rows is None else hidden.index_select(0, batch.rows), "norm")
        return read(_scaled(features, self.numerics.logit_scale), self.head_weight), total

    def _rotary_positions(self, batch: ForwardBatch) -> Tensor:
        """[rows, 1], or [rows, frequencies] where those turn with different axes."""
        given = batch.rotary_positions
        if given is None:
            return batch.positions[:, None]
        return given if given.shape[1] == 1 else given.index_select(1, self.rotary_axes)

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
        x = _scaled(x, self.embedding_scale)
        return self.embedder(x, batch.images) if self.embedder else x


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


def _mixer(spec: ModelSpec, index: int, held: list[int]) -> MixerFunction | None:
    mixer, how = spec.shape.layer_specs[index].mixer, spec.numerics.attention[index]
    before = (spec.shape.layer_specs[n] for n in held if n < index)
    earlier = (layer.mixer for layer in before if layer.mixer)
    slot = sum(isinstance(other, Recurrence) == isinstance(mixer, Recurrence) for other in earlier)
    if isinstance(mixer, Attention):
        return partial(grouped_attention, mixer, how, slot)
    if isinstance(mixer, LatentAttention):
        return partial(latent_attention, mixer, how, slot)
    if isinstance(mixer, DeltaNet):
        return partial(delta_net, mixer, slot)
    return partial(mamba, mixer, slot) if mixer else None
