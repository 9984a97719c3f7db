"""GRPO and its variants, ReMax, a moving reference, and a user's own algorithm."""

from functools import partial

import pytest
import torch

import rlhf_ray as rr
from rlhf_ray.blocks import group_advantages
from rlhf_ray.jobfile import load_job

from .. import harness, plain, scores, tiny
from ..conftest import ROOT
from ..harness import GENERATION, OPTIMIZER, PROMPTS
from . import columns

pytestmark = pytest.mark.slow

PLAN = {
    "actor_gen": {"devices": "0-2", "dp": 3},
    "actor_train": {"devices": "0-3", "tp": 2, "pp": 2, "micro_batch_tokens": 24},
}
REF = {"ref_inf": {"devices": "2-3", "pp": 2}}
VARIANTS = {
    "grpo": {"kl_coef": 0.04, "reduction": "sample"},
    "dr_grpo": {"normalize_std": False, "reduction": "constant"},
    "dapo": {"clip_high": 0.28, "minibatches": 2},
    "two passes": {"update_epochs": 2},
    "rloo": {"baseline": "leave_one_out", "normalize_std": False, "reduction": "constant"},
    "gspo": {"ratio": "sequence", "reduction": "sample", "clip": 0.02, "minibatches": 2},
    "importance weights": {"importance_cap": 0.5, "minibatches": 2},  # on policy, only a cap below 1 acts
}


def experiment(models, algorithm=rr.algorithms.grpo, samples=4, **options):
    generation = GENERATION | {"samples_per_prompt": samples}
    graph = algorithm({"path": models.actor, **OPTIMIZER}, [scores.vowels], generation, **options)
    return rr.Experiment(graph, PROMPTS, batch_size=5, seed=1)


def policy(model, sample):
    return plain.logprobs(model, sample["prompt_ids"], sample["response_ids"], 0.9)


def check(found, models, advantages, options, ema=None):
    """Replays the run's samples through an independent loss."""
    actor, ref = plain.language_model(models.actor), plain.language_model(models.actor)
    adam, low = plain.adamw(actor), options.get("clip", 0.2)
    for batch, metrics in zip(plain.by_step(found.samples), found.metrics, strict=True):
        with torch.no_grad():
            for sample, advantage in zip(batch, advantages(batch, actor), strict=True):
                sample.update(advantage=advantage, old=policy(actor, sample), ref=policy(ref, sample))
        updates = []
        parts = [batch[:12], batch[12:]] if options.get("minibatches") else [batch]
        for part in parts * options.get("update_epochs", 1):
            terms = []
            for s in part:
                now = policy(actor, s)
                ratio = (now - s["old"]).exp()
                if options.get("ratio") == "sequence":
                    ratio = (now - s["old"]).mean().exp().expand(len(now))
                clipped = ratio.clamp(1 - low, 1 + options.get("clip_high", low))
                kl = (s["ref"] - now).exp() - (s["ref"] - now) - 1
                terms.append(
                    -torch.min(ratio * s["advantage"], clipped * s["advantage"])
                    * options.get("importance_cap", 1)
                    + options.get("kl_coef", 0) * kl
                )
            loss = {
                "token": torch.cat(terms).mean(),
                "sample": torch.stack([each.mean() for each in terms]).mean(),
                "constant": torch.cat(terms).sum() / (len(terms) * GENERATION["max_new_tokens"]),
            }[options.get("reduction", "token")]
            updates.append(plain.update(actor, adam, loss))
        wanted = torch.tensor(updates).mean(0).tolist()
        assert [metrics["loss"], metrics["grad_norm"]] == pytest.approx(wanted, rel=1e-3, abs=1e-5)
        with torch.no_grad():
            for follower, leader in zip(ref.parameters(), actor.parameters(), strict=True):
                follower += (1 - (1 if ema is None else ema)) * (leader - follower)
    harness.assert_weights(found.weights["actor"], actor)
    return ref


def within_groups(options, batch, _):
    rewards = torch.tensor([sample["reward"] for sample in batch]).view(-1, 4)
    others = (rewards.sum(1, keepdim=True) - rewards) / 3
    advantages = rewards - (others if options.get("baseline") else rewards.mean(1, keepdim=True))
    if options.get("normalize_std", True):
        advantages /= rewards.std(1, keepdim=True) + 1e-4
    return advantages.flatten()


