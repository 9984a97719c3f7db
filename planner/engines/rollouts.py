"""How the samples of a generate call are shared out, and cut. The runtime follows these rules, and the estimator
prices them."""

from functools import lru_cache
from math import ceil
from typing import NamedTuple

import numpy as np

from ..dataflow.graph import CallWorkload
from ..dataflow.lengths import longest_lengths, response_lengths
from ..geometry.layout import Placement
from ..shapes.model import ModelShape
from .paging import BLOCK_TOKENS, tokens_per_state, worst_case_tokens

PROMPTS_PER_PIECE = (
    20  # a piece's responses have this many times its prompt's tokens, so a copy of it is cheap
)
PIECES_PER_REPLICA = 4  # or more, unless they divide evenly
OVERBOOKING = 1.1  # a few samples too many only wait in their replica, while too few leave its cache idle
VLLM_SEQUENCES = 256  # that may always decode at once; their logits fit in what is set aside for its process


class Cohorts(NamedTuple):
    """Samples that are alike, one entry for each kind. Counts are means, and so need not be whole."""

    samples: np.ndarray
    groups: np.ndarray  # whose last unfinished sample is of this kind
    drawn: np.ndarray  # tokens that each has already
    left: np.ndarray  # tokens that each draws now


class QueueSizes(NamedTuple):
    """In samples."""

    piece: int  # of one group, that a replica takes together
    first: int  # that a replica starts with: as many as its cache can see to their end
    refill: int  # it takes more whenever it has fewer unfinished


UNLIMITED = 2**31 - 1
SINGLY = QueueSizes(1, UNLIMITED, 0)  # a second round deals out its few samples one by one


def first_round_sizes(work: CallWorkload, shape: ModelShape, at: Placement) -> QueueSizes | None:
    """None if all samples are dealt out in advance, in whole groups."""
    if not at.queue:
        return None
    # Lengths that are only assumed to reach the limit would leave most of a cache idle.
    if at.kv_cache_tokens and shape.splittable and not response_lengths(work).fixed:
        return queue_sizes(work, at.layout.dp, at.kv_cache_tokens)
    return QueueSizes(piece_size(work, at.layout.dp), UNLIMITED, 0)


def slice_tokens(longest: float, slices: int) -> int:
    """With partial rollouts, the most that a sample draws in a step that is not its last."""
    return max(1, ceil(longest / slices))


@lru_cache(maxsize=256)
def step_cohorts(work: CallWorkload) -> Cohorts:
    """What a step draws. With partial rollouts that is one slice of each of several steps' samples."""
    lengths = response_lengths(work)
    samples, groups = work.sequences * lengths.shares, work.groups * lengths.longest_shares
    size = slice_tokens(lengths.longest_of(work.groups), work.slices)
    drawn = size * np.arange(work.slices, dtype=float)[:, None] + np.zeros_like(lengths.tokens)
    left = lengths.tokens - drawn
    left[:-1] = np.minimum(size, left[:-1])
    some = left > 0
    return Cohorts(*(np.broadcast_to(each, left.shape)[some] for each in (samples, groups, drawn, left)))


def piece_size(work: CallWorkload, replicas: int) -> int:
    """Smaller pieces spread a group's long samples over more replicas, each of which computes its prompt."""
    if replicas == 1:
        return work.group_size
    fixed = response_lengths(work).fixed
    worth = (
        work.group_size if fixed else PROMPTS_PER_PIECE * work.prompt_tokens / max(1.0, work.response_tokens)
    )
    sizes = [size for size in range(1, work.group_size + 1) if work.group_size % size == 0]
    sizes = [size for size in sizes if size < worth] + [size for size in sizes if size >= worth][:1]
    for size in reversed(sizes):
        pieces = work.sequences // size
        if pieces % replicas == 0 or pieces >= (32 if fixed else PIECES_PER_REPLICA) * replicas:
            return size
    return 1


def prompt_footprint(work: CallWorkload, piece: int) -> float:
    """A running sample's part of the cache before its first token."""
    shared = work.prompt_tokens // BLOCK_TOKENS * BLOCK_TOKENS
    # A prompt stays until the last of its piece ends, so on average it is shared by fewer than all.
    lengths = response_lengths(work)
    apart = 0.0 if lengths.fixed else (1 - lengths.correlation) ** 0.5
    sharers = piece / (1 + apart * sum(1 / n for n in range(2, piece + 1)))
    return shared / sharers + work.prompt_tokens - shared + BLOCK_TOKENS / 2


def cache_demand(cohorts: Cohorts, prompt: float) -> tuple[float, float]:
    """The most tokens that they hold at once if all start together, and the sum over their decode steps."""
    samples, start, left = cohorts.samples, prompt + cohorts.drawn, cohorts.left
    order = np.argsort(-left)
    peak = (samples * start)[order].cumsum() + samples[order].cumsum() * left[order]
    return float(peak.max()), float(samples @ (left * (start + left / 2)))


@lru_cache(maxsize=1 << 12)
def queue_sizes(work: CallWorkload, replicas: int, cache_tokens: int) -> QueueSizes:
    piece, cohorts = piece_size(work, replicas), step_cohorts(work)
    peak, total = cache_demand(cohorts, prompt_footprint(work, piece))
    first = max(piece, int(cache_tokens / peak * cohorts.samples.sum() + 1e-6))
    steady = ceil(OVERBOOKING * cache_tokens / total * (cohorts.samples @ cohorts.left))
    return QueueSizes(piece, first, max(piece, min(first, steady)))


def concurrent_samples(
    shape: ModelShape, work: CallWorkload, sequences: int, cache_tokens: int | None
) -> int:
    """The most of a rank's sequences that decode at once. A stock model's each hold room for their longest."""
    if cache_tokens is None or cache_tokens >= worst_case_tokens(shape, work, sequences):
        return sequences
    if shape.recurrent:
        sequences = min(sequences, max(1, cache_tokens // tokens_per_state(sum(longest_lengths(work)))))
    if shape.splittable and (work.slices > 1 or not response_lengths(work).fixed):
        return min(sequences, queue_sizes(work, 1, cache_tokens).first)
    each = worst_case_tokens(shape, work, work.group_size) / work.group_size
    return max(1, min(sequences, int(cache_tokens / each)))


def replica_samples(work: CallWorkload, replicas: int) -> int:
    """A replica's share of the samples that a step draws on."""
    return max(1, ceil((work.sequences if work.slices == 1 else step_cohorts(work).samples.sum()) / replicas))


def vllm_sequences(shape: ModelShape, work: CallWorkload, at: Placement, may_stop_early: bool = True) -> int:
    """The most samples that a replica on vLLM is started to decode at once."""
    # With partial rollouts the count changes from step to step.
    headroom = 2 if work.slices > 1 else 1
    most = replica_samples(work, at.layout.dp) * headroom
    if at.tail_replicas:
        stragglers = at.tail_share * replica_samples(work, 1) * headroom
        most = max(most, ceil(stragglers / at.tail_replicas))
    fitting = concurrent_samples(shape, work, most, at.kv_cache_tokens)
    # Responses may be far shorter than the plan assumed, and vLLM preempts if they are not.
    return max(fitting, min(VLLM_SEQUENCES, most)) if may_stop_early else fitting
