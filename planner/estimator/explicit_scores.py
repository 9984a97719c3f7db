"""The time and memory of attention whose scores the built-in engines write out in float32.

That is attention with a soft cap, or with sinks where they have no fused kernel.
The constants are counted from the real code's operations by `python -m jobs.benchmarks.rooflines`.
"""

from ..engines.builtin import QUERY_BLOCK, TILE_SCORES
from ..geometry.rank_sizes import LayerSizes
from ..shapes.layers import Attention
from .machine import Machine

BACKWARD_PASSES = 2.65  # the backward pass against the forward pass, which it runs again
_MOVED_BYTES = 52  # for each score, in the forward pass
_HELD_BYTES = {"forward": 16, "backward": 20}  # for each score of a tile


def has_explicit_scores(machine: Machine, share: LayerSizes) -> bool:
    mixer = share.spec.mixer
    if not isinstance(mixer, Attention) or not machine.runs_decoder(share.shape):
        return False
    return share.shape.capped_scores or (mixer.sinks and not _fuses_sinks(machine, share))


def _fuses_sinks(machine: Machine, share: LayerSizes) -> bool:
    has_kernel = machine.gpu and not machine.lacks("fused_sinks") and not machine.lacks("flash_attention")
    return has_kernel and share.shape.takes_flash(machine.dtype_bytes)


def forward_seconds(machine: Machine, share: LayerSizes, tokens: float, pairs: float) -> float:
    """A block of queries meets every key that any of them sees, so masked scores are computed too."""
    seen = pairs / max(1.0, tokens)
    scores = tokens * _within_window(share, seen + min(seen, QUERY_BLOCK / 2))
    moved = _MOVED_BYTES * scores * share.heads / machine.activation_bandwidth
    return moved + 4 * scores * share.query / machine.flops


def peak_bytes(share: LayerSizes, tokens: float, longest: float, backward: bool) -> float:
    """Of one tile, in a micro-batch of `tokens` over all CP ranks whose `longest` sequence has that many."""
    scores = max(min(TILE_SCORES, tokens * longest), QUERY_BLOCK * _within_window(share, longest))
    scores = min(scores, tokens * longest)
    return _HELD_BYTES["backward" if backward else "forward"] * scores * share.heads * share.context_share


def _within_window(share: LayerSizes, keys: float) -> float:
    mixer = share.spec.mixer
    assert isinstance(mixer, Attention)
    return min(keys, mixer.window + QUERY_BLOCK) if mixer.window else keys
