"""The recurrent mixers. Each takes this rank's rows of the residual stream, and gives the input of `state_out`.

The steps between a mixer's projections would keep some twenty times their inputs for the backward pass, mostly in
float32. So only those inputs are kept, and the backward pass runs the steps again.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from planner.shapes.layers import DeltaNet, Mamba

from ..kernels.compiling import compiled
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
        gates = projected[1].unflatten(1, (groups, -1))
    else:
        mixed = _by_group(projected[0], widths)
        z = projected[1]
        gates = torch.cat([part.unflatten(1, (groups, -1)) for part in projected[2:]], -1)
    mixed, gates, heads = _convolved(layer, run, slot, mixed, gates, widths)
    inputs = _fused(_delta_net_inputs, run)(
        mixed, gates, w["log_decay"][heads], w["step_offset"][heads], keys
    )
    del mixed  # it is float32
    y = run.batch.scan(slot, ScanInputs(*inputs))
    y = run.batch.context.to_rows(y.unflatten(1, (-1, each)), groups)
    if run.batch.reads_cache:
        return _delta_net_output(y, z, w["state_norm"], layer.rms.eps)
    return _gated(rms_norm(y, w["state_norm"], RmsNormConfig(layer.rms.eps)), z)


def _mix_mamba(spec: Mamba, slot: int, layer: WeightBlock, run: ForwardState, projected: Tensor) -> Tensor:
    keys, values, each = (band.width for band in spec.bands)
    w, widths = layer.w, [values, keys, keys]
    groups = len(w["log_decay"]) // each
    z, mixed, step = projected.split([groups * size for size in (values, sum(widths), each)], 1)
    mixed, step, heads = _convolved(
        layer, run, slot, _by_group(mixed, widths), step.unflatten(1, (groups, -1)), widths
    )
    by_head = (w[name][heads] for name in ("log_decay", "step_offset", "skip"))
    q, k, v, decay, skipped = _fused(_mamba_inputs, run)(
        mixed, step, *by_head, keys, *layer.numerics.step_limits
    )
    del mixed  # it is float32
    y = run.batch.scan(slot, ScanInputs(q, k, v, decay, None)) + skipped
    y = run.batch.context.to_rows(y.unflatten(1, (-1, each)).flatten(2), groups)
    return _fused(_mamba_output, run)(y, z, w["state_norm"], layer.rms.eps)


def _fused(function: Callable, run: ForwardState) -> Callable:
    """In decoding. Whole sequences run alike with and without autograd, so their log-probs agree."""
    return compiled(function) if run.batch.reads_cache else function


def _convolved(
    layer: WeightBlock, run: ForwardState, slot: int, mixed: Tensor, gates: Tensor, widths: list[int]
) -> tuple[Tensor, Tensor, slice]:
    """For this CP rank's groups: the float32 convolution and the gates, each [tokens, groups, any], and their heads."""
    context = run.batch.context
    each = len(layer.w["log_decay"]) // mixed.shape[1]
    shares = context.shares(mixed.shape[1])
    mine = slice(shares[context.group.rank].start, shares[context.group.rank].stop)
    mixed, gates = context.to_heads(mixed, shares), context.to_heads(gates, shares)
    weight = _by_group(layer.w["conv"][:, 0].T, widths)[:, mine]
    y = run.batch.convolve(slot, mixed.flatten(1), weight.flatten(1)).view(mixed.shape)
    if "conv_bias" in layer.w:
        y = y + _by_group(layer.w["conv_bias"][None], widths)[:, mine]
    return y, gates, slice(mine.start * each, mine.stop * each)


def _delta_net_inputs(
    mixed: Tensor, gates: Tensor, log_decay: Tensor, step_offset: Tensor, keys: int
) -> tuple[Tensor, ...]:
    """The fields of ScanInputs. A group's `gates` are its heads' strengths, and then their steps."""
    strength, step = gates.chunk(2, -1)
    each = step.shape[-1]
    q, k, v = functional.silu(mixed).to(gates.dtype).split([keys, keys, mixed.shape[-1] - 2 * keys], -1)
    q, k = (_unit_length(part).repeat_interleave(each, 1) for part in (q, k))
    v = v.unflatten(2, (each, -1)).flatten(1, 2)
    decay = -log_decay.float().exp() * functional.softplus(step.flatten(1).float() + step_offset)
    return q * keys**-0.5, k, v, decay, strength.flatten(1).sigmoid().float()


@compiled
def _delta_net_output(y: Tensor, z: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _gated(functional.rms_norm(y.float(), weight.shape, weight.float(), eps).to(y.dtype), z)


def _gated(y: Tensor, z: Tensor) -> Tensor:
    return (y.flatten(1) * functional.silu(z.flatten(1).float())).to(z.dtype)


def _mamba_inputs(
    mixed: Tensor,
    step: Tensor,
    log_decay: Tensor,
    step_offset: Tensor,
    skip: Tensor,
    keys: int,
    least_step: float,
    most_step: float,
) -> tuple[Tensor, ...]:
    """q, k, v and the decay of ScanInputs, and what goes around the scan."""
    each = step.shape[-1]
    v, k, q = functional.silu(mixed).to(step.dtype).split([mixed.shape[-1] - 2 * keys, keys, keys], -1)
    q, k = (part.repeat_interleave(each, 1) for part in (q, k))
    v = v.unflatten(2, (each, -1)).flatten(1, 2)
    step = functional.softplus(step.flatten(1).float() + step_offset).clamp(least_step, most_step)
    return q, k, (v * step[..., None]).to(v.dtype), -log_decay.float().exp() * step, v * skip[:, None]


def _mamba_output(y: Tensor, z: Tensor, weight: Tensor, eps: float) -> Tensor:
    gated = y.float() * functional.silu(z.float()).view(y.shape)
    return functional.rms_norm(gated, y.shape[-1:], eps=eps).flatten(1).to(z.dtype) * weight


def _by_group(x: Tensor, widths: list[int]) -> Tensor:
    """[rows, groups, all widths], from columns that hold each part for all groups in turn."""
    groups = x.shape[1] // sum(widths)
    return torch.cat(
        [part.unflatten(1, (groups, -1)) for part in x.split([groups * each for each in widths], 1)], -1
    )


def _unit_length(x: Tensor) -> Tensor:
    exact = x.float()
    return (exact * (exact.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)
