"""What speculative decoding costs in time and in memory, and so how many drafts pay at each batch size."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from math import log2

import numpy as np

from ..dataflow.drafter import Drafter
from ..engines.drafting import (
    DRAFT_LENGTHS,
    MAX_DRAFTED_ROWS,
    DraftSchedule,
    DraftTally,
    PassTotals,
    tokens_per_round,
)
from ..geometry.layout import Layout
from ..geometry.rank_sizes import LayerSizes, RankSizes, rank_sizes
from .layer_time import decode_layer_seconds, draw_seconds
from .machine import Machine
from .pass_time import token_seconds

# A round with a head takes that many times its ideal cost. It is fitted to the gains of whole steps that NeMo-RL's
# authors report (arXiv 2604.26779), and assumed for a small model on a GPU and for suffixes on vLLM too.
ROUND_OVERHEAD = 1.4
# The host's time to find one sample's drafts among suffixes, as `jobs.benchmarks.speculation` measures it.
SUFFIX_SECONDS = 1e-4
# Drafts must save this share of the time, since their price is less sure than a plain step's.
LEAST_SAVING = 0.05

# A length is not tried if its last draft would be accepted less often than this.
_LEAST_CHANCE = 0.04
# The length that suits a batch size serves up to that many times as many samples.
_REACH = 2**0.5
# That a run must have timed, with drafts and without, before their ratio counts.
_LEAST_PASSES = 8
_COST_RATIO_LIMITS = (0.1, 20.0)


def drafting_machine(machine: Machine, pinned: int | None) -> Machine:
    """A call that is to have no drafts loads no drafter."""
    return _without_drafter(machine) if pinned == 0 and machine.drafter else machine


def candidate_lengths(machine: Machine, pinned: int | None) -> tuple[int, ...]:
    """The drafts of a sample among which a round may choose. The first is the one to beat."""
    if machine.drafter is None:
        return (0,)
    if pinned is not None:
        return (pinned,)
    acceptance = machine.drafter.acceptance
    return (0, *(length for length in DRAFT_LENGTHS if acceptance**length >= _LEAST_CHANCE))


def choose_lengths(seconds: np.ndarray, lengths: Sequence[int], batches: np.ndarray) -> np.ndarray:
    """For each column of `seconds` [lengths, batches], the row to take."""
    rows = np.outer(np.add(lengths, 1), np.floor(batches * _REACH))
    is_allowed = rows <= MAX_DRAFTED_ROWS
    is_allowed[0] = True
    seconds = np.where(is_allowed, seconds, np.inf)
    pays = seconds.min(0) < (1 - LEAST_SAVING) * seconds[0]
    return np.where(pays, seconds.argmin(0), 0)


def schedule_of(batches: Sequence[float], lengths: Sequence[int]) -> DraftSchedule:
    """From the lengths at batch sizes that double. Each serves the sizes that are nearest to it."""
    schedule: list[tuple[int, int]] = []
    for batch, length in zip(batches, lengths, strict=True):
        if schedule and schedule[-1][1] == length:
            schedule.pop()
        schedule.append((int(batch * _REACH), int(length)))
    if not schedule[-1][1]:
        schedule.pop()
    return tuple(schedule)


def drafted_token_seconds(
    machine: Machine, part: RankSizes, layout: Layout, sequences: float, context: float, drafts: int
) -> float:
    """As `token_seconds`, in rounds of that many drafts."""
    plain = _plain_seconds(machine, part, layout, sequences, context)
    drafter = machine.drafter
    if drafter is None:
        return plain
    if not drafts:
        # vLLM runs a drafter in every pass, to keep its cache.
        return (
            plain
            if machine.is_builtin
            else plain + _drafting_seconds(machine, part, layout, sequences, context)
        )
    added = round_seconds(machine, part, layout, sequences, context, drafts) - plain
    return (plain + _cost_ratio(drafter, sequences) * added) / tokens_per_round(drafter.acceptance, drafts)


def best_token_seconds(
    machine: Machine, part: RankSizes, layout: Layout, sequences: float, context: float, pinned: int | None
) -> float:
    """As `token_seconds`, with the drafts that suit this batch."""
    machine = drafting_machine(machine, pinned)
    lengths = candidate_lengths(machine, pinned)
    seconds = [drafted_token_seconds(machine, part, layout, sequences, context, drafts) for drafts in lengths]
    if len(lengths) == 1:
        return seconds[0]
    (chosen,) = choose_lengths(np.array(seconds)[:, None], lengths, np.array([sequences]))
    return seconds[chosen]


def round_seconds(
    machine: Machine, part: RankSizes, layout: Layout, sequences: float, context: float, drafts: float
) -> float:
    """Drafting that many tokens of each sequence, and checking them. No run's measurements are in it."""
    drafter = machine.drafter
    assert drafter
    checking = token_seconds(machine, part, layout, sequences, context, drafts=drafts)
    if drafter.kind == "suffix":
        # The built-in engine's round is a larger decode step and no more.
        return (checking + machine.serial(sequences * SUFFIX_SECONDS)) * (
            1.0 if machine.is_builtin else ROUND_OVERHEAD
        )
    drafting = _drafting_seconds(machine, part, layout, sequences, context)
    return (checking + drafts * drafting) * (ROUND_OVERHEAD if machine.gpu else 1.0)


