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
# Only the first node's processes have the variable.
REWARD = """
import os

def sees_all(solution_str):
    return {"score": len(solution_str), "first_node": "ONLY_HERE" in os.environ}

def needs_a_key(solution_str):
    return len(solution_str) if os.environ.get("ONLY_HERE") else 0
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
def test_a_reward_spreads_only_to_nodes_that_give_the_same_scores(
    models, pool, large, tmp_path, monkeypatch, said
):
    large()
    monkeypatch.setenv("ONLY_HERE", "1")
    (tmp_path / "reward.py").write_text(REWARD)
    rewards = [{"function": f"{tmp_path}/reward.py:{name}"} for name in ("sees_all", "needs_a_key")]
    rewards.append(rewards[0] | {"name": "stays", "processes": 1})
    experiment = rr.Experiment(rr.algorithms.grpo(models.actor, rewards, modes.UNEVEN), PROMPTS, batch_size=4)
    found = harness.train(experiment, pool, dict.fromkeys(harness.one_device(experiment), SPREAD))
    assert [line["reward/sees_all/first_node"] for line in found.metrics] == [1, 0.5]
    assert [line["reward/stays/first_node"] for line in found.metrics] == [1, 1]
    assert all(each["reward/needs_a_key"] == len(each["response"]) for each in found.samples)
    assert sum("needs_a_key will not run on" in text for text in said) == 1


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
