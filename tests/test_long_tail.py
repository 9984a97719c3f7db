"""One queue, a tail and partial rollouts. Only the last changes a result, and then alike under every plan."""

import copy
import json
from collections import Counter

import pytest
import torch

import rlhf_ray as rr

from . import harness, plain, scores
from .harness import CLUSTER, OPTIMIZER, PROMPTS

pytestmark = pytest.mark.slow

# A stop in about one token of twelve: most responses are short, and a few are several times as long.
UNEVEN = {
    "max_new_tokens": 60,
    "temperature": 0.9,
    "stop_token_ids": list(range(20, 45)),
    "samples_per_prompt": 3,
}
# Longer ones, which leave the freed devices time to work.
TAILED = UNEVEN | {"max_new_tokens": 80, "stop_token_ids": list(range(20, 32))}
REWARDS = [
    {"function": scores.logged_vowels, "chunk_size": 64, "processes": 1},
    {"function": scores.odd_rows_only, "chunk_size": 64, "processes": 1},
]
EVERYWHERE = {"devices": "0-3", "dp": 4}
TAILS = {
    "dp": {
        "actor_gen": EVERYWHERE | {"tail_replicas": 1, "tail_share": 0.4},
        "ref_inf": EVERYWHERE,
        "actor_train": EVERYWHERE | {"zero": 1, "offload": True},
    },
    "split": {
        "actor_gen": {"devices": "0-3", "dp": 2, "tp": 2, "tail_replicas": 1, "tail_share": 0.4},
        "ref_inf": {"devices": [3]},
        "actor_train": {"devices": "0-3", "dp": 2, "tp": 2},
    },
    "pipelines with a queue": {
        "actor_gen": {"devices": "0-3", "dp": 2, "pp": 2, "tail_replicas": 1, "tail_share": 0.4}
        | {"kv_cache_tokens": 160},
        "ref_inf": {"devices": "0-3", "dp": 2, "pp": 2},
        "actor_train": {"devices": "0-3", "dp": 2, "pp": 2, "zero": 1},
    },
    "sharded beside the tail": {
        "actor_gen": EVERYWHERE | {"tail_replicas": 2, "tail_share": 0.4},
        "ref_inf": {"devices": "2-3", "dp": 2, "zero": 3},
        "actor_train": {"devices": "2-3", "dp": 2, "zero": 3, "offload": True},
    },
    "sharded": {
        "actor_gen": EVERYWHERE | {"tail_replicas": 2, "tail_share": 0.4},
        "ref_inf": EVERYWHERE | {"zero": 3},
        "actor_train": EVERYWHERE | {"zero": 3},
    },
}
_ON_ONE_DEVICE = []


def grpo(models, generation, rewards=REWARDS, batch_size=8, epochs=None, **options):
    graph = rr.algorithms.grpo({"path": models.actor, **OPTIMIZER}, rewards, generation, **options)
    data = {"train": PROMPTS, "eval": PROMPTS[:3]}
    return rr.Experiment(graph, data, batch_size=batch_size, epochs=epochs, workload={"new_tokens": 25})


def trained_during_generation(step):
    generated = max(event.end for event in step.events if event.task == "actor_gen")
    return {event.device for event in step.events if event.task == "actor_train" and event.start < generated}


@pytest.fixture
def tailed(models, pool):
    experiment = grpo(models, TAILED | {"top_k": 100}, kl_coef=0.1)
    if not _ON_ONE_DEVICE:
        _ON_ONE_DEVICE.append(harness.train(experiment, pool, steps=3))
    return experiment, _ON_ONE_DEVICE[0]


@pytest.mark.parametrize("name", TAILS)
def test_a_tail_equals_one_device(name, tailed, pool, tmp_path):
    experiment, wanted = tailed
    freed = {"dp": {1, 2, 3}, "pipelines with a queue": {1, 3}, "sharded": set()}.get(name, {2, 3})
    with harness.start(experiment, pool, TAILS[name]) as run:
        steps = list(run.steps(1))
        run.save(tmp_path / "checkpoint")
        run.restore(tmp_path / "checkpoint")
        for step in run.steps(2):
            steps.append(step)
            assert "eval_reward" in run.evaluate()
        found = harness.result(run, steps)
        early = set().union(*map(trained_during_generation, steps))
        # On busy cores, a tail may end before the first samples have their rewards.
        for _ in range(20):
            if early or not freed:
                break
            early = trained_during_generation(*run.steps(1))
    harness.assert_same(found, wanted)
    assert early <= freed and bool(early) == bool(freed)


def test_a_tail_keeps_mini_batches_epochs_and_the_samples_that_need_no_pass(models, pool):
    rewards = [{"function": scores.odd_rows_only, "chunk_size": 64, "processes": 1}]
    experiment = grpo(
        models, TAILED, rewards, batch_size=7, minibatches=2, update_epochs=2, reduction="sample"
    )
    wanted = harness.train(experiment, pool)
    pins = {name: pin for name, pin in TAILS["dp"].items() if name != "ref_inf"}
    harness.assert_same(harness.train(experiment, pool, pins), wanted)