def drafter_weight_bytes(machine: Machine, part: RankSizes, pinned: int | None) -> float:
    """On the rank that drafts. A head has a layer, a projection into it, and may have its own output layer."""
    drafter = machine.drafter
    if drafter is None or drafter.kind == "suffix" or pinned == 0:
        return 0.0
    if drafter.shape:
        small = rank_sizes(drafter.shape, _small_model_layout(machine, part.tp))
        return small.stages[0].weights * machine.dtype_bytes
    elements = _head_layer(part).weights + 3 * part.shape.hidden**2 + part.embedding
    return elements * machine.dtype_bytes


def drafter_cache_bytes(machine: Machine, part: RankSizes, pinned: int | None) -> float:
    """For each token of the cache, on the rank that drafts."""
    drafter = machine.drafter
    if drafter is None or drafter.kind == "suffix" or pinned == 0:
        return 0.0
    if drafter.shape:
        small = rank_sizes(drafter.shape, _small_model_layout(machine, part.tp))
        return small.stages[0].cached * machine.cache_dtype_bytes
    return _head_layer(part).cached * machine.cache_dtype_bytes


def draft_logit_bytes(machine: Machine, vocab: int, samples: int, pinned: int | None) -> float:
    """On a GPU, vLLM keeps its drafter's float32 logits for every draft of as many samples as it can run."""
    if machine.is_builtin or machine.drafter is None or machine.drafter.kind == "suffix":
        return 0.0
    return 4 * samples * max(candidate_lengths(machine, pinned)) * vocab


def measured_cost_ratios(
    machine: Machine, part: RankSizes, layout: Layout, tally: DraftTally
) -> tuple[tuple[float, float], ...]:
    """A drafter's `cost_ratios`, from passes with and without drafts at like batch sizes.

    The passes without tell how far off the estimator is at that size, whatever the drafts do.
    """
    ratios = []
    for (size, has_drafts), drafted in sorted(tally.totals.items()):
        plain = tally.totals.get((size, False), PassTotals())
        if not has_drafts or min(plain.passes, drafted.passes) < _LEAST_PASSES:
            continue
        slowdown = plain.seconds / plain.passes / token_seconds(machine, part, layout, *_mean_load(plain))
        rows, context = _mean_load(drafted)
        without = token_seconds(machine, part, layout, rows, context)
        estimated = round_seconds(machine, part, layout, rows, context, drafted.drafts / drafted.rows)
        measured = drafted.seconds / drafted.passes / slowdown
        ratio = np.clip((measured - without) / (estimated - without), *_COST_RATIO_LIMITS)
        ratios.append((rows, float(ratio)))
    return tuple(ratios)


@lru_cache(maxsize=64)
def _without_drafter(machine: Machine) -> Machine:
    return replace(machine, drafter=None)


_plain_seconds = lru_cache(maxsize=1 << 14)(token_seconds)


def _drafting_seconds(
    machine: Machine, part: RankSizes, layout: Layout, sequences: float, context: float
) -> float:
    """One pass of a head or a small model."""
    drafter = machine.drafter
    assert drafter
    if drafter.kind == "suffix":
        return 0.0
    if drafter.shape:
        own_layout = _small_model_layout(machine, layout.tp)
        return _plain_seconds(machine, rank_sizes(drafter.shape, own_layout), own_layout, sequences, context)
    layer = decode_layer_seconds(machine, _head_layer(part), sequences, context)
    return layer + draw_seconds(machine, part, sequences)


def _mean_load(totals: PassTotals) -> tuple[float, float]:
    """The samples of a pass, and the tokens of a sample."""
    return totals.rows / totals.passes, totals.context_tokens / totals.rows


def _cost_ratio(drafter: Drafter, sequences: float) -> float:
    if not drafter.cost_ratios:
        return 1.0
    rows, ratios = zip(*drafter.cost_ratios, strict=True)
    return float(np.interp(log2(sequences), np.log2(rows), ratios))


def _small_model_layout(machine: Machine, tp: int) -> Layout:
    """vLLM splits it as it does the target. The built-in engine runs it on a replica's first rank."""
    return Layout() if machine.is_builtin else Layout(tp=tp)


def _head_layer(part: RankSizes) -> LayerSizes:
    """A head is priced as the model's largest layer with a cache."""
    return max(part.layers, key=lambda layer: (layer.cached > 0, layer.weights))
