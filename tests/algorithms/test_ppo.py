import tracemalloc

import numpy as np
import pytest
import torch

import rlhf_ray as rr
from rlhf_ray.algorithms.ppo_critic import GaeAdvantages, KlShapedRewards
from rlhf_ray.blocks import gae
from rlhf_ray.graph.nodes import MapContext

from .. import harness, plain, scores
from ..harness import GENERATION, OPTIMIZER, PROMPTS

OPTIONS = {
    "kl_coef": 0.1,
    "kl_target": 0.01,
    "kl_horizon": 20,
    "reward_scale": 2.0,
    "reward_clip": 1.0,
    "clip_high": 0.05,
    "value_clip": 0.01,
    "gamma": 0.98,
    "gae_lambda": 0.9,
    "minibatches": 2,
    "max_ratio": None,
}
PLANS = {
    "side by side on two nodes": {
        "actor_gen": {"devices": "0-3", "dp": 2, "pp": 2},
        "reward_inf": {"devices": [0]},
        "ref_inf": {"devices": [1]},
        "critic_inf": {"devices": "2-3", "tp": 2},
        "actor_train": {"devices": "0-1", "tp": 2},
        "critic_train": {"devices": "2-3", "pp": 2, "micro_batch_tokens": 16},
    },
    "overlapping, in threes": {
        "actor_gen": {"devices": "1-3", "tp": 3},
        "reward_inf": {"devices": "0-2", "pp": 3},
        "ref_inf": {"devices": "0-2", "dp": 3},
        "critic_inf": {"devices": [0]},
        "actor_train": {"devices": "0-2", "dp": 3, "micro_batch_tokens": 16},
        "critic_train": {"devices": "1-3", "tp": 3},
    },
    "with every memory option": {
        "actor_gen": {"devices": "0-1", "dp": 2, "offload": True},
        "reward_inf": {"devices": "2-3", "dp": 2, "zero": 3, "offload": True},
        "ref_inf": {"devices": "0-1", "tp": 2, "sequence_parallel": True},
        "critic_inf": {"devices": "0-3", "tp": 4},
        "actor_train": {"devices": "0-3", "dp": 2, "pp": 2, "zero": 3, "recompute": True},
        "critic_train": {
            "devices": "0-3",
            "dp": 2,
            "tp": 2,
            "zero": 1,
            "sequence_parallel": True,
            "offload": True,
        },
    },
}


def experiment(models, **options):
    graph = rr.algorithms.ppo(
        actor={"path": models.actor, **OPTIMIZER},
        critic={"path": models.critic, **OPTIMIZER},
        rewards=[{"model": models.reward}],
        generation=GENERATION | {"samples_per_prompt": 2},
        **OPTIONS | options,
    )
    return rr.Experiment(graph, PROMPTS, batch_size=5, seed=7)


@pytest.fixture(scope="module")
def cache():
    return {}


@pytest.fixture
def alone(cache, models, pool):
    if not cache:
        cache["result"] = harness.train(experiment(models), pool, steps=3)
    return cache["result"]


