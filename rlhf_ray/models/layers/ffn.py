"""The FFN of a layer, dense or with experts. Each takes [rows, hidden], and gives this TP rank's term of the result."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from planner.geometry.shards import even_split
from planner.shapes.layers import Dims, Experts

from ..ops import experts
from ..ops.elementwise import clamped_swiglu, swiglu
from ..parallel.collectives import CommGroup
from ..parallel.dispatch import mix_across_ranks
from ..spec import ModelSpec
from . import routing
from .block import ForwardState, WeightBlock, named_activation


def ffn_activation(spec: ModelSpec) -> Callable[[Tensor], Tensor]:
    """From the output of `up` to the input of `down`."""
    if spec.numerics.clamped_swiglu:
        return partial(clamped_swiglu, *spec.numerics.clamped_swiglu)
    activation = named_activation(spec.numerics.activation)
    if not spec.shape.gated:
        return activation
    return swiglu if activation is functional.silu else partial(_gated, activation)


def dense_ffn(
    layer: WeightBlock, x: Tensor, run: ForwardState, activate: experts.Activation, prefix: str = ""
) -> Tensor:
    return layer.project(activate(layer.project(x, f"{prefix}up", run)), f"{prefix}down", run, biased=False)


class ExpertBank(WeightBlock):
    """A rank's experts of one layer. They are a module of their own, as ZeRO may shard them over other ranks."""

    def __init__(
        self, spec: ModelSpec, dims: dict[str, Dims], dtype: torch.dtype, index: int, ep: CommGroup
    ) -> None:
        super().__init__(spec, dims, dtype)
        ffn = spec.shape.layer_specs[index].ffn
        assert isinstance(ffn, Experts)
        self.spec, self.ep, self.number = ffn, ep, spec.shape.expert_layers.index(index)
        self.activate = ffn_activation(spec)
        self.correction: Tensor | None = None  # of the router's scores; it is float32, and not trained

    def forward(self, x: Tensor, gates: Tensor, chosen: Tensor, static: bool = False) -> Tensor:
        """As the `mix` functions."""
        w = self.w
        mix = experts.choose_mixer(w["down"], static) if len(x) else experts.mix_in_turn
        biases = (w["up_bias"], w["down_bias"]) if "up_bias" in w else None
        return mix(x, gates, chosen, w["up"], w["down"], self.activate, biases)

    def serve(self) -> None:
        """Runs the tokens that other ranks send in a pass, for a rank that has none."""
        x = self.w["up"].new_empty(0, self.w["up"].shape[-1])
        gates = x.new_empty(0, self.spec.active)
        mix_across_ranks(x, gates, gates.long(), self, self.spec.count, self.ep)


def sparse_ffn(
    layer: WeightBlock, bank: ExpertBank, x: Tensor, run: ForwardState
) -> tuple[Tensor, Tensor | None]:
    """With the load-balancing loss, if that is wanted. Every TP rank routes every token."""
    w, spec, options, batch = layer.w, bank.spec, run.options, run.batch
    how = layer.numerics.routing
    logits = routing.router_logits(x, w["router"], w.get("router_bias"), in_float32=spec.corrected)
    scores = logits.sigmoid() if spec.corrected else logits.softmax(-1)
    chosen = routing.choose_experts(scores.detach(), spec.active, how, bank.correction)
    if options.replayed:
        rows, routes = options.replayed
        chosen = chosen.index_copy(0, rows, routes[:, bank.number].long())
    if options.recorded is not None:
        options.recorded.append(chosen if batch.rows is None else chosen.index_select(0, batch.rows))
    gates = routing.gates_of(scores, chosen, how).to(x.dtype)
    balance = None
    if options.balance:
        balance = routing.balance_loss(scores, chosen, batch.averages, batch.context.group)
        if options.z_loss:
            balance = torch.stack([balance, routing.z_loss(logits, batch.averages)])
    inputs = layer.project(x, "latent_in", run) if spec.latent else x
    if bank.ep.size == 1:  # each TP rank adds what its own experts give
        y = bank(inputs, gates, chosen - even_split(spec.count, run.tp.size, run.tp.rank).start, batch.static)
    else:  # each TP rank sends its share of the tokens
        mine = even_split(len(x), run.tp.size, run.tp.rank)
        inputs, gates, chosen = (each[mine.start : mine.stop] for each in (inputs, gates, chosen))
        y = mix_across_ranks(inputs, gates, chosen, bank, spec.count, bank.ep)
        y = functional.pad(y, (0, 0, mine.start, len(x) - mine.stop))
    y = layer.project(y, "latent_out", run) if spec.latent else y
    if spec.shared:
        shared = dense_ffn(layer, x, run, bank.activate, "shared_")
        y = y + (
            shared * layer.project(x, "shared_weight", run).sigmoid() if spec.shared_weighted else shared
        )
    return y, balance


def _gated(activation: experts.Activation, x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return activation(gate) * up
