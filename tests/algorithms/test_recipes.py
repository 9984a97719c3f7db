"""Recipes from end to end, against plain transformers: entropy, overlong responses, distillation and KTO."""

import pytest
import torch

import rlhf_ray as rr

from .. import harness, plain, scores, tiny
from ..harness import GENERATION, OPTIMIZER, PROMPTS
from . import columns
from .test_grpo import PLAN, experiment, policy, within_groups
from .test_supervised import LAYOUT, PAIRS, check, sides

pytestmark = pytest.mark.slow


def replay(found, models, loss):
    actor = plain.language_model(models.actor)
    adam = plain.adamw(actor)
    for batch, metrics in zip(plain.by_step(found.samples), found.metrics, strict=True):
        wanted = plain.update(actor, adam, loss(actor, batch))
        assert (metrics["loss"], metrics["grad_norm"]) == pytest.approx(wanted, rel=1e-3, abs=1e-5)
    harness.assert_weights(found.weights["actor"], actor)


def surrogate(actor, sample, advantage):
    now = policy(actor, sample)
    return -advantage * (now - now.detach()).exp()


def test_the_entropy_bonus_has_its_gradient_also_with_a_split_vocabulary(models, pool):
    def entropy(actor, sample):
        ids = torch.tensor([sample["prompt_ids"] + sample["response_ids"]])
        logits = actor(ids).logits[0, len(sample["prompt_ids"]) - 1 : -1, : tiny.TOKENS] / 0.9
        return torch.distributions.Categorical(logits=logits).entropy()

    def loss(actor, batch):
        pairs = zip(batch, within_groups({}, batch, None), strict=True)
        return torch.cat([surrogate(actor, *pair) - 2 * entropy(actor, pair[0]) for pair in pairs]).mean()

    replay(harness.train(experiment(models, entropy_coef=2.0), pool, PLAN), models, loss)


def test_overlong_responses_are_penalised_and_truncated_ones_left_out(models, pool, tmp_path):
    def loss(actor, batch):
        shaped = [{"reward": s["reward"] - 3 * max(0, len(s["response_ids"]) - 3) / 4} for s in batch]
        advantages = within_groups({}, shaped, None)
        assert [s["advantage"] for s in batch] == pytest.approx(advantages.tolist(), abs=1e-4)
        whole = [(s, each) for s, each in zip(batch, advantages, strict=True) if not s["truncated"]]
        assert 0 < len(whole) < len(batch)
        return torch.cat([surrogate(actor, *pair) for pair in whole]).mean()

    options = {"overlong_scale": 3.0, "overlong_tokens": 4, "mask_truncated": True}
    found = harness.train(experiment(models, **options), pool, PLAN)
    replay(found, models, loss)
    harness.assert_same(harness.train(experiment(models, **options), pool), found)
    rows = columns.stored(found.samples, tmp_path)
    columns.assert_group_advantages(rows, options, group_size=4)
    for row in rows:
        assert row["overlong_penalty"] == pytest.approx(-3 * max(0, len(row["response_ids"]) - 3) / 4)
        assert row["shaped_reward"] == pytest.approx(row["reward"] + row["overlong_penalty"], abs=1e-6)
        assert row["masked"] is row["truncated"]
        assert row["cut_by"] == ("max_new_tokens" if row["truncated"] else None)


def test_distillation_follows_the_teachers_margin_wherever_the_teacher_is(models, pool):
    teacher = plain.language_model(models.other).requires_grad_(False)

    def loss(actor, batch):
        margins = [policy(teacher, s) - policy(actor, s).detach() for s in batch]
        return torch.cat([surrogate(actor, *pair) for pair in zip(batch, margins, strict=True)]).mean()

    graph = rr.algorithms.distill({"path": models.actor, **OPTIMIZER}, models.other, GENERATION)
    job = rr.Experiment(graph, {"train": PROMPTS, "eval": PROMPTS}, batch_size=6)
    with harness.start(job, pool, PLAN | {"teacher_inf": {"devices": "2-3", "tp": 2}}) as run:
        found, evaluated = harness.result(run, list(run.steps(2))), run.evaluate()
    replay(found, models, loss)
    harness.assert_same(harness.train(job, pool), found)
    assert found.metrics[0]["kl"] == pytest.approx(found.metrics[0]["loss"], rel=1e-3)
    for sample in found.samples:
        assert sample["teacher_logprob"] == pytest.approx(policy(teacher, sample).mean().item(), abs=1e-4)
        assert sample["advantage"] == pytest.approx(sample["teacher_logprob"] - sample["logprob"], abs=1e-5)
    assert evaluated["eval_kl"] > 0.1