def check(found, models, epochs=1, importance=1.0):
    """Replays the run's samples through an independent PPO."""
    actor, ref = plain.language_model(models.actor), plain.language_model(models.actor)
    critic, reward = plain.classifier(models.critic), plain.classifier(models.reward)
    actor_adam, critic_adam = plain.adamw(actor), plain.adamw(critic)
    kl_coef, mean, std, moments, weight = 0.1, 0.0, 1.0, np.zeros(2), 0.0

    def policy(model, s):
        return plain.logprobs(model, s["prompt_ids"], s["response_ids"], 0.9)

    def value(s):
        return plain.head(critic, s["prompt_ids"] + s["response_ids"])[len(s["prompt_ids"]) - 1 : -1]

    for batch, metrics in zip(plain.by_step(found.samples), found.metrics, strict=True):
        stored = [dict(s) for s in batch]
        with torch.no_grad():
            for s in batch:
                score = plain.head(reward, s["prompt_ids"] + s["response_ids"])[-1]
                assert s["reward"] == pytest.approx(score.item(), abs=1e-4)
                s["old"], s["value"] = policy(actor, s), value(s)
                s["kl"] = s["old"] - policy(ref, s)
                rewards, values = -kl_coef * s["kl"], [*(s["value"] * std + mean), 0.0]
                rewards[-1] += (2 * score).clamp(-1, 1)
                s["advantage"], running = torch.zeros_like(rewards), 0.0
                for t in reversed(range(len(rewards))):
                    running = rewards[t] + 0.98 * values[t + 1] - values[t] + 0.98 * 0.9 * running
                    s["advantage"][t] = running
                s["return"] = s["advantage"] + torch.stack(values[:-1])
        every = {key: torch.cat([s[key] for s in batch]) for key in ("kl", "advantage", "return")}
        for row, s in zip(stored, batch, strict=True):
            wanted = {
                "shaped_reward": np.clip(2 * s["reward"], -1, 1),
                "kl_penalty": -kl_coef * s["kl"].sum().item(),
                "value": (s["value"] * std + mean).mean().item(),
                "return": s["return"].mean().item(),
                "advantage_mean": every["advantage"].mean().item(),
                "advantage_std": every["advantage"].std(correction=0).item(),
                "advantage": (row["return"] - row["value"] - row["advantage_mean"])
                / (row["advantage_std"] + 1e-5),
            }
            assert {name: row[name] for name in wanted} == pytest.approx(wanted, abs=1e-3)
        kl_coef *= 1 + np.clip(every["kl"].mean().item() / 0.01 - 1, -0.2, 0.2) * len(batch) / 20
        moments = 0.99995 * moments + 5e-5 * np.array(
            [every["return"].mean(), every["return"].square().mean()]
        )
        weight = 0.99995 * weight + 5e-5
        mean, std = moments[0] / weight, (moments[1] / weight - (moments[0] / weight) ** 2) ** 0.5

        updates = []
        for part in (batch[:6], batch[6:]) * epochs:  # three prompts, then two
            old, before, advantage, target = (
                torch.cat([s[key] for s in part]) for key in ("old", "value", "advantage", "return")
            )
            advantage = (advantage - every["advantage"].mean()) / (
                every["advantage"].std(correction=0) + 1e-5
            )
            ratio = (torch.cat([policy(actor, s) for s in part]) - old).exp()
            loss = -torch.min(ratio * advantage, ratio.clamp(0.8, 1.05) * advantage).mean()
            updates.append(plain.update(actor, actor_adam, importance * loss))
            now, target = torch.cat([value(s) for s in part]), (target - mean) / std
            clipped = before + (now - before).clamp(-0.01, 0.01)
            plain.update(
                critic, critic_adam, 0.5 * torch.max((now - target) ** 2, (clipped - target) ** 2).mean()
            )
        assert [metrics["loss"], metrics["grad_norm"]] == pytest.approx(
            np.mean(updates, 0), rel=1e-3, abs=1e-4
        )
        assert metrics["kl"] == pytest.approx(every["kl"].mean().item(), abs=1e-4)
        assert metrics["kl_coef"] == pytest.approx(kl_coef)

    harness.assert_weights(found.weights["actor"], actor)
    harness.assert_weights(found.weights["critic"], critic)


def test_the_update_equals_an_independent_ppo(alone, models):
    check(alone, models)
    assert len({len(s["response_ids"]) for s in alone.samples}) > 3
    assert max(metrics["clip_fraction"] for metrics in alone.metrics) > 0


def test_so_does_one_of_two_passes_with_importance_weights(models, pool):
    graph = experiment(models, update_epochs=2, importance_cap=0.5)  # on policy, only a cap below 1 acts
    check(harness.train(graph, pool, steps=1), models, epochs=2, importance=0.5)


@pytest.mark.parametrize("name", PLANS)
def test_a_plan_changes_nothing(name, alone, models, pool):
    found = harness.train(experiment(models), pool, PLANS[name], steps=3)
    harness.assert_same(found, alone)
    assert all(metrics["reallocated_bytes"] > 0 for metrics in found.metrics)
    assert all(metrics["logprob_gap"] < 1e-4 for metrics in found.metrics)
    assert all(metrics["reallocated_bytes"] == 0 for metrics in alone.metrics)


