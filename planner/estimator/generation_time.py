"""Seconds for a generate call: as a whole, chunk by chunk, and what bounds it."""

from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from math import ceil, hypot
from typing import NamedTuple

import numpy as np

from ..dataflow.graph import CallWorkload
from ..dataflow.lengths import longest_lengths, response_lengths
from ..dataflow.streaming import finished_share, released_share, stragglers_share
from ..dataflow.workload import MicroBatchSizes, pack_micro_batches
from ..engines.drafting import DraftSchedule
from ..engines.rollouts import (
    UNLIMITED,
    Cohorts,
    concurrent_samples,
    piece_size,
    replica_samples,
    step_cohorts,
)
from ..geometry.layout import Placement
from ..geometry.rank_sizes import RankSizes, rank_sizes
from ..plan import GenerationBound
from ..shapes.model import ModelShape
from .decode_time import DecodeCourse, decode_course
from .draft_costs import best_token_seconds
from .join_time import count_joins, join_seconds
from .layer_time import has_graphs
from .machine import Machine
from .pass_time import pipeline_seconds


class GenerationChunks(NamedTuple):
    """The time and the yield of each chunk of a generate call."""

    seconds: list[float]
    token_shares: list[float]  # of the round's tokens, in the whole groups of each chunk


def generation_seconds(machine: Machine, part: RankSizes, work: CallWorkload, placement: Placement) -> float:
    """The seconds of a whole generate call without a tail."""
    seconds = _one_turn_seconds(machine, part, work, placement)
    return _with_turns(machine, part, work, placement, seconds).seconds if work.episodes else seconds


class _EpisodeTime(NamedTuple):
    seconds: float
    waiting: float  # of those, what the tools add


def _with_turns(
    machine: Machine, part: RankSizes, work: CallWorkload, placement: Placement, one_turn: float
) -> _EpisodeTime:
    """The time of episodes, given `one_turn`, which would sample the observations too. They are prefilled instead.

    The longest episode's decoding and its waits come one after the other. The rest of the work can fill those waits.
    """
    episodes = work.episodes
    assert episodes
    share = episodes.sampled_share
    prefill = _prefill_seconds(machine, part, work, placement)
    decoding = share * (one_turn - prefill)
    context = work.prompt_tokens + work.response_tokens / 2
    observed = work.sequences * work.response_tokens * (1 - share) / placement.layout.dp
    if not part.shape.splittable or part.shape.recurrent:
        # It keeps no cache between turns.
        observed += work.sequences * (episodes.turns - 1) * context / placement.layout.dp
    longest = share * response_lengths(work).longest_of(work.groups) / work.slices
    alone = float(
        longest * best_token_seconds(machine, part, placement.layout, 1, context, placement.draft_tokens)
    )
    if machine.builtin_gpu and has_graphs(machine, part.shape, placement.layout):
        course = _course(machine, part, work, placement)
        joins = count_joins(work, placement, course)
        tokens = observed / max(1.0, joins.passes)
        joining = max(1.0, joins.passes) * join_seconds(machine, part, placement, joins.rows, tokens, context)
        busy = prefill + decoding * (1 + joins.waiting_share) + joining
    else:
        passes = max(1.0, observed / placement.micro_batch_tokens)
        tokens = max(1.0, observed / passes)
        sizes = MicroBatchSizes(
            passes=passes,
            tokens=tokens,
            scored=1.0,
            pairs=observed * context / passes,
            peak_tokens=0.0,
            repeated=0.0,
        )
        busy = prefill + decoding + pipeline_seconds(machine, part, sizes, placement, backward=False)
    alone = min(busy, alone)
    queued = work.sequences * episodes.mean_wait_seconds / (episodes.concurrency or work.sequences)
    seconds = alone + hypot(busy - alone, max(episodes.longest_wait_seconds / work.slices, queued))
    return _EpisodeTime(seconds, seconds - busy)


