"""What can happen between steps (saving, restoring, another plan, evaluation) leaves the result alone."""

import json
import math

import pytest
import torch

import rlhf_ray as rr
from rlhf_ray.driver.manifest import DamagedCheckpointError
from tests.placements import random_placements

from . import harness, plain, scores, tiny
from .harness import CLUSTER, GENERATION, OPTIMIZER, PROMPTS

pytestmark = pytest.mark.slow

CALLS = ("actor_gen", "ref_inf", "critic_inf", "actor_train", "critic_train")
DP = {name: {"devices": "0-1", "dp": 2} for name in CALLS} | {
    "actor_train": {"devices": "0-2", "dp": 3, "zero": 1}
}
TP = {name: {"devices": "2-3", "tp": 2} for name in CALLS} | {
    "actor_gen": {"devices": "0-1", "pp": 2, "offload": True},
    "actor_train": {"devices": "0-3", "dp": 2, "tp": 2, "zero": 3, "offload": True},
}


def ppo(models, lag=0):
    """With all that has a state: Adam, a schedule, the KL controller, normalisers, an average, and epochs."""
    graph = rr.algorithms.ppo(
        actor={"path": models.actor, "schedule": "cosine", "warmup_steps": 1, **OPTIMIZER},
        critic=OPTIMIZER,
        ref={"ema": 0.5},
        rewards=[scores.vowels],
        generation=GENERATION,
        kl_target=0.01,
        kl_horizon=10,
        max_staleness=lag,
    )
    return rr.Experiment(graph, {"train": PROMPTS, "eval": PROMPTS[:7]}, batch_size=4, steps=5)


@pytest.fixture(scope="module")
def cache():
    return {}


@pytest.fixture(params=[0, 2], ids=["on policy", "lag 2"])
def straight(request, cache, models, pool):
    lag = request.param
    if lag not in cache:
        cache[lag] = harness.train(ppo(models, lag), pool, steps=5)
    return lag, cache[lag]


def test_a_run_resumed_twice_under_other_plans_equals_a_straight_one(straight, models, pool, tmp_path):
    lag, wanted = straight
    steps = []
    for pins, count in ((DP, 2), (TP, 1), (None, 2)):  # the first stop is at an epoch's end
        with harness.start(ppo(models, lag), pool, pins) as run:
            if steps:
                run.restore(tmp_path / "checkpoint")
            steps += run.steps(count)
            run.save(tmp_path / "checkpoint")
            found = harness.result(run, steps)
    harness.assert_same(found, wanted)
    rows = [sample["row"] for sample in found.samples]
    assert sorted(rows[:8]) == sorted(rows[8:16]) == list(range(8)) and rows[:8] != rows[8:16]
    assert [m["lr"] for m in found.metrics] == pytest.approx(
        [0.01, *(0.005 * (1 + math.cos(math.pi * step / 4)) for step in range(4))]
    )


def test_another_plan_and_an_evaluation_in_mid_run_change_nothing(straight, models, pool):
    lag, wanted = straight
    experiment, steps = ppo(models, lag), []
    with harness.start(experiment, pool, DP) as run:
        for step in run.steps():
            steps.append(step)
            if step.number in (1, 3):
                run.apply(experiment.plan(CLUSTER, TP if step.number == 1 else DP))
            if step.number in (2, 3):
                assert run.evaluate() == run.evaluate()
        harness.assert_same(harness.result(run, steps), wanted)


@pytest.mark.parametrize("kind", ["dense", "experts", "lora"])
def test_plans_drawn_from_the_whole_search_space_equal_one_device(kind, pool, tmp_path):
    path = tiny.save_model(tmp_path, "qwen3_moe" if kind == "experts" else "qwen3", tie_word_embeddings=True)
    extra = {"dense": {}, "experts": {"balance_coef": 0.1}, "lora": {"lora": {"rank": 2}}}[kind]
    generation = GENERATION | {"samples_per_prompt": 2}
    graph = rr.algorithms.ppo(
        {"path": path, **extra, **OPTIMIZER}, [scores.vowels], generation, extra | OPTIMIZER
    )
    experiment = rr.Experiment(graph, PROMPTS, batch_size=3)
    wanted = harness.train(experiment, pool)
    for seed in range(4):
        drawn = random_placements(experiment.setup.dataflow, rr.Cluster(1, 4), seed + 10 * len(kind))
        harness.assert_same(harness.train(experiment, pool, drawn), wanted)


def test_evaluation_scores_every_row_once_with_a_classifier_that_has_its_own_tokenizer(models, pool):
    from transformers import AutoTokenizer

    rewards = [{"model": models.encoder, "label": "positive", "weight": 2}, lambda answer, **_: answer]
    graph = rr.algorithms.generate(models.actor, {"max_new_tokens": 4, "temperature": 0}, rewards)
    experiment = rr.Experiment(graph, {"train": PROMPTS[:7], "eval": PROMPTS[:7]}, batch_size=3, epochs=1)
    pins = {name: {"devices": "0-2", "dp": 3} for name in ("actor_gen", "reward_inf")}
    with harness.start(experiment, pool, pins) as run:
        samples, evaluated = harness.result(run, list(run.steps())).samples, run.evaluate()
    model, tokenizer = plain.classifier(models.encoder), AutoTokenizer.from_pretrained(models.encoder)
    wanted = [
        2
        * model(torch.tensor([tokenizer.encode(s["prompt"] + s["response"])])).logits.softmax(-1)[0, 1].item()
        + row
        for row, s in enumerate(samples)
    ]
    assert [sample["row"] for sample in samples] == list(range(7))
    assert [sample["reward"] for sample in samples] == pytest.approx(wanted, abs=1e-4)
    assert evaluated["eval_reward"] == pytest.approx(sum(wanted) / 7, abs=1e-4)
    assert evaluated["eval_reward/lambda"] == 3
    assert all(s["truncated"] == (s["response_ids"][-1] != tiny.EOS_ID) for s in samples)


