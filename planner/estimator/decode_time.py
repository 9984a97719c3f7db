"""The course of decoding: how many samples run in each step, and so when they end.

Samples are a fluid. They start in their order as the caches make room, and the call lasts until the longest ends,
at the pace of the busiest replica. `jobs.benchmarks.long_tail accuracy` holds this against single samples.
"""

from functools import lru_cache
from math import ceil
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from ..dataflow.graph import CallWorkload
from ..dataflow.lengths import longest_lengths, response_lengths
from ..engines.drafting import DraftSchedule
from ..engines.paging import tokens_per_state
from ..engines.rollouts import Cohorts, cache_demand, piece_size, prompt_footprint
from ..geometry.layout import Layout, Placement
from ..geometry.rank_sizes import RankSizes
from .draft_costs import (
    candidate_lengths,
    choose_lengths,
    drafted_token_seconds,
    drafting_machine,
    schedule_of,
)
from .machine import Machine

WAVES = 6  # into which the samples that must wait for the cache are put
PERSISTENCE = 0.7  # of a replica's lead in load: the busiest in one step is not the busiest in all
CACHE_USE = 0.97  # of a cache for which samples wait
_GRID = np.linspace(0, 1, 33) ** 2
_CONTEXT = 4096.0


class DecodeCourse(NamedTuple):
    """`cohorts` each start `delays` decode steps late. By `steps[i]`, `seconds[i]` have passed.

    A step is one token of each sample, however many of those a round of drafts gives.
    """

    cohorts: Cohorts
    delays: np.ndarray
    steps: np.ndarray
    seconds: np.ndarray
    cache_seconds: float  # of all seconds, those that read the cache
    draft_schedule: DraftSchedule

    def step_at(self, ended_share: float) -> float:
        """When that share of the samples has ended."""
        ends = self.delays + self.cohorts.left
        order = np.argsort(ends)
        ended = self.cohorts.samples[order].cumsum()
        return float(ends[order][min(len(ends) - 1, int(np.searchsorted(ended, ended_share * ended[-1])))])

    def seconds_at(self, step: float) -> float:
        return float(np.interp(step, self.steps, self.seconds))

    def unfinished_at(self, step: float) -> Cohorts:
        samples, groups, drawn, left = self.cohorts
        done = np.clip(step - self.delays, 0, left)
        some = done < left - 1e-6
        return Cohorts(samples[some], groups[some], (drawn + done)[some], (left - done)[some])


def decode_course(
    machine: Machine,
    part: RankSizes,
    work: CallWorkload,
    placement: Placement,
    cohorts: Cohorts,
    replicas: int,
) -> DecodeCourse:
    piece = (
        piece_size(work, placement.layout.dp)
        if placement.queue
        else min(work.group_size, ceil(work.sequences / replicas))
    )
    total = cohorts.samples.sum()
    clump = 1 + (piece - 1) * work.correlation
    lead = PERSISTENCE * _expected_maximum(replicas) * clump**0.5  # in standard deviations of a load
    cohorts, delays, waiting = _in_waves(
        part, work, placement, cohorts, replicas=replicas, piece=piece, lead=lead
    )
    samples, groups, drawn, left = cohorts
    ends = delays + left

    order = np.argsort(-ends)
    last = ends[order][min(len(ends) - 1, int(np.searchsorted(groups[order].cumsum(), 0.01)))]
    steps = last * _GRID
    begin = np.maximum(steps[:-1, None], delays)
    end = np.minimum(steps[1:, None], ends)
    widths = np.diff(steps)
    present = np.maximum(0, end - begin) / widths[:, None]
    alive = np.maximum(1e-9, present @ samples)
    context = work.prompt_tokens + (present * (drawn - delays + (begin + end) / 2)) @ samples / alive
    # Towards the end, it is only likely that any sample is left.
    unfinished = np.clip((ends - steps[:-1, None]) / widths[:, None], 0, 1) @ groups
    running = 1 - (1 - np.minimum(1, unfinished / groups.sum())) ** max(1.0, groups.sum())
    load = alive / np.maximum(running, 1e-9) / replicas
    if not response_lengths(work).fixed:
        spread = lead * np.sqrt(load * np.maximum(0, 1 - alive / total))
        if waiting:  # a full cache allows no more, but a replica that was dealt more work fills it for longer
            lengths = response_lengths(work)
            excess = lead * ((lengths.mean_square / lengths.mean**2 - 1) * 4 * replicas / total) ** 0.5
            full = steps[1:] <= waiting
            spread = np.where(full, 0, spread)
            running = np.where(full, 1 if placement.queue else 1 + excess, running)
        load += spread
    load = np.maximum(1, np.maximum(load, ceil(total / replicas - 1e-6) * (alive > 0.999 * total)))

    batches, plain, per_key, drafts = _chosen_steps(machine, part, placement, load, context)
    cache = widths * running * np.interp(load, batches, per_key) * context
    seconds = widths * running * np.interp(load, batches, plain) + cache
    return DecodeCourse(
        cohorts=cohorts,
        delays=delays,
        steps=steps,
        seconds=np.append(0, seconds.cumsum()),
        cache_seconds=float(cache.sum()),
        draft_schedule=drafts,
    )


