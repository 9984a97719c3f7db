"""The recurrent mixers. Each takes this rank's rows of the residual stream, and gives the input of `state_out`.

The steps between a mixer's projections would keep some twenty times their inputs for the backward pass, mostly in
float32. So only those inputs are kept, and the backward pass runs the steps again.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from planner.shapes.layers import DeltaNet, Mamba

from ..ops.elementwise import RmsNormConfig, rms_norm
from ..ops.scan import ScanInputs
from .block import ForwardState, WeightBlock


def delta_net(spec: DeltaNet, slot: int, layer: WeightBlock, x: Tensor, run: ForwardState) -> Tensor:
    names = ("in_qkvz", "in_ba") if spec.joint else ("in_qkv", "in_z", "in_b", "in_a")
    x = run.spread(x)
    projected = [layer.project(x, name, run) for name in names]
    return _recomputed(partial(_mix_delta_net, spec, slot, layer, run), projected, run)


def mamba(spec: Mamba, slot: int, layer: WeightBlock, x: Tensor, run: ForwardState) -> Tensor:
    projected = [layer.spread_and_project(x, "state_in", run)]
    return _recomputed(partial(_mix_mamba, spec, slot, layer, run), projected, run)


def _recomputed(mix: Callable[..., Tensor], projected: list[Tensor], run: ForwardState) -> Tensor:
    """A layer that is computed again as a whole keeps nothing anyway."""
    if run.options.recompute or not torch.is_grad_enabled():
        return mix(*projected)
    return checkpoint(mix, *projected, use_reentrant=False, preserve_rng_state=False)


def _mix_delta_net(
    spec: DeltaNet, slot: int, layer: WeightBlock, run: ForwardState, *projected: Tensor
) -> Tensor:
    keys, values, each = (band.width for band in spec.bands)
    w, widths = layer.w, [keys, keys, values]
    groups = len(w["log_decay"]) // each
    if spec.joint:
        mixed, z = projected[0].unflatten(1, (groups, -1)).split([sum(widths), values], -1)
        b, a = projected[1].unflatten(1, (groups, -1)).chunk(2, -1)
    else:
        mixed = _by_group(projected[0], widths)
        z, b, a = (part.unflatten(1, (groups, -1)) for part in projected[1:])
    decay = -w["log_decay"].float().exp() * functional.softplus(a.flatten(1).float() + w["step_offset"])
    gates = torch.stack([decay, b.flatten(1).sigmoid().float()], -1).unflatten(1, (groups, each))
    (q, k, v), gates, _ = _convolved(layer, run, slot, mixed, gates, widths)
    q, k = (_unit_length(part).repeat_interleave(each, 1) for part in (q, k))
    v = v.unflatten(2, (each, -1)).flatten(1, 2)
    y = run.batch.scan(slot, ScanInputs(q * keys**-0.5, k, v, *gates.unbind(-1)))
    y = run.batch.context.to_rows(y.unflatten(1, (-1, each)), groups)
    y = rms_norm(y, w["state_norm"], RmsNormConfig(layer.rms.eps)).flatten(1)
    return (y * functional.silu(z.flatten(1).float())).to(z.dtype)


def _mix_mamba(spec: Mamba, slot: int, layer: WeightBlock, run: ForwardState, projected: Tensor) -> Tensor:
    keys, values, each = (band.width for band in spec.bands)
    w, widths = layer.w, [values, keys, keys]
    groups = len(w["log_decay"]) // each
    z, mixed, step = projected.split([groups * size for size in (values, sum(widths), each)], 1)
    step = functional.softplus(step.float() + w["step_offset"]).clamp(*layer.numerics.step_limits)
    gates = torch.stack([-w["log_decay"].float().exp() * step, step], -1).unflatten(1, (groups, each))
    (v, k, q), gates, mine = _convolved(layer, run, slot, _by_group(mixed, widths), gates, widths)
    q, k = (part.repeat_interleave(each, 1) for part in (q, k))
    v = v.unflatten(2, (each, -1)).flatten(1, 2)
    y = run.batch.scan(slot, ScanInputs(q, k, (v * gates[..., 1:]).to(v.dtype), gates[..., 0], None))
    y = y + v * w["skip"].view(groups, each)[mine].reshape(-1, 1)
    y = run.batch.context.to_rows(y.unflatten(1, (-1, each)).flatten(2), groups)
    y = y.float() * functional.silu(z.float()).unflatten(1, (groups, -1))
    return functional.rms_norm(y, (values,), eps=layer.rms.eps).flatten(1).to(z.dtype) * w["state_norm"]


def _convolved(
    layer: WeightBlock, run: ForwardState, slot: int, mixed: Tensor, gates: Tensor, widths: list[int]
) -> tuple[Sequence[Tensor], Tensor, slice]:
    """For this CP rank's groups, which are the last result: each part [tokens, groups, width], and the heads' gates."""
    context = run.batch.context
    shares = context.shares(mixed.shape[1])
    mine = slice(shares[context.group.rank].start, shares[context.group.rank].stop)
    mixed, gates = context.to_heads(mixed, shares), context.to_heads(gates, shares)
    weight = _by_group(layer.w["conv"][:, 0].T, widths)[:, mine]
    y = run.batch.convolve(slot, mixed.flatten(1), weight.flatten(1)).view(mixed.shape)
    if "conv_bias" in layer.w:
        y = y + _by_group(layer.w["conv_bias"][None], widths)[:, mine]
    return functional.silu(y).to(mixed.dtype).split(widths, -1), gates.flatten(1, 2), mine


def _by_group(x: Tensor, widths: list[int]) -> Tensor:
    """[rows, groups, all widths], from columns that hold each part for all groups in turn."""
    groups = x.shape[1] // sum(widths)
    return torch.cat(
        [part.unflatten(1, (groups, -1)) for part in x.split([groups * each for each in widths], 1)], -1
    )


def _unit_length(x: Tensor) -> Tensor:
    exact = x.float()
    return (exact * (exact.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)
