"""Seconds for one call under one placement, on its slowest rank."""

from dataclasses import replace
from functools import lru_cache
from math import ceil

from ..dataflow.graph import CallKind, CallWorkload
from ..dataflow.lengths import longest_lengths, response_lengths
from ..dataflow.workload import MicroBatchSizes, pack_micro_batches
from ..geometry.layout import Layout, Placement
from ..geometry.rank_sizes import rank_sizes
from ..shapes.model import ModelShape
from .generation_time import generation_seconds
from .machine import Machine
from .pass_time import pipeline_seconds, update_seconds
from .tower_costs import image_seconds

# Assumed: a rank's host copies recorded routes some five times between the device and Ray's object store.
ROUTE_BYTES_PER_SECOND = 1e9


def call_seconds(
    machine: Machine, kind: CallKind, shape: ModelShape, work: CallWorkload, placement: Placement
) -> float:
    """A call's seconds in one step, without dispatch and offload, which depend on the rest of the plan."""
    first_round = _round_seconds(machine, kind, shape, work, placement)
    return first_round + extra_round_seconds(machine, kind, shape, work, placement)


def extra_round_seconds(
    machine: Machine, kind: CallKind, shape: ModelShape, work: CallWorkload, placement: Placement
) -> float:
    """What a call of the step's loop is expected to spend on the rounds after the first."""
    if not work.extra_rounds:
        return 0.0
    few = replace(work, groups=work.extra_groups, helper_seconds=0.0, extra_rounds=0.0)
    return work.extra_rounds * _round_seconds(machine, kind, shape, few, placement)


def _round_seconds(
    machine: Machine, kind: CallKind, shape: ModelShape, work: CallWorkload, placement: Placement
) -> float:
    machine = machine.on(placement.devices, placement.layout.tp)
    host = image_seconds(machine, kind, shape, work, placement)
    if shape.is_tower:
        return work.slowdown * host
    part = rank_sizes(shape, placement.layout, machine.engine.balanced_stages)
    host += machine.serial(work.all_route_bytes / placement.layout.dp / ROUTE_BYTES_PER_SECOND)
    if placement.layout.dp > 1:
        host += machine.serial(work.helper_seconds)
    if kind == "generate":
        return work.slowdown * (generation_seconds(machine, part, work, placement) + host)
    updates = update_count(work) if kind == "train" else 1
    batches = micro_batches(kind, shape, work, placement)
    batches = _allow_for_longest(batches, shape, work, updates, placement.layout)
    if kind == "train":
        seconds = updates * update_seconds(machine, part, batches, placement)
        if work.old_passes and machine.dtype_bytes != 4:
            forward = pipeline_seconds(machine, part, batches, placement, backward=False)
            seconds += min(work.old_passes, updates) * forward
        return work.slowdown * (seconds + host)
    return work.slowdown * (pipeline_seconds(machine, part, batches, placement, backward=False) + host)


def part_seconds(
    machine: Machine,
    kind: CallKind,
    shape: ModelShape,
    work: CallWorkload,
    placement: Placement,
    share: float,
    replicas: int,
) -> float:
    """The passes for a share of an infer call's tokens, or of one mini-batch's, on some of the DP replicas."""
    machine = machine.on(placement.devices, placement.layout.tp)
    part = rank_sizes(shape, placement.layout, machine.engine.balanced_stages)
    updates = update_count(work) if kind == "train" else 1
    groups = share * work.groups / updates
    some = replace(work, groups=max(1, round(groups)), minibatches=1)
    layout = replace(placement.layout, dp=replicas)
    batches = micro_batches(kind, shape, some, replace(placement, layout=layout))
    batches = _allow_for_longest(batches, shape, some, updates=1, layout=layout)
    seconds = pipeline_seconds(machine, part, batches, placement, backward=kind == "train")
    return work.slowdown * seconds * groups / some.groups


def update_count(work: CallWorkload) -> int:
    return max(1, min(work.minibatches, work.sequences))


def rank_sequences(sequences: float, layout: Layout) -> int:
    return max(1, ceil(sequences / layout.dp))


def micro_batches(
    kind: CallKind, shape: ModelShape, work: CallWorkload, placement: Placement
) -> MicroBatchSizes:
    """The micro-batches of one mini-batch of a train call, of an infer call, or of a generate call's prefill."""
    updates = update_count(work) if kind == "train" else 1
    sequences = rank_sequences(work.sequences / updates, placement.layout)
    return pack_micro_batches(
        work, sequences, placement.micro_batch_tokens, responses=kind != "generate", shared=shape.splittable
    )


def _allow_for_longest(
    batches: MicroBatchSizes, shape: ModelShape, work: CallWorkload, updates: int, layout: Layout
) -> MicroBatchSizes:
    """As many mean micro-batches as would take as long as the real ones.

    A sequence is never cut. So the longest keeps its rank busy however many ranks there are, and it sets how long a
    pipeline takes to fill and to drain.
    """
    if layout.dp * layout.pp == 1 or work.response_tokens >= longest_lengths(work)[1]:
        return batches
    tokens = _longest_sequence(work, updates)
    # That many pairs of attention cost the same as a token.
    pairs_per_token = 6 * shape.hidden
    longest = (tokens + tokens**2 / 2 / pairs_per_token) / (batches.tokens + batches.pairs / pairs_per_token)
    # A soft maximum of the mean rank's passes and, among several ranks, those of the longest sequence.
    busiest = longest if layout.dp > 1 else 0.0
    passes = (batches.passes**6 + busiest**6) ** (1 / 6)
    return batches._replace(passes=passes + (layout.pp - 1) * max(0.0, longest - 1))


@lru_cache(maxsize=256)
def _longest_sequence(work: CallWorkload, updates: int) -> float:
    groups = max(1 / work.group_size, work.groups / updates)
    return work.prompt_tokens + response_lengths(work).longest_of(groups)
