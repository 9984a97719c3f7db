"""The options that an imported job needs, in whole runs: on one device, and under a split plan."""

import pytest
import torch

import rlhf_ray as rr

from .. import harness, plain, scores, tiny
from .test_grpo import PLAN, REF, check, experiment, policy

pytestmark = pytest.mark.slow


def test_advantages_are_standardised_over_the_tokens_of_a_step(models, pool):
    options = {"normalize_std": False, "normalize_advantages": True}

    def whitened(batch, _):
        rewards = torch.tensor([sample["reward"] for sample in batch]).view(-1, 4)
        centred = (rewards - rewards.mean(1, keepdim=True)).flatten()
        by_token = centred.repeat_interleave(torch.tensor([len(sample["response_ids"]) for sample in batch]))
        return (centred - by_token.mean()) / by_token.std(correction=0)

    found = harness.train(experiment(models, **options), pool, PLAN)
    for row in found.samples:
        centred = row["reward"] - row["baseline"] - row["advantage_mean"]
        assert row["advantage"] == pytest.approx(centred / row["advantage_std"], abs=1e-3)
    check(found, models, whitened, options)


def test_a_kl_penalty_in_the_reward_is_compared_within_its_group(models, pool):
    other = plain.language_model(models.other)

    def penalised(batch, actor):
        kls = [(policy(actor, sample) - policy(other, sample)).sum().item() for sample in batch]
        assert [sample["kl_penalty"] for sample in batch] == pytest.approx(
            [-0.3 * kl for kl in kls], abs=1e-3
        )
        rewards = (torch.tensor([sample["reward"] for sample in batch]) - 0.3 * torch.tensor(kls)).view(-1, 4)
        return ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 0.5)).flatten()

    options = {"kl_coef": 0.3, "kl_in": "reward", "kl_estimator": "k1", "std_epsilon": 0.5}
    check(
        harness.train(experiment(models, ref=models.other, **options), pool, PLAN | REF),
        models,
        penalised,
        {},
    )


def test_ppo_with_its_kl_term_in_the_loss_has_none_in_its_rewards(models, pool):
    def train(**options):
        graph = rr.algorithms.ppo(
            models.actor, [scores.vowels], harness.GENERATION, ref=models.other, **options
        )
        return harness.train(rr.Experiment(graph, harness.PROMPTS, batch_size=4), pool, steps=1)

    without = train(kl_coef=0)
    found = train(kl_coef=0.3, kl_in="loss")
    assert [row["return"] for row in found.samples] == [row["return"] for row in without.samples]
    added = found.metrics[0]["loss"] - without.metrics[0]["loss"]
    assert added == pytest.approx(0.3 * found.metrics[0]["kl"], rel=1e-3)


def test_with_whole_batches_tied_rows_do_not_shorten_a_run(models, pool):
    generation = harness.GENERATION | {"samples_per_prompt": 4}
    graph = rr.algorithms.grpo(models.actor, [scores.every_third_row], generation, dynamic_sampling=True)
    experiment = rr.Experiment(graph, harness.PROMPTS[:7], batch_size=2, epochs=2, whole_batches=True)
    assert len(harness.train(experiment, pool, steps=None).metrics) == 2 * 3


def test_a_total_beyond_the_models_positions_leaves_room_for_prompts(models):
    generation = {"max_new_tokens": 9999, "max_total_tokens": 10000}
    graph = rr.algorithms.grpo(models.actor, [scores.vowels], generation)
    assert len(rr.Experiment(graph, harness.PROMPTS).setup.train) == len(harness.PROMPTS)


def test_a_long_prompt_leaves_its_response_less_room(models, pool):
    lengths = [len(tiny.tokenizer().encode(row["prompt"])) for row in harness.PROMPTS]
    total = max(lengths) + 2
    generation = {"max_new_tokens": total - 1, "min_new_tokens": total - 1, "max_total_tokens": total}
    graph = rr.algorithms.grpo(models.actor, [scores.vowels], generation | {"samples_per_prompt": 2})
    found = harness.train(rr.Experiment(graph, harness.PROMPTS, batch_size=8), pool, PLAN, steps=1)
    assert {len(row["prompt_ids"]) + len(row["response_ids"]) for row in found.samples} == {total}
    shortest = min(lengths)
    assert {row["cut_by"] for row in found.samples if len(row["prompt_ids"]) > shortest} == {
        "max_total_tokens"
    }
