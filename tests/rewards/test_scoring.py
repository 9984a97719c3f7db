"""The failure policy, on a plain function in place of a process or server."""

import numpy as np
import pytest

from rlhf_ray.errors import RunError
from rlhf_ray.rewards.replies import ScoreFailure, ScoreReply
from rlhf_ray.rewards.scoring import RetryingScorer

from .samples import samples


def score(scorer, count, bad, chunk_size=None, sizes=None):
    def attempt(calls, first):
        numbers = [int(call.response) for call in calls]
        if sizes is not None:
            sizes.append(len(calls))
        return (
            ScoreFailure("bad")
            if set(numbers) & set(bad)
            else ScoreReply(numbers, [("mean", np.mean(numbers))])
        )

    return scorer.score(samples(range(count)), attempt, chunk_size, threads=1)


@pytest.mark.parametrize("chunk_size", [None, 1, 7])
@pytest.mark.parametrize("bad", [[], [999], range(32), range(0, 1000, 10)])
def test_exactly_the_samples_at_fault_fail(bad, chunk_size):
    scores = score(RetryingScorer("r", 1, None, 0.25), 1000, bad, chunk_size)
    assert scores.failed.nonzero()[0].tolist() == list(bad)
    np.testing.assert_array_equal(scores.values, np.where(scores.failed, np.nan, np.arange(1000)))
    assert scores.metrics["mean"] == pytest.approx(np.nanmean(scores.values))


def test_one_bad_sample_takes_few_calls():
    sizes = []
    score(RetryingScorer("r", 1, None, 0.25), 512, [77], sizes=sizes)
    assert sizes == [512] + [64] * 8 + [8] * 8 + [1] * 8


def test_a_hopeless_reward_stops_before_its_failure_rate_is_reached():
    with pytest.raises(RunError, match="failed on all of the first 16 samples"):
        score(RetryingScorer("r", 1, None, 0.25), 1000, range(1000))


def test_a_high_rate_stops_the_run_but_one_bad_row_in_a_small_call_does_not():
    scorer = RetryingScorer("r", 1, None, 0.25)
    score(scorer, 100, [])
    assert score(scorer, 1, [0]).failed.all()
    with pytest.raises(RunError, match=r"Reward r failed on at least 3 of 8 samples.*\n.*row 5 "):
        score(scorer, 8, [5, 6, 7])
    assert score(RetryingScorer("r", 1, None, 1), 40, range(40)).failed.all()