def test_the_first_update_has_ratio_1_and_no_kl_despite_dropout_and_top_k(models, pool):
    generation = GENERATION | {"top_k": 5, "min_new_tokens": 2, "temperature": 0.5}
    graph = rr.algorithms.ppo(models.actor, [scores.vowels], generation)
    (metrics,) = harness.train(rr.Experiment(graph, PROMPTS), pool, steps=1).metrics
    assert (metrics["ratio"], metrics["clip_fraction"]) == (1, 0)
    assert abs(metrics["kl"]) < 1e-5 and metrics["logprob_gap"] < 1e-5


def test_an_update_whose_ratio_explodes_is_skipped(models, pool):
    once = harness.train(experiment(models, minibatches=1), pool, steps=1)
    # The second pass sees the first one's update, so its mean ratio is no longer 1.
    graph = experiment(models, minibatches=1, update_epochs=2, max_ratio=1.001)
    twice = harness.train(graph, pool, steps=1)
    assert (twice.metrics[0]["skipped_updates"], twice.metrics[0]["critic_skipped_updates"]) == (1, 0)
    torch.testing.assert_close(twice.weights["actor"], once.weights["actor"], rtol=0, atol=5e-5)


def test_without_kl_there_is_no_reference_model(models):
    assert [call.name for call in experiment(models, kl_coef=0).setup.dataflow.placed] == [
        "actor_gen", "reward_inf", "critic_inf", "actor_train", "critic_train",
    ]  # fmt: skip


def test_every_token_gets_the_return_of_its_response_however_long():
    zeros = [torch.zeros(length) for length in (1, 3, 8)]
    rewards, valid, *_ = KlShapedRewards(1, 0, None, None, 1)(
        torch.ones(3), zeros, zeros, state={"kl_coef": 0.0}
    )
    _, returns, *_ = GaeAdvantages(1, 1, False, False)(rewards, [*map(torch.randn_like, zeros)], valid, {})
    torch.testing.assert_close(returns, [each + 1 for each in zeros])


def test_the_maps_take_memory_in_proportion_to_the_tokens():
    """Padded to the one long response, each tensor would take 128 MiB."""
    nodes = rr.algorithms.ppo("model", [{"model": "reward"}]).definition.nodes
    logprobs = [np.zeros(length, np.float32) for length in [16384] + [16] * 2047]
    ids = [(row, 0) for row in range(2048)]

    def run(name, *inputs):
        return nodes[name].compute(MapContext(1, ids, {}, {}, {}, {}, {}, dict(nodes[name].state)), *inputs)

    tracemalloc.start()  # it sees numpy's arrays, into which a batch is padded
    rewards, valid, *_ = run("TokenRewards", [1.0] * 2048, logprobs, logprobs)
    advantages, *_ = run("Advantages", rewards, logprobs, valid)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 16 * 2**20 and list(map(len, advantages)) == list(map(len, logprobs))


def test_a_missing_reward_gives_no_advantage_and_no_nan():
    zeros = list(torch.zeros(3, 2))
    scores = torch.tensor([1.0, torch.nan, 0.0])
    rewards, valid, *_ = KlShapedRewards(1, 0, None, None, 1)(scores, zeros, zeros, state={"kl_coef": 0.0})
    estimate = GaeAdvantages(1, 1, True, True)
    advantages, returns = map(torch.stack, estimate(rewards, zeros, valid, estimate.initial_state)[:2])
    torch.testing.assert_close(
        advantages, torch.tensor([[1.0] * 2, [0.0] * 2, [-1.0] * 2]), atol=1e-4, rtol=0
    )
    assert returns.isfinite().all() and torch.stack(valid)[:, 0].tolist() == [True, False, True]


@pytest.mark.parametrize("tokens", [1, 2, 37])
def test_gae_equals_the_textbook_loop(tokens):
    rewards, values = torch.randn(2, 1, tokens, generator=torch.Generator().manual_seed(tokens))
    wanted, running, following = [], 0.0, 0.0
    for reward, value in zip(rewards[0].flip(0), values[0].flip(0), strict=True):
        running = reward + 0.9 * following - value + 0.9 * 0.8 * running
        wanted, following = [running, *wanted], value
    found = gae(rewards, values, torch.ones(1, tokens, dtype=torch.bool), 0.9, 0.8)
    torch.testing.assert_close(found[0], torch.stack(wanted))