@pytest.mark.parametrize("layout", [{"dp": 4}, {"dp": 2, "tp": 2}, {"dp": 2, "pp": 2}], ids=str)
def test_one_queue_equals_one_device(layout, tailed, pool):
    experiment, wanted = tailed
    pins = harness.one_device(experiment) | {
        "actor_gen": {"devices": "0-3", **layout, "kv_cache_tokens": 112}
    }
    harness.assert_same(harness.train(experiment, pool, pins, steps=3), wanted)


@pytest.mark.parametrize("staleness", [1, 3])
def test_partial_rollouts_are_the_same_under_two_plans_and_across_a_resume(staleness, models, pool, tmp_path):
    generation = UNEVEN | {"partial_rollouts": True, "top_k": 100}
    experiment = grpo(models, generation, batch_size=3, epochs=2, kl_coef=0.1, max_staleness=staleness)
    wanted = harness.train(experiment, pool, steps=None)
    split = {
        "actor_gen": {"devices": "0-3", "dp": 2, "pp": 2, "kv_cache_tokens": 96},
        "actor_train": EVERYWHERE,
    }
    with harness.start(experiment, pool, split) as run:
        steps = []
        for step in run.steps():
            steps.append(step)
            if step.number == 3:  # the next step has begun to generate
                run.evaluate()
                run.save(tmp_path / "checkpoint")
                break
    with rr.Run(experiment, experiment.plan(CLUSTER, "colocated"), 30, 120, pool) as run:
        run.restore(tmp_path / "checkpoint")
        found = harness.result(run, steps + list(run.steps()))
    harness.assert_same(found, wanted)
    assert json.loads((tmp_path / "checkpoint/manifest.json").read_text())["buffer"]["held"]["groups"]
    assert [len(batch) for batch in plain.by_step(found.samples)] == [9, 9, 9, 9, 9, 3]
    assert Counter(sample["row"] for sample in found.samples) == dict.fromkeys(range(8), 6)
    ages = [sample["step"] - 1 - sample["weight_version"] for sample in found.samples]
    assert min(ages) == 0 < max(ages) <= staleness

    with (
        harness.start(grpo(models, UNEVEN, batch_size=3), pool) as run,
        pytest.raises(rr.JobError, match="partial"),
    ):
        run.restore(tmp_path / "checkpoint")


def test_each_token_of_a_partial_rollout_is_weighted_against_the_weights_that_drew_it(models, pool):
    """With responses of one length, the slices are known: 4 tokens in each of two steps, after the first."""
    generation = {"max_new_tokens": 8, "temperature": 0.9, "samples_per_prompt": 4}
    experiment = grpo(models, generation | {"partial_rollouts": True}, [scores.vowels], 2, max_staleness=1)
    found = harness.train(experiment, pool, steps=4)
    actor = plain.language_model(models.actor)
    adam, versions = plain.adamw(actor), []
    for batch, metrics in zip(plain.by_step(found.samples), found.metrics, strict=True):
        versions.append(copy.deepcopy(actor))
        rewards = torch.tensor([sample["reward"] for sample in batch]).view(-1, 4)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
        terms = []
        for sample, advantage in zip(batch, advantages.flatten(), strict=True):
            now, oldest = (
                plain.logprobs(model, sample["prompt_ids"], sample["response_ids"], 0.9)
                for model in (actor, versions[sample["weight_version"]])
            )
            drawn = torch.cat([oldest[:4], now[4:]])
            terms.append(-advantage * (now - drawn).exp().clamp(max=2).detach() * (now - now.detach()).exp())
        assert metrics["loss"] == pytest.approx(
            plain.update(actor, adam, torch.cat(terms).mean())[0], abs=1e-4
        )
    assert found.metrics[-1]["staleness"] == 1 and found.metrics[-1]["staleness_gap"] > 0.01
    harness.assert_weights(found.weights["actor"], actor)


@pytest.mark.parametrize("algorithm, stock", [("ppo", False), ("remax", True)])
def test_without_learning_partial_rollouts_draw_and_score_what_whole_ones_do(algorithm, stock, models, pool):
    def samples(generation, **options):
        actor = {"path": models.actor, "lr": 0, "stock": stock}
        graph = getattr(rr.algorithms, algorithm)(actor, [scores.odd_rows_only], generation, **options)
        found = harness.train(rr.Experiment(graph, PROMPTS, batch_size=2, epochs=1), pool, steps=None)
        assert max(metrics["logprob_gap"] for metrics in found.metrics) < 1e-4
        return sorted(
            (one["row"], one["response_ids"], one["truncated"], str(one["reward"])) for one in found.samples
        )

    generation = UNEVEN | {"max_new_tokens": 20, "min_new_tokens": 9}
    assert samples(generation | {"partial_rollouts": True}, max_staleness=2) == samples(generation)
