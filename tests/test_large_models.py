"""Whole runs under expert and context parallelism, in interleaved pipelines, and with the sampler's routing."""

import numpy as np
import pytest
import torch

import rlhf_ray as rr
from planner.errors import PlanError
from planner.geometry.layout import Layout, Placement
from rlhf_ray.engines.messages import SamplingParams, TokenBatch
from rlhf_ray.graph.nodes import BATCH, InferNode, Sequences, Value
from rlhf_ray.models.describe import describe_model
from rlhf_ray.worker.minibatches import deal_call
from rlhf_ray.worker.requests import BatchRequest

from . import harness, scores, tiny
from .engines import plain, ranks
from .harness import GENERATION, OPTIMIZER, PROMPTS

ALL = {"devices": "0-3"}
SPREAD = {
    "actor_gen": ALL | {"dp": 2, "pp": 2, "ep": 2},
    "ref_inf": ALL | {"cp": 4, "ep": 2, "zero": 3},
    "actor_train": ALL | {"dp": 2, "cp": 2, "ep": 4, "zero": 1},
}
OTHER = {
    "actor_gen": ALL | {"dp": 4, "ep": 4},
    "ref_inf": ALL | {"dp": 4, "ep": 4},
    "actor_train": ALL | {"tp": 2, "cp": 2, "ep": 2, "zero": 3},
}


def grpo(path, algorithm=None, **generation):
    generation = GENERATION | {"samples_per_prompt": 3} | generation
    graph = rr.algorithms.grpo(
        {"path": path, **OPTIMIZER, "lr": 0.002},
        [scores.vowels],
        generation,
        kl_coef=0.05,
        minibatches=2,
        **algorithm or {},
    )
    return rr.Experiment(graph, PROMPTS, batch_size=3)


def assert_resumes(experiment, pool, tmp_path, before, after):
    wanted = harness.train(experiment, pool, steps=3)
    with harness.start(experiment, pool, before) as run:
        steps = list(run.steps(2))
        run.save(tmp_path / "checkpoint")
    with harness.start(experiment, pool, after) as run:
        run.restore(tmp_path / "checkpoint")
        harness.assert_same(harness.result(run, steps + list(run.steps(1))), wanted)


@pytest.mark.parametrize("family", ["deepseek_v3", pytest.param("qwen3_5_moe", marks=pytest.mark.slow)])
def test_a_checkpoint_resumes_under_another_ep_and_cp(pool, tmp_path, family):
    experiment = grpo(tiny.save_model(tmp_path / "model", family))
    assert_resumes(experiment, pool, tmp_path, SPREAD, OTHER)


def test_a_checkpoint_resumes_under_another_interleaving(pool, tmp_path):
    path = tiny.save_model(tmp_path / "model", num_hidden_layers=7, tie_word_embeddings=True)
    experiment = grpo(path)
    before = {
        "actor_gen": ALL | {"dp": 2, "pp": 2},
        "ref_inf": {"devices": "1-3", "pp": 3, "vpp": 2, "micro_batch_tokens": 12},
        "actor_train": ALL | {"dp": 2, "pp": 2, "vpp": 2, "zero": 3, "micro_batch_tokens": 12},
    }
    after = before | {"actor_train": ALL | {"tp": 2, "pp": 2, "vpp": 3, "micro_batch_tokens": 12}}
    assert_resumes(experiment, pool, tmp_path, before, after)


class Echo:
    def reset(self, seed=None):
        return "go", {}

    def step(self, action):
        return "again", 0.0, False, False, {}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["nemotron_h", "deepseek_v3"])
def test_episodes_with_replay_under_shared_experts(pool, tmp_path, family):
    turns = {"environment": Echo, "max_turns": 2, "max_turn_tokens": 4, "max_new_tokens": 20}
    experiment = grpo(tiny.save_model(tmp_path, family), routing_replay=True, **turns)
    wanted = harness.train(experiment, pool)
    assert wanted.metrics[0]["logprob_gap"] < 1e-5
    harness.assert_same(harness.train(experiment, pool, SPREAD), wanted)


@pytest.mark.slow
def test_partial_rollouts_keep_their_routes(pool, tmp_path):
    path, lagging = tiny.save_model(tmp_path, "qwen3_moe"), {"max_staleness": 2}
    experiment = grpo(path, lagging, routing_replay=True, partial_rollouts=True)
    wanted = harness.train(experiment, pool, steps=3)
    pins = {name: OTHER.get(name, OTHER["actor_train"]) for name in harness.one_device(experiment)}
    harness.assert_same(harness.train(experiment, pool, pins, steps=3), wanted)
    free = harness.train(grpo(path, lagging, partial_rollouts=True), pool, steps=3)
    with pytest.raises(AssertionError):
        harness.assert_same(free, wanted)