def test_kto(models, pool):
    actor, ref = plain.language_model(models.actor), plain.language_model(models.other).requires_grad_(False)
    labels = [True, False, "true", 0, True]  # as a CSV file may have them
    rows = [
        {"prompt": row["prompt"], "completion": row["chosen"], "label": label}
        for row, label in zip(PAIRS, labels, strict=True)
    ]
    texts = [sides(row)[0] for row in PAIRS]

    def gain(prompt, completion):
        return (plain.logprobs(actor, prompt, completion) - plain.logprobs(ref, prompt, completion)).sum()

    def loss():
        others = torch.stack([gain(texts[n][0], texts[n - 1][1]) for n in range(len(texts))])
        kl = others.mean().clamp(min=0).detach()
        terms = [
            1 - torch.sigmoid(0.1 * (gain(*text) - kl))
            if label
            else 2 - 2 * torch.sigmoid(0.1 * (kl - gain(*text)))
            for text, label in zip(texts, labels, strict=True)
        ]
        return torch.stack(terms).mean()

    graph = rr.algorithms.kto({"path": models.actor, **OPTIMIZER}, models.other, undesirable_weight=2)
    pins = {"actor_train": LAYOUT, "ref_inf": {"devices": "1-3", "tp": 3}}
    found, _ = check(graph, rows, pool, pins, "actor", actor, loss, shuffle=False)
    assert found.metrics[1]["kl"] > 0


def test_a_kto_row_without_a_label_is_named_before_the_run(models):
    rows = [{"prompt": "a", "completion": "b", "label": label} for label in (True, "perhaps")]
    with pytest.raises(rr.JobError, match=r"2: label.*perhaps"):
        rr.Experiment(rr.algorithms.kto(models.actor), rows).setup.check()


def test_samples_tell_why_they_have_their_reward(models, pool):
    rewards = [{"function": scores.explained, "weight": 2}, {"model": models.reward, "name": "liked"}]
    rows = [{"prompt": row["prompt"], "answer": row["answer"], "data_source": "toy"} for row in PROMPTS]
    graph = rr.algorithms.rloo(models.actor, rewards, GENERATION | {"samples_per_prompt": 4})
    data = {"train": rows, "max_prompt_tokens": 2, "overlong": "truncate"}
    found = harness.train(rr.Experiment(graph, data, batch_size=3), pool, PLAN, steps=1)
    (metrics,), samples = found.metrics, found.samples
    options = {"baseline": True, "normalize_std": False}
    for sample, advantage in zip(samples, within_groups(options, samples, None), strict=True):
        length = len(sample["response"])
        assert (sample["ground_truth"], sample["data_source"]) == (str(sample["row"]), "toy")
        assert sample["reward/explained"] == length
        assert sample["reward"] == pytest.approx(2 * length + sample["reward/liked"], abs=1e-5)
        assert sample["reward_extras"] == f'{{"explained": {{"why": "{length} letters"}}}}'
        assert sample["advantage"] == pytest.approx(advantage.item(), abs=1e-4)
    assert all(sample["prompt"] == tiny.tokenizer().decode(sample["prompt_ids"]) for sample in samples)
    assert any(rows[sample["row"]]["prompt"] not in sample["prompt"] for sample in samples)
    assert not [name for name in metrics if name.startswith("source/")]
    spread = torch.tensor([sample["reward"] for sample in samples]).std(correction=0)
    assert metrics["reward_std"] == pytest.approx(spread.item(), rel=1e-5)
    assert metrics["max_response_tokens"] == max(len(sample["response_ids"]) for sample in samples)
    assert 0 < metrics["actor_gen_seconds"] + metrics["actor_train_seconds"] <= metrics["step_seconds"]