@pytest.mark.parametrize("variant", VARIANTS)
def test_grpo_equals_an_independent_loss_under_any_plan(variant, models, pool, tmp_path):
    options = VARIANTS[variant]
    alone = harness.train(experiment(models, **options), pool)
    columns.assert_group_advantages(columns.stored(alone.samples, tmp_path), options, group_size=4)
    check(alone, models, partial(within_groups, options), options)
    pins = PLAN | (REF if "kl_coef" in options else {})
    harness.assert_same(harness.train(experiment(models, **options), pool, pins), alone)
    for group in zip(*[iter(alone.samples)] * 4, strict=True):
        longer = [tuple(s["response_ids"]) for s in group if len(s["response_ids"]) > 1]
        assert len(set(longer)) == len(longer)  # two may stop at once, on the same token, by chance


def test_the_reference_follows_the_actor_by_moving_average(models, pool):
    options = {"kl_coef": 0.5}
    found = harness.train(experiment(models, ref={"ema": 0.6}, **options), pool, PLAN | REF, steps=3)
    harness.assert_weights(
        found.weights["ref"], check(found, models, partial(within_groups, {}), options, ema=0.6)
    )


def test_remax_subtracts_the_reward_of_the_greedy_response(models, pool):
    tokenizer = tiny.tokenizer()

    def over_greedy(batch, actor):
        for sample in batch:
            ids = list(sample["prompt_ids"])
            for _ in range(GENERATION["max_new_tokens"]):
                ids.append(actor(torch.tensor([ids])).logits[0, -1, : tiny.TOKENS].argmax().item())
                if ids[-1] in (tiny.EOS_ID, *GENERATION["stop_token_ids"]):
                    break
            text = tokenizer.decode(ids[len(sample["prompt_ids"]) :], skip_special_tokens=True)
            yield sample["reward"] - scores.vowels([text])[0]

    alone = harness.train(experiment(models, rr.algorithms.remax, samples=2), pool)
    for sample in alone.samples:
        assert sample["advantage"] == pytest.approx(sample["reward"] - sample["baseline"], abs=1e-6)
        assert sample["baseline_failed"] == 0
    check(alone, models, over_greedy, {})
    pins = PLAN | {"actor_greedy_gen": {"devices": [3]}}
    harness.assert_same(harness.train(experiment(models, rr.algorithms.remax, samples=2), pool, pins), alone)


def test_the_example_of_a_users_algorithm_trains_on_the_best_of_each_group(models, pool, tmp_path):
    (tmp_path / "job.yaml").write_text(
        f"algorithm: {{name: '{ROOT}/jobs/best_of_n.py:build'}}\n"
        f"models: {{actor: {{path: {models.actor}, lr: 1e-2, eps: 1e-3}}}}\n"
        "rewards: [{function: 'tests.scores:vowels'}]\n"
        f"data: {{train: {PROMPTS}}}\n"
        "generation: {samples_per_prompt: 3, max_new_tokens: 5}\nbatch_size: 4\n"
    )
    job = load_job(tmp_path / "job.yaml")
    found = harness.train(job.experiment(), pool, PLAN, steps=1)
    actor = plain.language_model(models.actor)
    best = [max(found.samples[first : first + 3], key=lambda s: s["reward"]) for first in range(0, 12, 3)]
    loss = -torch.stack(
        [plain.logprobs(actor, s["prompt_ids"], s["response_ids"], 1).mean() for s in best]
    ).mean()
    assert found.metrics[0]["loss"] == pytest.approx(
        plain.update(actor, plain.adamw(actor), loss)[0], rel=1e-4
    )
    harness.assert_weights(found.weights["actor"], actor)
    harness.assert_same(harness.train(job.experiment(), pool, steps=1), found)


def test_tied_groups_leave_the_weights_alone_and_are_counted(models, pool):
    graph = rr.algorithms.grpo(models.actor, [lambda completions, **_: [0.7] * len(completions)], GENERATION)
    found = harness.train(rr.Experiment(graph, PROMPTS, batch_size=2), pool, PLAN, steps=1)
    assert (found.metrics[0]["tied_groups"], found.metrics[0]["grad_norm"]) == (1, 0)
    harness.assert_weights(found.weights["actor"], plain.language_model(models.actor))


def test_equal_rewards_give_advantages_of_exactly_0():
    advantages, tied = group_advantages(torch.full((8,), 0.7), "mean", normalize_std=True)
    assert advantages.tolist() == [0] * 8 and tied


def test_a_missing_reward_is_left_out_of_the_baseline():
    advantages, _ = group_advantages(torch.tensor([1, torch.nan, 0, 1]), "mean", normalize_std=False)
    assert advantages.tolist() == pytest.approx([1 / 3, 0, -2 / 3, 1 / 3])


def test_a_group_of_one_is_refused(models):
    with pytest.raises(rr.JobError, match="samples_per_prompt is 1"):
        experiment(models, samples=1)
