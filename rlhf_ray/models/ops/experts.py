"""What a rank's experts add to its tokens.

In each `mix` function, x is [tokens, hidden], `gates` and `chosen` are [tokens, active], and `up` and `down` are
this rank's [experts, outputs, inputs]. `chosen` counts from this rank's first expert, so other ids are other ranks'.

A gate scales its expert's activation, which is narrower than the output. So the backward pass needs no output.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..kernels.compiling import compiled
from ..kernels.fast_path import FastPath

Activation = Callable[[Tensor], Tensor]
ExpertBiases = tuple[Tensor, Tensor] | None  # of `up` and `down`, each [experts, outputs]


def choose_mixer(down: Tensor, static: bool) -> Callable[..., Tensor]:
    """The fastest way that works for these weights. `static` shapes may not depend on values."""
    aligned = down.dtype == torch.bfloat16 and down.shape[1] % 8 == down.shape[2] % 8 == 0
    if aligned and GROUPED_EXPERTS.usable(down.device):
        return mix_grouped
    return mix_dense if static else mix_in_turn


def mix_grouped(
    x: Tensor,
    gates: Tensor,
    chosen: Tensor,
    up: Tensor,
    down: Tensor,
    act: Activation,
    biases: ExpertBiases = None,
) -> Tensor:
    """Two grouped products, with no host sync.

    The host does not know how many choices are this rank's. So every choice gets a row, those of other ranks
    come last, and the products leave those rows unwritten.
    """
    experts, active = len(up), chosen.shape[1]
    mine = (chosen >= 0) & (chosen < experts)
    ids, order = torch.where(mine, chosen, experts).flatten().sort(stable=True)
    ends = torch.searchsorted(ids, torch.arange(experts, device=x.device), right=True, out_int32=True)
    rows = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    order, rows = order[:, None], rows.view(-1, active)

    inner = functional.grouped_mm(_Dispatch.apply(x, order, rows, mine), up.mT, offs=ends)
    if biases:
        # Unwritten rows get the padding.
        inner = inner + functional.pad(biases[0], (0, 0, 0, 1))[ids]
    outputs = functional.grouped_mm(_Gate.apply(act(inner), gates, order, rows, mine), down.mT, offs=ends)
    mixed = _Combine.apply(outputs, order, rows, mine)
    return mixed + _expert_weights(gates, chosen, experts) @ biases[1] if biases else mixed


def mix_in_turn(
    x: Tensor,
    gates: Tensor,
    chosen: Tensor,
    up: Tensor,
    down: Tensor,
    act: Activation,
    biases: ExpertBiases = None,
) -> Tensor:
    """One expert after another. One without tokens runs too, so that every weight has a gradient."""
    experts = len(up)
    ids, order = torch.where((chosen >= 0) & (chosen < experts), chosen, experts).flatten().sort(stable=True)
    counts = torch.searchsorted(ids, torch.arange(experts + 1, device=x.device)).diff().tolist()
    order = order[: sum(counts)]
    tokens = order // chosen.shape[1]
    up_biases = biases[0].unbind() if biases else [None] * experts
    parts = x.index_select(0, tokens).split(counts)
    part_gates = gates.flatten()[order, None].split(counts)
    outputs = []
    for part, gate, first, second, bias in zip(
        parts, part_gates, up.unbind(), down.unbind(), up_biases, strict=True
    ):
        outputs.append(functional.linear(act(functional.linear(part, first, bias)) * gate, second))
    mixed = torch.zeros_like(x).index_add(0, tokens, torch.cat(outputs))
    return mixed + _expert_weights(gates, chosen, experts) @ biases[1] if biases else mixed


def mix_dense(
    x: Tensor,
    gates: Tensor,
    chosen: Tensor,
    up: Tensor,
    down: Tensor,
    act: Activation,
    biases: ExpertBiases = None,
) -> Tensor:
    """Every expert runs on every token, for a CUDA graph where there are no grouped products.

    A decode step is bound by reading the weights, and a batch of some size reads nearly all experts anyway.
    """
    weights = _expert_weights(gates, chosen, len(up)).T[..., None]
    inner = torch.bmm(x.expand(len(up), -1, -1), up.mT)
    inner = act((inner + biases[0][:, None] if biases else inner).flatten(0, 1)).unflatten(0, (len(up), -1))
    outputs = torch.bmm(inner, down.mT)
    return ((outputs + biases[1][:, None] if biases else outputs) * weights).sum(0)


class _Dispatch(torch.autograd.Function):
    """Copies each token to the `rows` [tokens, active] of its choices. `order` gives each row's choice."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, rows: Tensor, mine: Tensor) -> Tensor:
        ctx.save_for_backward(rows, mine)
        return x.index_select(0, order[:, 0] // rows.shape[1])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None, None]:
        return _sum_choices(grads[0], *ctx.saved_tensors), None, None, None


class _Gate(torch.autograd.Function):
    """Scales each row by the gate of its choice."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, gates: Tensor, order: Tensor, rows: Tensor, mine: Tensor) -> Tensor:
        ctx.save_for_backward(values, gates, order, rows, mine)
        return _scale_rows(values, gates, order)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return *_gate_backward(grads[0], *ctx.saved_tensors), None, None, None


class _Combine(torch.autograd.Function):
    """Each token's sum over the rows of its choices."""

    @staticmethod
    def forward(ctx: Any, outputs: Tensor, order: Tensor, rows: Tensor, mine: Tensor) -> Tensor:
        ctx.save_for_backward(order)
        ctx.active = rows.shape[1]
        return _sum_choices(outputs, rows, mine)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None, None]:
        (order,) = ctx.saved_tensors
        return grads[0].index_select(0, order[:, 0] // ctx.active), None, None, None


@compiled
def _sum_choices(values: Tensor, rows: Tensor, mine: Tensor) -> Tensor:
    return torch.where(mine[..., None], values[rows], 0).sum(1)


@compiled
def _scale_rows(values: Tensor, gates: Tensor, order: Tensor) -> Tensor:
    return values * gates.flatten()[order]


@compiled
def _gate_backward(
    grad: Tensor, values: Tensor, gates: Tensor, order: Tensor, rows: Tensor, mine: Tensor
) -> tuple[Tensor, Tensor]:
    return grad * gates.flatten()[order], torch.where(mine, (values * grad).sum(-1)[rows], 0)


def _expert_weights(gates: Tensor, chosen: Tensor, experts: int) -> Tensor:
    """[tokens, experts]: each token's gate for each of this rank's experts, or 0."""
    ids = torch.arange(experts, device=gates.device)
    return ((chosen[..., None] == ids) * gates[..., None]).sum(1)


def _check(device: torch.device) -> None:
    """Outputs and gradients, with an expert that gets nothing and choices that are another rank's."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] not in (9, 10):
        raise RuntimeError("torch has a grouped kernel only for compute capability 9 and 10.")
    generator = torch.Generator().manual_seed(0)
    sizes = [(9, 16), (9, 2), (3, 32, 16), (3, 16, 32), (3, 32), (3, 16)]
    inputs = [(torch.randn(size, generator=generator) / 3).to(device, torch.bfloat16) for size in sizes]
    x, gates, up, down, up_bias, down_bias = (tensor.requires_grad_() for tensor in inputs)
    chosen = torch.tensor([[-1, 0], [2, 0], [3, 4]] * 3, device=device)
    results = []
    for mix in (mix_grouped, mix_in_turn):
        output = mix(x, gates, chosen, up, down, torch.tanh, (up_bias, down_bias))
        results.append([output, *torch.autograd.grad(output, inputs, x.detach())])
    torch.testing.assert_close(*results, atol=0.03, rtol=0.03)


GROUPED_EXPERTS = FastPath("grouped_experts", _check)