def _in_waves(
    part: RankSizes,
    work: CallWorkload,
    placement: Placement,
    cohorts: Cohorts,
    replicas: int,
    piece: int,
    lead: float,
) -> tuple[Cohorts, np.ndarray, float]:
    """Those that the caches can see to their end start at once. The others follow as fast as room is given back."""
    if part.shape.splittable:
        peak, total = cache_demand(cohorts, prompt_footprint(work, piece))
        if part.shape.recurrent:
            each = tokens_per_state(sum(longest_lengths(work)))
            peak = max(peak, each * cohorts.samples.sum())
            total = max(total, each * float(cohorts.samples @ cohorts.left))
    else:  # each holds room for the longest
        each = sum(longest_lengths(work))
        peak = each * cohorts.samples.sum()
        total = each * float(cohorts.samples @ cohorts.left)
    room = (placement.kv_cache_tokens or peak) * replicas
    if (
        placement.kv_cache_tokens and work.slices > 1
    ):  # slices end together, so the fullest cache holds up the step
        room /= 1 + lead * (replicas / cohorts.samples.sum()) ** 0.5
    if peak <= room:
        return cohorts, np.zeros(len(cohorts.left)), 0.0
    late = 1 - room / peak
    waiting = late * total / (room * CACHE_USE)
    shares = np.array([1 - late, *[late / WAVES] * WAVES])[:, None]
    delays = np.append(0, (np.arange(WAVES) + 0.5) / WAVES * waiting)
    samples, groups, drawn, left = cohorts
    waves = Cohorts(
        (shares * samples).ravel(),
        (shares * groups).ravel(),
        np.tile(drawn, WAVES + 1),
        np.tile(left, WAVES + 1),
    )
    return waves, delays.repeat(len(left)), waiting


class _StepPrices(NamedTuple):
    batches: np.ndarray
    plain: np.ndarray  # the seconds of a step with no context
    per_key: np.ndarray  # what each token of context adds
    draft_schedule: DraftSchedule


def _chosen_steps(
    machine: Machine, part: RankSizes, placement: Placement, load: np.ndarray, context: np.ndarray
) -> _StepPrices:
    """Each batch size takes the drafts that suit the contexts which samples have while that many are live."""
    bits = int(load.max()).bit_length()
    machine = drafting_machine(machine, placement.draft_tokens)
    lengths = candidate_lengths(machine, placement.draft_tokens)
    tables = [_step_table(machine, part, placement.layout, bits, drafts) for drafts in lengths]
    if lengths == (0,):
        batches, plain, per_key = tables[0]
        return _StepPrices(batches, plain, per_key, ())
    # Each is [lengths, batch sizes].
    batches, plain, per_key = np.stack(tables, 1)
    nearness = 1 / (0.1 + np.log2(batches[0, :, None] / load) ** 2) ** 2
    contexts = nearness @ context / nearness.sum(1)
    chosen = choose_lengths(plain + per_key * contexts, lengths, batches[0])
    columns = np.arange(len(chosen))
    schedule = schedule_of(batches[0].tolist(), [lengths[row] for row in chosen])
    return _StepPrices(batches[0], plain[chosen, columns], per_key[chosen, columns], schedule)


@lru_cache(maxsize=1 << 13)
def _step_table(machine: Machine, part: RankSizes, layout: Layout, bits: int, drafts: int) -> np.ndarray:
    """The three arrays of `_StepPrices`, for batch sizes that double."""
    rows = [_step_seconds(machine, part, layout, 2**power, drafts) for power in range(bits + 1)]
    return np.array(rows).T


@lru_cache(maxsize=1 << 15)
def _step_seconds(
    machine: Machine, part: RankSizes, layout: Layout, batch: int, drafts: int
) -> tuple[float, float, float]:
    plain = drafted_token_seconds(machine, part, layout, batch, 0.0, drafts)
    long = drafted_token_seconds(machine, part, layout, batch, _CONTEXT, drafts)
    return batch, plain, (long - plain) / _CONTEXT


@lru_cache(maxsize=256)
def _expected_maximum(count: int) -> float:
    """Of that many standard normal numbers (Blom's formula)."""
    return NormalDist().inv_cdf((count - 0.375) / (count + 0.25))