def _one_turn_seconds(machine: Machine, part: RankSizes, work: CallWorkload, placement: Placement) -> float:
    prefill = _prefill_seconds(machine, part, work, placement)
    if work.slices == 1 and response_lengths(work).tokens[0] >= longest_lengths(work)[1]:
        return prefill + _wave_seconds(machine, part, work, _decoding_options(placement))
    course = _course(machine, part, work, placement)
    return prefill + float(course.seconds[-1])


def generation_chunks(
    machine: Machine, shape: ModelShape, work: CallWorkload, placement: Placement, chunks: int
) -> GenerationChunks:
    machine, part = _on_mesh(machine, shape, placement)
    whole = _one_turn_seconds(machine, part, work, placement)
    scale = work.slowdown
    if work.episodes:
        scale *= generation_seconds(machine, part, work, placement) / whole
    course = _course(machine, part, work, placement)
    prefill = max(0.0, whole - float(course.seconds[-1]))
    if not placement.tail_replicas:
        steps = [course.step_at(finished_share(chunk, chunks)) for chunk in range(chunks - 1)]
        ends = [*(min(whole, prefill + course.seconds_at(step)) for step in steps), whole]
    else:
        ended = [stragglers_share(chunk, chunks) for chunk in range(chunks)]
        steps = [course.step_at(1 - placement.tail_share * (1 - share)) for share in ended[:-1]]
        ends = [prefill + course.seconds_at(steps[0])] * chunks
        stragglers = course.unfinished_at(steps[0])
        if stragglers.samples.sum() > 0.01:
            tail = decode_course(machine, part, work, placement, stragglers, placement.tail_replicas)
            start = ends[0] + _resume_seconds(
                machine, part, work, placement, stragglers, placement.tail_replicas
            )
            ends = [start + tail.seconds_at(tail.step_at(share)) if share else ends[0] for share in ended]
    shares = _token_shares(work, course, steps, has_tail=placement.tail_replicas > 0)
    return GenerationChunks([scale * (end - start) for start, end in pairwise([0.0, *ends])], shares)


def generation_bound(
    machine: Machine, shape: ModelShape, work: CallWorkload, placement: Placement
) -> GenerationBound:
    """The limit on decoding whose removal would save the most."""
    machine, part = _on_mesh(machine, shape, placement)
    course = _course(machine, part, work, placement)
    roomy = _course(machine, part, work, replace(placement, kv_cache_tokens=None))
    cohorts = step_cohorts(work)
    longest = min(cohorts.left.max(), response_lengths(work).longest_of(work.groups))
    alone = float(
        longest * best_token_seconds(machine, part, placement.layout, 1, 0.0, placement.draft_tokens)
    )
    others = float(roomy.seconds[-1]) - roomy.cache_seconds
    weights = alone if response_lengths(work).fixed else 0.0  # no sample is longer than another
    parts = {
        "cache size": float(course.seconds[-1] - roomy.seconds[-1]),
        "cache bandwidth": roomy.cache_seconds,
        "longest sample": alone - weights,
        "weights": weights,
        "arithmetic": others - alone,
    }
    if work.episodes:
        one_turn = _one_turn_seconds(machine, part, work, placement)
        seconds, waiting = _with_turns(machine, part, work, placement, one_turn)
        busy = 1 - waiting / seconds
        parts = {name: each * busy for name, each in parts.items()}
        parts["tools"] = (1 - busy) * float(course.seconds[-1])
    name = max(parts, key=parts.__getitem__)
    return GenerationBound(name, min(1.0, parts[name] / float(course.seconds[-1])))


def draft_schedule(
    machine: Machine, shape: ModelShape, work: CallWorkload, placement: Placement
) -> DraftSchedule:
    """The drafts that the call's price counts on."""
    if placement.draft_tokens:
        return ((UNLIMITED, placement.draft_tokens),)
    machine, part = _on_mesh(machine, shape, placement)
    return _course(machine, part, work, placement).draft_schedule


def _on_mesh(machine: Machine, shape: ModelShape, placement: Placement) -> tuple[Machine, RankSizes]:
    machine = machine.on(placement.devices, placement.layout.tp)
    return machine, rank_sizes(shape, placement.layout, machine.engine.balanced_stages)


