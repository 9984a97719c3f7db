"""The work on tokens happens once, and in a large run outside the driver."""

import json

import pyarrow.parquet as pq
import pytest
import ray

import rlhf_ray as rr
from rlhf_ray.data.responses.decoding import ResponseDecoder
from rlhf_ray.driver import helpers
from rlhf_ray.errors import WorkerLostError
from rlhf_ray.worker import object_store

from .. import harness, modes, scores
from ..harness import OPTIMIZER, PROMPTS
from ..launch import jobs

SPREAD = {"devices": "0-3", "dp": 4}
# Another node keeps its own value of a variable, and gains those that it lacks.
REWARD = """
import os

def sees_all(solution_str):
    return {"score": len(solution_str) * len(os.environ["KEY"]), "first_node": is_on_first_node()}

def needs_the_first_node(solution_str):
    return len(solution_str) if is_on_first_node() else 0

def is_on_first_node():
    return os.environ["OMP_NUM_THREADS"] == "01"
"""


@pytest.fixture
def large(monkeypatch):
    """Every run from here on has helpers."""
    return lambda: monkeypatch.setattr(helpers, "LARGE_RUN_TOKENS", 0)


def test_a_response_is_decoded_once_for_all_rewards_and_the_samples(models, pool, monkeypatch):
    decoded = []
    decode = ResponseDecoder._decode
    monkeypatch.setattr(ResponseDecoder, "_decode", lambda *given: decoded.extend(given[1]) or decode(*given))
    graph = rr.algorithms.grpo(models.actor, [scores.vowels, scores.explained], modes.UNEVEN)
    found = harness.train(rr.Experiment(graph, PROMPTS, batch_size=4), pool)
    assert len(decoded) == len(found.samples) == 24


@pytest.mark.slow
def test_a_large_run_gives_the_same_and_its_driver_reads_no_tokens(models, pool, large, monkeypatch):
    rewards = [scores.logged_vowels, {"model": models.encoder}]
    graph = rr.algorithms.ppo({"path": models.actor, **OPTIMIZER}, rewards, modes.UNEVEN, kl_target=0.01)
    experiment = rr.Experiment(graph, PROMPTS, batch_size=4)
    wanted = harness.train(experiment, pool)
    large()
    read = []
    real_read = object_store.read_entries
    monkeypatch.setattr(
        object_store, "read_entries", lambda *given: read.append(given[0]) or real_read(*given)
    )
    with harness.start(experiment, pool, dict.fromkeys(harness.one_device(experiment), SPREAD)) as run:
        steps = list(run.steps(2))
        weights = {role: harness.exported(run, role) for role in wanted.weights}
    samples = [sample for step in steps for sample in step.samples.to_pylist()]  # after the run has closed
    harness.assert_same(harness.Result([step.metrics for step in steps], samples, weights), wanted)
    assert [each["response"] for each in samples] == [each["response"] for each in wanted.samples]
    # Only the reward model's scores, one or two numbers for each sample.
    assert all(len(entry) <= 2 for column in read for entry in column.to_pylist())


@pytest.mark.slow
def test_a_reward_spreads_if_asked_and_only_to_nodes_that_give_the_same_scores(
    models, pool, tmp_path, monkeypatch, said
):
    monkeypatch.setenv("KEY", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "01")
    (tmp_path / "reward.py").write_text(REWARD)
    names = ("sees_all", "needs_the_first_node")
    rewards = [{"function": f"{tmp_path}/reward.py:{name}", "all_nodes": True} for name in names]
    rewards.append({"function": f"{tmp_path}/reward.py:sees_all", "name": "stays"})
    experiment = rr.Experiment(rr.algorithms.grpo(models.actor, rewards, modes.UNEVEN), PROMPTS, batch_size=4)
    found = harness.train(experiment, pool, dict.fromkeys(harness.one_device(experiment), SPREAD))
    assert [line["reward/sees_all/first_node"] for line in found.metrics] == [1, 0.5]
    assert [line["reward/stays/first_node"] for line in found.metrics] == [1, 1]
    assert all(each["reward"] == 3 * len(each["response"]) for each in found.samples)
    assert sum("needs_the_first_node will not run on" in text for text in said) == 1


def test_a_reward_of_a_whole_step_cannot_spread():
    with pytest.raises(rr.JobError, match="all_nodes, but it gets a whole step"):
        rr.algorithms.grpo("model", [{"function": scores.vowels, "all_nodes": True}])


@pytest.mark.slow
def test_rewards_that_wait_do_not_make_their_helper_seem_lost(models, pool, large):
    large()
    rewards = [{"function": scores.after_a_wait, "name": f"slow_{number}"} for number in range(4)]
    experiment = rr.Experiment(rr.algorithms.grpo(models.actor, rewards, modes.UNEVEN), PROMPTS, batch_size=2)
    with harness.start(experiment, pool) as run:
        run.driver._helpers._call_timeout = 5
        (step,) = run.steps(1)
    assert step.metrics["slow_3_seconds"] >= 8


@pytest.mark.slow
def test_a_large_run_writes_every_steps_samples_and_resumes(models, pool, large, tmp_path):
    large()
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in PROMPTS))
    job = {
        "algorithm": {"name": "grpo", "max_staleness": 2},
        "models": {"actor": {"path": str(models.actor)}},
        "rewards": [{"function": "tests.scores:vowels"}],
        "data": "rows.jsonl",
        "generation": modes.PARTIAL,
        "batch_size": 2,
        "epochs": 1,
        "output": str(tmp_path / "run"),
        "cluster": {"nodes": 2, "devices_per_node": 2, "device": "cpu"},
        "plan": dict.fromkeys(["actor_gen", "actor_train"], SPREAD),
    }
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    assert jobs.run(jobs.orders(tmp_path / "job.yaml"), pool, stop_after=2) == [1, 2]
    assert len(list(tmp_path.glob("run/samples/*"))) == 2
    assert jobs.run(jobs.orders(tmp_path / "job.yaml"), pool) == [3, 4]
    assert sorted(pq.read_table(tmp_path / "run/samples")["row"].to_pylist()) == sorted([*range(8)] * 3)


@pytest.mark.slow
def test_a_lost_helper_is_a_failure_that_is_worth_another_try(models, pool, large):
    large()
    experiment = rr.Experiment(rr.algorithms.grpo(models.actor, [scores.vowels], modes.UNEVEN), PROMPTS)
    with (
        harness.start(experiment, pool) as run,
        pytest.raises(WorkerLostError, match="works on samples was lost"),
    ):
        ray.kill(run.driver._helpers._helpers[0].actor)
        list(run.steps(1))