def test_calls_on_disjoint_devices_run_at_once(models, pool):
    """Each loss waits for the other's file, so the step can end only if the two calls overlap."""
    import tempfile
    import time
    from pathlib import Path

    def meet(folder, mine, theirs):
        def loss(outputs):
            Path(folder, mine).touch()
            deadline = time.monotonic() + 30
            while not Path(folder, theirs).exists():
                assert time.monotonic() < deadline
                time.sleep(0.01)
            return -outputs.logprobs

        return loss

    with tempfile.TemporaryDirectory() as folder:
        graph = rr.Graph()
        graph.model("actor", models.actor).train(meet(folder, "a", "b"), graph.texts)
        graph.model("twin", models.actor).train(meet(folder, "b", "a"), graph.texts)
        pins = {"actor_train": {"devices": [0]}, "twin_train": {"devices": [3]}}
        with harness.start(rr.Experiment(graph, [{"text": "on the table"}]), pool, pins) as run:
            (step,) = run.steps(1)
    first, second = step.events
    assert max(first.start, second.start) < min(first.end, second.end)
    assert step.metrics["loss"] == step.metrics["twin_loss"]


def sft(models, loss=lambda outputs: -outputs.logprobs, dtype="auto", **actor):
    graph = rr.Graph()
    graph.model("actor", models.actor, **actor).train(loss, graph.texts)
    return rr.Experiment(graph, [{"text": "on the table"}], batch_size=1, dtype=dtype)


def test_gradients_that_stay_infinite_stop_the_run_and_never_reach_the_weights(models, pool):
    experiment = sft(models, lambda outputs: outputs.logprobs * math.inf)
    with harness.start(experiment, pool, {"actor_train": {"devices": "0-1", "dp": 2}}) as run:
        with pytest.raises(rr.RunError, match="gradient of actor was not finite in 3 steps"):
            list(run.steps(10))
        harness.assert_weights(harness.exported(run, "actor"), plain.language_model(models.actor))


def test_a_loss_that_takes_its_own_mean_is_refused_with_the_call_and_the_cause(models, pool):
    with pytest.raises(
        rr.RunError, match=r"(?s)actor_train of step 1 failed on device 0.*one term per token"
    ):
        harness.train(sft(models, lambda outputs: outputs.logprobs.mean()), pool)


def test_small_bfloat16_updates_add_up_across_a_resume(models, pool, tmp_path):
    from safetensors.torch import load_file

    for first in (True, False):
        with harness.start(sft(models, dtype="bfloat16", lr=1e-6), pool) as run:
            if not first:
                run.restore(tmp_path / "checkpoint")
            list(run.steps(20))
            run.save(tmp_path / "checkpoint")
    saved = load_file(tmp_path / "checkpoint" / "actor-00000.safetensors")
    master = next(tensor for key, tensor in saved.items() if key.startswith("weights|embedding|"))
    moved = (master - plain.language_model(models.actor).lm_head.weight).abs()
    assert moved.median().item() == pytest.approx(40e-6, rel=0.05)


def test_a_damaged_or_newer_or_foreign_checkpoint_is_refused(models, pool, tmp_path):
    path = tmp_path / "checkpoint"
    with harness.start(sft(models), pool) as run:
        run.save(path)
        manifest = json.loads((path / "manifest.json").read_text())
        for change, message in (({"version": 99}, "version 99"), ({"models": {}}, "other models")):
            (path / "manifest.json").write_text(json.dumps(manifest | change))
            with pytest.raises(rr.JobError, match=message):
                run.restore(path)
        (path / "manifest.json").write_text(json.dumps(manifest))
        run.save(path)
        with (path / "actor-00000.safetensors").open("r+b") as file:
            file.seek(-100, 2)
            file.write(b"\x01\x02")
        with pytest.raises(DamagedCheckpointError, match=r"actor-00000\.safetensors"):
            run.restore(path)
        with pytest.raises(rr.JobError, match="not an earlier export"):
            run.export("actor", tmp_path)


def test_200_steps_leave_the_driver_and_the_object_store_flat(models, pool):
    import gc

    import ray

    def held():
        gc.collect()
        references = ray._private.worker.global_worker.core_worker.get_all_reference_counts()
        return len(gc.get_objects()), len(references)

    graph = rr.algorithms.grpo(models.actor, [scores.vowels], {"max_new_tokens": 2, "samples_per_prompt": 2})
    with harness.start(rr.Experiment(graph, PROMPTS, batch_size=1), pool) as run:
        assert sum(1 for _ in run.steps(40)) == 40
        objects, references = held()
        assert sum(1 for _ in run.steps(160)) == 160
        assert held()[0] < objects + 800 and held()[1] < references + 40


def test_reallocation_leaves_the_generators_weights_at_their_addresses(models, pool):
    def addresses(worker):
        return [tensor.data_ptr() for tensor in worker._replicas["actor_gen"].weights().values()]

    graph = rr.algorithms.grpo(models.actor, [scores.vowels], GENERATION)
    pins = {"actor_gen": {"devices": [0]}, "actor_train": {"devices": "1-2", "tp": 2}}
    with harness.start(rr.Experiment(graph, PROMPTS, batch_size=1), pool, pins) as run:
        before = pool.run("a test", lambda _, worker: worker.__ray_call__.remote(addresses), [0])
        assert all(step.metrics["reallocated_bytes"] for step in run.steps(3))
        assert pool.run("a test", lambda _, worker: worker.__ray_call__.remote(addresses), [0]) == before
