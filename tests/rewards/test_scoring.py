"""The failure policy, on a plain function in place of a process or server."""

import urllib.error

import httpx
import numpy as np
import pytest

from rlhf_ray.errors import RunError
from rlhf_ray.rewards.replies import ScoreFailure, ScoreReply, read_reply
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


def test_a_chunk_whose_samples_all_fail_is_left_to_the_whole_step():
    def attempt(calls, first):
        return ScoreFailure("bad")

    assert RetryingScorer("r", 600, None, 0.25).score(samples(range(40)), attempt, 1, 1, False).failed.all()
    assert score(RetryingScorer("r", 1, None, 1), 40, range(40)).failed.all()


@pytest.mark.parametrize("chunk_size", [1, 3, 6])
def test_a_number_that_only_some_samples_log_is_their_mean(chunk_size):
    logged = [{"acc": 1}, {}, {}, {"acc": 0}, {"acc": 0}, {"acc": 0}]

    def attempt(calls, first):
        return read_reply([{"score": 0, **logged[int(call.response)]} for call in calls], len(calls))

    scores = RetryingScorer("r", 1, None, 0.25).score(samples(range(6)), attempt, chunk_size, 1)
    assert (scores.metrics, scores.metric_counts) == ({"acc": 0.25}, {"acc": 4})


@pytest.mark.parametrize(
    ("error", "outage"),
    [
        (ValueError("no number"), False),
        (TimeoutError("the program ran too long"), False),
        (BrokenPipeError(32, "the program has ended"), False),
        (ConnectionRefusedError(), True),
        (httpx.RemoteProtocolError("Server disconnected without sending a response."), True),
        (urllib.error.HTTPError("", 529, "", None, None), True),
        (TimeoutError("timed out"), True),
        (urllib.error.HTTPError("", 503, "", None, None), True),
        (urllib.error.HTTPError("", 400, "", None, None), False),
    ],
)
def test_an_error_of_a_service_is_no_fault_of_the_sample(error, outage):
    assert ScoreFailure.of_error(error).outage == outage


def test_a_last_chunk_that_only_times_out_does_not_end_a_step_that_has_worked():
    scorer, late = RetryingScorer("r", 1e-9, None, 0.25), ScoreFailure("It timed out.")
    scorer.score(samples("a"), lambda *_: ScoreReply([1]), 1, 1, whole_step=False, step=3)
    assert scorer.score(samples(range(32)), lambda *_: late, 1, 1, whole_step=False, step=3).failed.all()
    with pytest.raises(RunError, match="all of the first"):
        scorer.score(samples(range(32)), lambda *_: late, 1, 1, whole_step=False, step=4)