def _decoding_options(placement: Placement) -> Placement:
    """With only what decoding depends on, so that placements which differ otherwise share its price."""
    return Placement(
        range(placement.layout.size),
        placement.layout,
        kv_cache_tokens=placement.kv_cache_tokens,
        queue=placement.queue,
        draft_tokens=placement.draft_tokens,
    )


def _course(machine: Machine, part: RankSizes, work: CallWorkload, placement: Placement) -> DecodeCourse:
    return _cached_course(machine, part, work, _decoding_options(placement))


@lru_cache(maxsize=1 << 13)
def _cached_course(
    machine: Machine, part: RankSizes, work: CallWorkload, placement: Placement
) -> DecodeCourse:
    return decode_course(machine, part, work, placement, step_cohorts(work), placement.layout.dp)


def _token_shares(
    work: CallWorkload, course: DecodeCourse, steps: list[float], has_tail: bool
) -> list[float]:
    """Each chunk's share of the tokens. `steps` are the decode steps at which all chunks but the last end."""
    shares: list[float] = []
    for chunk, step in enumerate(steps):
        ready = _complete_share(work, course, step) - sum(shares)
        shares.append(ready * released_share(chunk, len(steps) + 1) if has_tail else ready)
    return [*shares, max(0.0, 1 - sum(shares))]


def _complete_share(work: CallWorkload, course: DecodeCourse, step: float) -> float:
    """Of the tokens of the groups that a round completes, those that are complete by that decode step."""
    if work.slices > 1:
        # A group's last sample may end anywhere in its slice.
        return min(1.0, step / float(course.steps[-1]))
    lengths = response_lengths(work)
    samples = course.cohorts.samples
    complete = np.append(0, lengths.complete_shares(work.prompt_tokens))
    reached = np.searchsorted(lengths.tokens, step - course.delays + 1e-6)
    return float(complete[reached] @ samples / samples.sum())


def _prefill_seconds(machine: Machine, part: RankSizes, work: CallWorkload, placement: Placement) -> float:
    dp = placement.layout.dp
    seconds = 0.0
    if work.slices > 1:
        seconds = _resume_seconds(machine, part, work, placement, step_cohorts(work), dp)
    if placement.queue:
        piece = piece_size(work, dp)
        if piece < work.group_size:
            work = replace(work, groups=work.sequences // piece, group_size=piece)
    batches = pack_micro_batches(
        work,
        max(1, ceil(work.sequences / dp)),
        placement.micro_batch_tokens,
        responses=False,
        shared=part.shape.splittable,
    )
    return seconds + pipeline_seconds(machine, part, batches, placement, backward=False)


def _resume_seconds(
    machine: Machine,
    part: RankSizes,
    work: CallWorkload,
    placement: Placement,
    cohorts: Cohorts,
    replicas: int,
) -> float:
    """The prefill of the samples that have tokens already."""
    samples = np.where(cohorts.drawn > 0, cohorts.samples, 0.0)
    lengths = work.prompt_tokens + cohorts.drawn
    tokens = float(samples @ lengths) / replicas
    pairs = float(samples @ lengths**2) / 2 / replicas
    if tokens < 1:
        return 0.0
    passes = max(1.0, tokens / max(placement.micro_batch_tokens, 2 * pairs / tokens))
    sizes = MicroBatchSizes(
        passes=passes, tokens=tokens / passes, scored=1.0, pairs=pairs / passes, peak_tokens=0.0, repeated=0.0
    )
    return pipeline_seconds(machine, part, sizes, placement, backward=False)


@lru_cache(maxsize=1 << 16)
def _wave_seconds(machine: Machine, part: RankSizes, work: CallWorkload, placement: Placement) -> float:
    """Responses of one length go in whole waves. Prefill gives the first token."""
    layout = placement.layout
    sequences = replica_samples(work, layout.dp)
    limit = longest_lengths(work)[1]
    waves = ceil(sequences / concurrent_samples(part.shape, work, sequences, placement.kv_cache_tokens))
    context = work.prompt_tokens + limit / 2
    step = best_token_seconds(machine, part, layout, sequences / waves, context, placement.draft_tokens)
    return (waves * limit - 1) * step if limit > 1 else 0.0
