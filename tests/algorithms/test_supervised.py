"""SFT, DPO and the reward model."""

import math
from functools import partial

import pytest
import torch
from torch.nn.functional import logsigmoid

import rlhf_ray as rr

from .. import harness, plain, tiny
from ..harness import OPTIMIZER

PAIRS = [
    {"prompt": prompt, "chosen": chosen, "rejected": rejected, "margin": margin}
    for prompt, chosen, rejected, margin in [
        ("the sun:", "is hot", "is cold and far", 0.5),
        ("a:", "b", "cccccccc", 0),
        ("once upon:", "a time there was", "x", 1.5),
        ("stop:", "now", "never", None),
        ("out:", "of time", "of luck", 0.1),
    ]
]
TEXTS = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in PAIRS]
LAYOUT = {"devices": "0-3", "dp": 2, "pp": 2, "micro_batch_tokens": 12}


def encode(text):
    return tiny.tokenizer().encode(text)


def sides(row):
    return [(encode(row["prompt"]), [*encode(row[side]), tiny.EOS_ID]) for side in ("chosen", "rejected")]


def check(graph, rows, pool, pins, role, model, loss, **data):
    """Two steps over all rows, and an evaluation on them, against `loss()`; then the same under `pins`."""
    experiment = rr.Experiment(graph, {"train": rows, "eval": rows, **data}, batch_size=len(rows))
    with harness.start(experiment, pool, pins) as run:
        found, evaluated = harness.result(run, list(run.steps(2))), run.evaluate()
    adam = plain.adamw(model)
    for metrics in found.metrics:
        wanted = plain.update(model, adam, loss())
        assert (metrics["loss"], metrics["grad_norm"]) == pytest.approx(wanted, rel=1e-3, abs=1e-5)
    harness.assert_weights(found.weights[role], model)
    assert evaluated["eval_loss"] == pytest.approx(loss().item(), rel=1e-3, abs=1e-5)
    harness.assert_same(harness.train(experiment, pool), found)
    return found, evaluated


def sft_loss(actor):
    return -torch.cat([plain.logprobs(actor, *sides(row)[0]) for row in PAIRS]).mean()


def test_sft(models, pool):
    actor = plain.language_model(models.actor)
    graph = rr.algorithms.sft({"path": models.actor, **OPTIMIZER})
    check(graph, TEXTS, pool, {"actor_train": LAYOUT}, "actor", actor, partial(sft_loss, actor))


def test_dpo(models, pool):
    actor, ref = plain.language_model(models.actor), plain.language_model(models.actor).requires_grad_(False)

    def loss():
        gains = [
            [(plain.logprobs(actor, *s) - plain.logprobs(ref, *s)).sum() for s in sides(row)] for row in PAIRS
        ]
        return -torch.stack([logsigmoid(0.05 * (chosen - rejected)) for chosen, rejected in gains]).mean()

    graph = rr.algorithms.dpo({"path": models.actor, **OPTIMIZER}, beta=0.05)
    pins = {"actor_train": LAYOUT, "ref_inf": {"devices": "1-3", "tp": 3}}
    found, _ = check(graph, PAIRS, pool, pins, "actor", actor, loss)
    assert found.metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert found.metrics[1]["margin"] > 0.1


def test_reward_model(models, pool):
    model = plain.classifier(models.reward)

    def leads():
        scores = [[plain.head(model, prompt + rest)[-1] for prompt, rest in sides(row)] for row in PAIRS]
        return torch.stack([chosen - rejected for chosen, rejected in scores])

    def loss():
        return -logsigmoid(leads() - torch.tensor([row["margin"] or 0.0 for row in PAIRS])).mean()

    graph = rr.algorithms.reward_model({"path": models.reward, **OPTIMIZER})
    _, evaluated = check(graph, PAIRS, pool, {"reward_train": LAYOUT}, "reward", model, loss)
    assert evaluated["eval_accuracy"] == pytest.approx((leads() > 0).float().mean().item())


def test_a_reward_models_export_is_ppos_reward_and_critic(models, pool, tmp_path):
    experiment = rr.Experiment(rr.algorithms.reward_model({"path": models.actor, **OPTIMIZER}), PAIRS)
    with harness.start(experiment, pool, {"reward_train": {"devices": "0-1", "tp": 2}}) as run:
        list(run.steps(1))
        run.export("reward", tmp_path / "reward")
    model = plain.classifier(tmp_path / "reward")
    assert model.config.num_labels == 1

    critic = {"path": tmp_path / "reward", "lr": 0}
    graph = rr.algorithms.ppo(models.actor, [{"model": tmp_path / "reward"}], harness.GENERATION, critic)
    found = harness.train(rr.Experiment(graph, harness.PROMPTS, batch_size=4), pool, steps=1)
    for sample in found.samples:
        ids, end = sample["prompt_ids"] + sample["response_ids"], model.config.eos_token_id
        wanted = plain.head(model, ids if ids[-1] == end else [*ids, end])[-1]  # as its pairs ended
        assert sample["reward"] == pytest.approx(wanted.item(), abs=1e-4)
    harness.assert_weights(found.weights["critic"], model)


def test_a_models_settings_reach_its_optimizer(models, pool):
    adam = {"betas": (0.5, 0.8), "weight_decay": 0.5, **OPTIMIZER}
    graph = rr.algorithms.sft({"path": models.actor, "max_grad_norm": 0.1, "warmup_steps": 3, **adam})
    found = harness.train(rr.Experiment(graph, TEXTS, batch_size=len(TEXTS)), pool, steps=2)

    actor = plain.language_model(models.actor)
    matrices, vectors = ([each for each in actor.parameters() if each.ndim == ndim] for ndim in (2, 1))
    optimizer = torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0}], **adam)
    warmup = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: (done + 1) / 3)
    for _ in range(2):
        optimizer.zero_grad()
        sft_loss(actor).backward()
        torch.nn.utils.clip_grad_norm_(actor.parameters(), 0.1)
        optimizer.step()
        warmup.step()
    harness.assert_weights(found.weights["actor"], actor)
