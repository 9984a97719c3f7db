"""What each convention is given, and how what it returns is read."""

import asyncio

import numpy as np
import pytest

from rlhf_ray.data.responses.decoding import ResponseDecoder
from rlhf_ray.errors import JobError, RunError
from rlhf_ray.rewards.conventions import RewardInput, UserFunction
from rlhf_ray.rewards.replies import ScoreFailure, read_reply
from rlhf_ray.rewards.scores import RewardSample

from .. import tiny
from ..data.rows import examples, user
from .samples import reward, samples


def call(function, given, timeout=5, **kwargs):
    wrapped = UserFunction(function, list(given[0].example.columns), kwargs, timeout, 100)
    return wrapped([RewardInput.of(sample) for sample in given], 3)


def test_trl():
    seen = {}

    def score(prompts, completions, log_metric, log_extra, scale, **rest):
        seen.update(rest, prompts=prompts, completions=completions)
        log_metric("found", 0.5)
        log_extra("parsed", ["a", "b"])
        return [scale, None]

    reply = call(score, samples("ab", answer=[42, "42"]), scale=2)
    assert (reply.scores, reply.metrics) == ([2, None], [("found", 0.5)])
    assert vars(seen.pop("trainer_state")) == {"global_step": 2, "max_steps": 100}
    assert seen == {
        "prompts": ["Q:", "Q:"],
        "completions": ["a", "b"],
        "completion_ids": [[0, 2], [1, 2]],
        "answer": [42, "42"],
    }


def test_trl_async_conversational_with_a_column_in_another_case():
    async def score(completions, answer):
        await asyncio.sleep(0)
        return [
            got == [{"role": "assistant", "content": want}]
            for got, want in zip(completions, answer, strict=True)
        ]

    given = samples("ab", prompt=[{"role": "user", "content": "Q"}], Answer="ax", unused="12")
    assert call(score, given).scores == [1, 0]


def test_verl():
    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        assert data_source == "gsm8k"
        return {"score": solution_str == ground_truth, "index": extra_info["index"], "pred": solution_str}

    def batched(data_sources, solution_strs, ground_truths, extra_infos):
        return list(map(compute_score, data_sources, solution_strs, ground_truths, extra_infos))

    truths, infos = [{"ground_truth": "a"}] * 2, [{"index": 4}, {"index": 6}]
    given = samples("ab", data_source=["gsm8k"] * 2, reward_model=truths, extra_info=infos)
    for function in (compute_score, batched):
        reply = call(function, given)
        assert (reply.scores, reply.metrics) == ([1, 0], [("index", 4), ("index", 6)])


def test_async_verl_samples_wait_together_and_fail_alone():
    together = asyncio.Barrier(3)

    async def score(solution_str, ground_truth, **rest):
        await together.wait()
        await asyncio.sleep(1000 if solution_str == "2" else 0)
        return ground_truth / int(solution_str)

    raised, scored, late = call(score, samples("012", answer=[5, 5, 5]), timeout=3).scores
    assert "ZeroDivisionError" in raised.reason and scored == 5 and "timed out" in late.reason


def test_openrlhf():
    def reward_func(queries, questions, answers, **kwargs):
        assert (queries, questions, answers) == (["Q:a<eos>", "Q:b<eos>"], ["Q:", "Q:"], ["x", "y"])
        return {
            "rewards": np.array([1, 3]),
            "scores": np.array([0, 1]),
            "extra_logs": {"size": np.float32(7)},
        }

    reply = call(reward_func, samples("ab", answer="no", label="xy"))
    assert (reply.scores, reply.metrics) == ([1, 3], [("scores", 0.5), ("size", 7)])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda completions, topics: [], "needs 'topics'.*Did you mean 'topic'"),
        (lambda prompts, completion: [], "Did you mean 'completions'"),
        (lambda solution_str, ground_truth: 0, "needs 'ground_truth'.*data.columns"),
        (lambda prompts: [], "never sees the response"),
        (lambda queries: [], "queries, prompts, labels"),
        (3, "not a function"),
    ],
)
def test_a_signature_that_cannot_be_met(function, message):
    with pytest.raises(JobError, match=message):
        call(function, samples("a", topic="x"))


def test_only_finite_numbers_are_scores():
    assert read_reply((True, np.float32(2), [3], None), 4).scores == [1, 2, 3, None]
    wrong = [float("nan"), float("inf"), 10**400, "1.0", [1, 2], {"reward": 1}]
    assert all(isinstance(score, ScoreFailure) for score in read_reply(wrong, 6).scores)


@pytest.mark.parametrize("returned", [None, 1.0, [1.0], "ab"])
def test_the_wrong_number_of_scores_stops_the_run(returned):
    with pytest.raises(RunError, match="was given 2 samples and returned"):
        read_reply(returned, 2)


def test_nan_from_a_trl_reward_means_that_it_does_not_apply():
    assert call(lambda completions: np.array([np.nan, 1.0]), samples("ab")).scores == [None, 1]
    (failed,) = call(lambda solution_str: float("nan"), samples("a")).scores
    assert isinstance(failed, ScoreFailure)


def test_an_openrlhf_reward_that_returns_one_number_scores_each_sample():
    def score(queries, prompts, labels):
        return {"rewards": np.array(len(queries[0])), "extra_logs": {"count": len(queries)}}

    reply = call(score, samples(["a", "bb", "ccc"]))
    assert (reply.scores, reply.metrics) == ([8, 9, 10], [("count", 1)] * 3)


def test_verls_extra_info_counts_turns():
    given = samples("ab", extra_info=[{"index": 3}, {"num_turns": 7}])
    assert call(lambda solution_str, extra_info: extra_info["num_turns"], given).scores == [2, 7]


def test_trl_gets_the_reply_as_its_tokenizer_parses_it():
    tokenizer = tiny.tokenizer()
    tokenizer.response_template = {
        "defaults": {"role": "assistant"},
        "start_anchor": "<|im_start|>assistant\n",
        "fields": {
            "reasoning_content": {"open": "<think>", "close": "</think>", "content": "text"},
            "content": {"close": tiny.EOS, "content": "text"},
        },
    }
    rows, ids = (
        examples([{"prompt": [user("Q")]}], "prompts", tokenizer),
        tokenizer.encode("<think>a</think>b"),
    )
    (message,) = ResponseDecoder(tokenizer).parsed(rows, [np.array([*ids, tiny.EOS_ID])])
    wanted = [[{"role": "assistant", "reasoning_content": "a", "content": "b"}]]
    given = [RewardSample(rows[0], np.array(ids), "", "", message)]
    assert call(lambda completions: [completions == wanted], given).scores == [1]


def test_verls_reward_for_geometry_has_its_own_name_for_the_response(tmp_path):
    source = """
    def score(predict_str, ground_truth, use_boxed=True):
        return float(predict_str == ground_truth)
    """
    with reward(tmp_path, source, ["answer"]) as function:
        assert function.score(samples(["4", "5"], answer=["4", "4"]), 0).values.tolist() == [1, 0]
