"""The batch policy, on lengths and ties alone."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jobs.benchmarks.made_up_stream import MadeUpGroup, MadeUpStream
from planner.dataflow.graph import Selection
from planner.dataflow.selection import _drawn_rows
from rlhf_ray.buffer.policy import BatchPolicy

LENGTHS = {
    "heavy tail": lambda rng, row: int(rng.lognormal(5, 1)),
    "all at the limit": lambda rng, row: 900,
    "empty": lambda rng, row: 0,
    "sudden growth": lambda rng, row: 5000 if row // 150 % 2 else int(rng.integers(1, 20)),
}


def stream_of(policy, name="heavy tail", tied=0.0, seed=0):
    """Whether a row is tied does not change when it begins again."""
    rng = np.random.default_rng(seed)
    ties = rng.random(10**5) < tied
    return MadeUpStream(policy, lambda row: MadeUpGroup([LENGTHS[name](rng, row)], ties[row])), ties


def to_the_end(stream, end):
    steps = []
    while stream.state.consumed < end:
        steps.append(stream.take_step(len(steps) + 1))
    return steps


@pytest.mark.parametrize("name", LENGTHS)
@pytest.mark.parametrize("batch_size, carry", [(1, 1), (7, 1), (16, 4), (32, 9)])
def test_every_row_is_trained_once_in_full_batches_and_in_time(name, batch_size, carry):
    steps = to_the_end(stream_of(BatchPolicy(batch_size, carry, end=1000), name)[0], 1000)
    assert sorted(row for step in steps for row in step.ages) == list(range(1000))
    assert {len(step.ages) for step in steps[:-1]} == {batch_size}
    assert max(max(step.ages.values()) for step in steps) <= carry
    assert not any(step.returned for step in steps)


@pytest.mark.parametrize("name", LENGTHS)
@pytest.mark.parametrize("tied", [0.1, 0.5, 0.8])
@pytest.mark.parametrize("batch_size, carry", [(1, 1), (7, 0), (7, 1), (16, 4)])
def test_with_a_filter_every_row_is_trained_or_dropped_once(name, tied, batch_size, carry):
    stream, ties = stream_of(BatchPolicy(batch_size, carry, max_batches=1000, end=600), name, tied)
    steps = to_the_end(stream, 600)
    trained = [row for step in steps for row in step.ages]
    dropped = [row for step in steps for row in step.dropped]
    assert not ties[trained].any() and ties[dropped].all()
    assert len(set(trained + dropped)) == len(trained + dropped) == stream.state.consumed
    assert set(range(600)) <= set(trained + dropped)
    assert {len(step.ages) for step in steps} == {batch_size}
    assert max(max(step.ages.values()) for step in steps) <= carry
    if not carry:
        assert trained == np.flatnonzero(~ties)[: len(trained)].tolist()


@settings(derandomize=True, max_examples=400, deadline=None)
@given(
    batch_size=st.integers(1, 9),
    carry=st.integers(0, 4),
    max_batches=st.sampled_from([1, 2, 10]),
    end=st.integers(1, 70),
    tied=st.sampled_from([0.2, 0.5, 0.8]),
    name=st.sampled_from(list(LENGTHS)),
    seed=st.integers(0, 99),
)
def test_a_run_with_a_filter_ends_only_once_every_row_of_its_epochs_has_left(
    batch_size, carry, max_batches, end, tied, name, seed
):
    stream, _ = stream_of(BatchPolicy(batch_size, carry, max_batches, end), name, tied, seed)
    left = [row for step in to_the_end(stream, end) for row in [*step.ages, *step.dropped]]
    assert sorted(row for row in left if row < end) == list(range(end))


@pytest.mark.parametrize("seed", range(4))  # with 0, the first step's responses are unusually short
@pytest.mark.parametrize("tied", [0, 0.5])
def test_with_a_heavy_tail_most_rows_stay_fresh_and_few_steps_wait_for_a_straggler(seed, tied):
    stream, _ = stream_of(BatchPolicy(32, 4, max_batches=10 if tied else 0), tied=tied, seed=seed)
    steps = [stream.take_step(step) for step in range(1, 41)]
    assert np.mean([list(step.ages.values()) for step in steps[15:]]) < 1.5
    assert np.mean([len(step.rounds) > 1 for step in steps[5:]]) < 0.1
    assert not any(step.returned for step in steps[5:])


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    batch_size=st.integers(1, 12),
    carry=st.integers(0, 3),
    max_batches=st.sampled_from([0, 1, 2, 10]),
    parts=st.integers(1, 4),
    name=st.sampled_from(list(LENGTHS)),
    seed=st.integers(0, 99),
)
def test_a_row_that_is_sure_in_the_middle_of_a_round_is_trained_where_it_was_promised(
    batch_size, carry, max_batches, parts, name, seed
):
    policy = BatchPolicy(batch_size, carry, max_batches, end=60)
    stream, _ = stream_of(policy, name, 0.5, seed)
    sure, first = set(), set()
    for step in range(1, 13):

        def watch(step=step):
            sure.update(policy.sure_rows(stream.state, stream.held, step))
            first.update(policy.sure_of_first_part(stream.state, stream.held, step, parts))

        rows = list(stream.take_step(step, watch).ages)
        assert sure <= set(rows) if carry else sure == set(rows)
        assert first <= set(rows[: math.ceil(len(rows) / parts)])
        assert not first or len(rows) >= parts
        sure.clear()
        first.clear()


@pytest.mark.parametrize("batch_size, tied", [(128, 0.5), (512, 0.2), (64, 0.7)])
def test_the_planner_expects_the_rows_and_rounds_that_dynamic_sampling_takes(batch_size, tied):
    rng = np.random.default_rng(0)
    stream = MadeUpStream(BatchPolicy(batch_size, 0, 10), lambda _: MadeUpGroup([1], rng.random() < tied))
    steps = [stream.take_step(step) for step in range(1, 302)][1:]
    rows, extra_rounds, _ = _drawn_rows(Selection(batch_size, 10, 1 - tied), has_slices=False)
    assert np.mean([len(step.rounds[0]) for step in steps]) == pytest.approx(rows, rel=0.02)
    assert np.mean([len(step.rounds) - 1 for step in steps]) == pytest.approx(extra_rounds, abs=0.1)
