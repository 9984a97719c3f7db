"""The time and memory of a recurrent mixer between its projections, as the built-in engines run it.

These steps are bound by memory, and many are float32. The constants are fitted to the real code's operations, as
`python -m jobs.benchmarks.rooflines` counts them. Those of flash-linear-attention count its kernels' arguments.
"""

from typing import NamedTuple

from ..engines.builtin import SCAN_CHUNK_TOKENS
from ..geometry.rank_sizes import LayerSizes
from ..shapes.layers import DeltaNet, Mamba, Recurrence
from .machine import Machine

# Assumed, for a fused scan: FLOPs for each token and element of its state.
SCAN_FLOPS = 12
_FORWARD_MEMORY_SHARE = 0.575  # of the backward pass's peak
_LAUNCHES_PER_LAYER = 50  # plain operations that the host issues in `launch_seconds`
_BACKWARD_LAUNCHES = 2.8  # for each of the forward pass, which it runs again


class _Bytes(NamedTuple):
    """For each token, and each element of a width."""

    channels: float  # of the convolution
    keys: float  # of all heads, though a group's heads share theirs
    values: float
    state: float


class _Scan(NamedTuple):
    moved: _Bytes  # in the forward pass; a float32 product counts as the bytes that take as long
    backward: float  # its time against the forward pass's
    held: _Bytes  # at the peak of the backward pass, with the steps around it
    launches: int  # in the forward pass, with the steps around it
    chunk_launches: int  # beside those, for each chunk


_AROUND = {
    Mamba: _Bytes(106, 4.5, 88, 0),
    DeltaNet: _Bytes(106, 4.5, 40, 0),
}  # moved by convolution and gates
_AROUND_BACKWARD = 1.93
_PLAIN = {
    Mamba: _Scan(_Bytes(0, 78, 120, 0.8), 1.87, _Bytes(12, 24, 52, 1 / 16), 90, 6),
    DeltaNet: _Scan(_Bytes(0, 189, 107, 0.8), 1.95, _Bytes(12, 24, 61, 1 / 16), 105, 8),
}
_FUSED = {
    Mamba: _Scan(_Bytes(0, 14, 14, 1 / 16), 4.5, _Bytes(12, 12, 28, 0), 70, 0),
    DeltaNet: _Scan(_Bytes(0, 28, 21, 1 / 16), 2.9, _Bytes(12, 12, 32, 0), 80, 0),
}
_STATE_PASSES = {Mamba: 9, DeltaNet: 10}  # reads and writes of a state, in a decode step that copies it


class MixerSeconds(NamedTuple):
    forward: float
    backward: float  # without the forward pass that it repeats


def runs_own_recurrence(machine: Machine, share: LayerSizes) -> bool:
    """Whether this is a recurrent layer of the built-in engines."""
    return bool(share.state) and machine.runs_decoder(share.shape)


def device_seconds(machine: Machine, share: LayerSizes, tokens: float, scanned: float) -> MixerSeconds:
    """`scanned` counts a shared prefix once for each sequence. Both counts are those of all CP ranks."""
    scan = _scan_of(machine, share)
    around = tokens * _bytes(_AROUND[type(_mixer(share))], share) / machine.activation_bandwidth
    scanning = scanned * _bytes(scan.moved, share) / machine.activation_bandwidth
    if _is_fused(machine):
        scanning += SCAN_FLOPS * scanned * share.state * share.context_share / machine.attention_flops
    return MixerSeconds(around + scanning, _AROUND_BACKWARD * around + scan.backward * scanning)


def host_seconds(machine: Machine, share: LayerSizes, scanned: float) -> MixerSeconds:
    """The plain scan takes one chunk after another."""
    scan = _scan_of(machine, share)
    launches = scan.launches + scan.chunk_launches * scanned / SCAN_CHUNK_TOKENS
    forward = launches * machine.hardware.launch_seconds / _LAUNCHES_PER_LAYER
    return MixerSeconds(forward, (_BACKWARD_LAUNCHES - 1) * forward)


def decode_seconds(machine: Machine, share: LayerSizes, sequences: float) -> float:
    """One kernel changes each float32 state in place. Without it, a state is copied out of its table and back."""
    if not machine.lacks("recurrent_step"):
        return sequences * 4 * 2 * share.state / machine.bandwidth
    kind = type(_mixer(share))
    moved = 4 * _STATE_PASSES[kind] * share.state + _bytes(_AROUND[kind], share) / 2
    return sequences * moved / machine.bandwidth


def peak_bytes(machine: Machine, share: LayerSizes, scanned: float, backward: bool) -> float:
    """What one layer holds while it runs. None of it outlasts its pass."""
    held = scanned * _bytes(_scan_of(machine, share).held, share)
    return held if backward else _FORWARD_MEMORY_SHARE * held


def _is_fused(machine: Machine) -> bool:
    return machine.gpu and machine.hardware.recurrent_kernels and machine.dtype_bytes == 2


def _scan_of(machine: Machine, share: LayerSizes) -> _Scan:
    return (_FUSED if _is_fused(machine) else _PLAIN)[type(_mixer(share))]


def _mixer(share: LayerSizes) -> Recurrence:
    assert isinstance(share.spec.mixer, Recurrence)
    return share.spec.mixer


def _bytes(each: _Bytes, share: LayerSizes) -> float:
    """For one token, on one CP rank."""
    mixer = _mixer(share)
    keys = share.query // mixer.value_dim * mixer.key_dim
    total = each.channels * (share.query + 2 * share.key) + each.keys * keys + each.values * share.query
    return (total + each.state * share.query * mixer.key_dim) * share.context_share
