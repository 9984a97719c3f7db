"""The scheduler and the block allocator, against a cache that holds (sample or prompt, position) in each slot."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from planner.engines.paging import BLOCK_TOKENS
from rlhf_ray.engines.generation.blocks import BlockAllocator
from rlhf_ray.engines.generation.protocol import GenerationRequest
from rlhf_ray.engines.generation.samples import samples_of
from rlhf_ray.engines.generation.scheduler import BatchScheduler
from rlhf_ray.engines.messages import SamplingParams

STOP, MAX_TOKENS = 0, 512


def play(groups, blocks, lanes=1, seats=1000, sampling=SamplingParams(400, stop_ids=(STOP,))):  # noqa: B008
    """`groups` are (prompt length, response lengths). Gives the scheduler, and the lane and size of each pass."""
    scheduler, lengths = BatchScheduler(BlockAllocator(blocks, seats, MAX_TOKENS), lanes, 256), []
    for prompt, responses in groups:
        ids = range(len(lengths), len(lengths) + len(responses))
        scheduler.add_samples(
            samples_of(GenerationRequest(np.ones(prompt, np.int32), ids, ids, sampling), MAX_TOKENS)
        )
        lengths += responses
    cache, under_way, passes, ended, lane = {}, {}, [], {}, 0
    while scheduler.busy:
        if work := scheduler.schedule_pass(lane):
            for sample in work.samples:
                attend(cache, scheduler.allocator.table[sample.seat], sample, work.prefill)
            under_way[lane] = work
            passes.append((lane, len(work.samples), work.prefill))
        lane = (lane + 1) % lanes
        if work := under_way.pop(lane, None):
            draws = [(len(one.tokens) + 1 < lengths[one.id], 0.0, 0) for one in work.samples]
            tokens = scheduler.finish_pass(lane, work, draws)
            ended |= {t.id: len(s.tokens) for t, s in zip(tokens, work.samples, strict=True) if t.finish}
    assert ended == dict(enumerate(lengths))
    assert scheduler.allocator.free_blocks == blocks
    return scheduler, passes


def attend(cache, table, sample, prefill):
    def slot(position):
        assert table[position // BLOCK_TOKENS] > 0
        return table[position // BLOCK_TOKENS], position % BLOCK_TOKENS

    def content(position):
        return sample.prompt if position < len(sample.prompt.tokens) else sample, position

    for position in range(0 if prefill else sample.length - 1, sample.length):
        cache[slot(position)] = content(position)
    assert all(cache[slot(position)] == content(position) for position in range(0, sample.length, 7))


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(
    st.lists(
        st.tuples(st.integers(1, 100), st.lists(st.integers(1, 150), min_size=1, max_size=5)), max_size=5
    ),
    st.integers(32, 60),
    st.integers(1, 3),
    st.integers(1, 12),
)
def test_every_sample_ends_and_reads_only_its_own_keys(groups, blocks, lanes, seats):
    _, passes = play(groups, blocks, lanes, seats)
    assert all(size <= seats for _, size, _ in passes)


def test_a_group_shares_its_prompt():
    _, passes = play([(320, [10] * 8)], blocks=20 + 8, sampling=SamplingParams(10))
    assert passes == [(0, 8, True)] + [(0, 8, False)] * 9


def test_lengths_that_are_known_cause_no_preemption():
    scheduler, passes = play(
        [(16, [200] * 2)] * 3, blocks=60, sampling=SamplingParams(200, 200, stop_ids=(STOP,))
    )
    assert scheduler.preemptions == 0
    assert {size for _, size, _ in passes} == {4, 2}


def test_a_long_tail_runs_many_more_samples_than_the_worst_case_would_allow():
    random = np.random.default_rng(0)
    groups = [(40, np.minimum(400, 1 + random.exponential(50, 8).astype(int)).tolist()) for _ in range(16)]
    _, passes = play(groups, blocks=128 * 440 // BLOCK_TOKENS // 10)  # room for 12 of the longest
    assert len(passes) < sum(sum(lengths) for _, lengths in groups) / 12 / 1.3


@pytest.mark.parametrize("blocks", [90, 1000])
def test_lanes_get_equal_parts(blocks):
    _, passes = play([(16, [60] * 2)] * 18, blocks, lanes=3, sampling=SamplingParams(60))
    rows = [sum(size for lane, size, _ in passes if lane == number) for number in range(3)]
    assert max(rows) <= sum(rows) / 3 * (
        1 if blocks == 1000 else 4 / 3
    )  # 90 blocks hold 10 groups, not 9 or 12