def test_replay_takes_the_samplers_experts_whatever_the_router_now_says(tmp_path):
    old, new = (tiny.save_model(tmp_path / str(seed), "qwen3_moe", seed) for seed in (0, 1))
    sampling, (prompt,) = SamplingParams(6, records_routes=True), ranks.prompts_and_keys([5], 1)[0]
    response = ranks.run_generate(ranks.alone(), describe_model(old, head="lm"), [5], 1, sampling)[0]
    tokens, routes = np.append(prompt, response.tokens), torch.tensor(response.routes).long().view(6, 3, 2)
    logits = plain.load(old)(plain.ids(tokens), output_router_logits=True).router_logits
    assert torch.equal(routes, torch.stack([each[4:-1].topk(2).indices for each in logits], 1))

    def forced(layer):
        def hook(_, __, output):
            logits, _, chosen = output
            chosen = torch.cat([chosen[:4], routes[:, layer], chosen[-1:]])
            return logits, logits.softmax(-1).gather(1, chosen), chosen

        return hook

    reference = plain.load(new).requires_grad_(False)
    for number, layer in enumerate(reference.model.layers):
        layer.mlp.gate.register_forward_hook(forced(number))
    batch = TokenBatch([tokens], [np.arange(11) >= 5], np.zeros(1), routes=[response.routes.ravel()])
    found = ranks.run_infer(ranks.alone(), describe_model(new, head="lm"), batch, "logprobs")
    plain.assert_close([found[0]], plain.logprobs(reference, batch))


def test_a_replica_is_sent_only_its_own_samples(models):
    batch, values = (
        ranks.sequences([(4, (3, 3))] * 4),
        [Value(BATCH, name, 2) for name in ("tokens", "trained")],
    )
    ids = [divmod(number, 2) for number in range(8)]
    columns = {
        value.key: dict(zip(ids, entries, strict=True))
        for value, entries in zip(values, (batch.tokens, batch.mask), strict=True)
    }
    request = BatchRequest(InferNode("ref_inf", "ref", Sequences(*values), "logprobs"), None)
    shares = deal_call(
        request, columns, describe_model(models.actor, head="lm").shape, Placement(range(4), Layout(dp=4))
    )
    assert sorted(list(sent[values[0].key]) for sent, _ in shares) == [ids[n : n + 2] for n in range(0, 8, 2)]


@pytest.mark.parametrize(
    ("call", "pin", "words"),
    [
        ("actor_gen", {"cp": 4}, "inference and training"),
        ("actor_gen", {"dp": 4, "ep": 2, "tail_replicas": 1}, "no replica can run alone"),
        ("actor_train", {"dp": 2, "pp": 2, "ep": 4}, "ep 4 does not divide the 2 devices"),
        ("actor_train", {"ep": 4}, "ep adds no devices"),
    ],
)
def test_degrees_that_cannot_run_are_refused(tmp_path, call, pin, words):
    with pytest.raises(PlanError, match=words):
        grpo(tiny.save_model(tmp_path, "mixtral")).plan(harness.CLUSTER, {call: ALL | pin})


def test_a_dense_model_takes_neither_ep_nor_replay(models):
    with pytest.raises(PlanError, match="0 experts"):
        grpo(models.actor).plan(harness.CLUSTER, {"actor_train": ALL | {"dp": 4, "ep": 2}})
    with pytest.raises(rr.JobError, match="routing_replay needs a model with experts"):
        grpo(models.actor, routing_replay=True).setup.prepared.samplings  # noqa: B018


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "lora"), [("qwen3_5_moe", None), ("qwen3_next", {"rank": 2}), ("gemma3", None)]
)
def test_a_checkpoint_from_the_stock_path_resumes_in_its_family(pool, tmp_path, family, lora):
    """The first release ran these families there."""
    actor = {"path": tiny.save_model(tmp_path / "model", family), "lora": lora, **OPTIMIZER, "lr": 0.002}
    rows = [{"text": row["prompt"] * 2} for row in PROMPTS]
    stock, ours = (
        rr.Experiment(rr.algorithms.sft(actor | {"stock": each}), rows, batch_size=2)
        for each in (True, False)
    )
    with harness.start(stock, pool, {"actor_train": {"devices": "0-1", "dp": 2, "zero": 1}}) as run:
        list(run.steps(2))
        run.save(tmp_path / "checkpoint")
        wanted = [step.metrics["loss"] for step in run.steps(2)]
    with harness.start(ours, pool, {"actor_train": ALL | {"tp": 2, "pp": 2}}) as run:
        run.restore(tmp_path / "checkpoint")
        assert [step.metrics["loss"] for step in run.steps(2)] == pytest.approx(wanted, rel=1e-5)
