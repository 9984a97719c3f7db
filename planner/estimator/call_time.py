"""Seconds for one call under one placement, on its slowest rank."""

from functools import lru_cache
from math import ceil, inf

from ..dataflow.graph import CallKind, CallWorkload
from ..dataflow.workload import MicroBatchSizes, length_distribution, longest_lengths, pack_micro_batches
from ..engines.paging import concurrent_samples
from ..geometry.layout import Layout, Placement
from ..geometry.rank_sizes import RankSizes, rank_sizes
from ..shapes.model import ModelShape
from .machine import Machine
from .pass_time import pipeline_seconds, token_seconds, update_seconds


def call_seconds(
    machine: Machine, kind: CallKind, shape: ModelShape, work: CallWorkload, at: Placement
) -> float:
    """Without dispatch and offload, which depend on the rest of the plan."""
    return work.slowdown * _call_seconds(machine, kind, shape, work, at)


def _call_seconds(
    machine: Machine, kind: CallKind, shape: ModelShape, work: CallWorkload, at: Placement
) -> float:
    layout = at.layout
    machine = machine.on(at.devices, layout.tp)
    part = rank_sizes(shape, layout.tp, layout.pp, machine.engine.balanced_stages)
    batches = micro_batches(kind, shape, work, at)
    if kind == "train":
        return update_count(work) * update_seconds(machine, part, batches, at)
    forward = pipeline_seconds(machine, part, batches, at, backward=False)
    if kind == "infer":
        return forward
    sequences = rank_sequences(work.sequences, layout)
    running = concurrent_samples(shape, work, sequences, at.kv_cache_tokens)
    return forward + _decode_seconds(machine, part, work, layout, running)


def update_count(work: CallWorkload) -> int:
    return max(1, min(work.minibatches, work.sequences))


def rank_sequences(sequences: float, layout: Layout) -> int:
    return max(1, ceil(sequences / layout.dp))


def micro_batches(kind: CallKind, shape: ModelShape, work: CallWorkload, at: Placement) -> MicroBatchSizes:
    """Those of one mini-batch of a train call, of an infer call, or of a generate call's prefill."""
    sequences = rank_sequences(work.sequences / (update_count(work) if kind == "train" else 1), at.layout)
    return pack_micro_batches(
        work, sequences, at.micro_batch_tokens, responses=kind != "generate", shared=shape.splittable
    )


@lru_cache(maxsize=1 << 16)
def _decode_seconds(
    machine: Machine, part: RankSizes, work: CallWorkload, layout: Layout, slots: int
) -> float:
    """Slots are refilled while sequences wait. Then the batch drains, until the longest response ends."""
    limit = longest_lengths(work)[1]
    if limit <= 1:  # prefill gives the first token
        return 0.0
    sequences = rank_sequences(work.sequences, layout)
    spread = length_distribution(work.response_tokens, limit)
    prompt, mean = work.prompt_tokens, max(work.response_tokens, 1.0)
    # Responses of one length go in whole waves, and mixed lengths keep every slot busy.
    cut = spread.surviving(limit)
    waves = cut * ceil(sequences / slots) + (1 - cut) * sequences / slots
    batch = sequences / waves
    age = mean * (1 - cut / 2)
    seconds = (waves - 1) * mean * token_seconds(machine, part, layout, batch, prompt + age)

    steps = spread.longest_of(batch * min(layout.dp, max(1, work.sequences)))
    slices = 1 if spread.scale == inf else 6
    for index in range(slices):
        length = (index + 0.5) * steps / slices
        alive = max(1.0, batch * spread.surviving(length))
        seconds += (steps - 1) / slices * token_seconds(machine, part, layout, alive, prompt + length)
    return seconds
