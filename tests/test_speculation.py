"""Drafts in whole runs, and the drafters that are refused."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

import rlhf_ray as rr
from planner.engines.drafting import DraftTally
from rlhf_ray.driver.draft_tuning import WINDOW, DraftTuner
from rlhf_ray.jobfile import load_job

from . import harness, scores, tiny
from .harness import CLUSTER, GENERATION, OPTIMIZER, PROMPTS


def grpo(actor, **generation):
    settings = GENERATION | {"samples_per_prompt": 3, "max_new_tokens": 24} | generation
    graph = rr.algorithms.grpo({"path": actor, **OPTIMIZER}, [scores.vowels], settings)
    return rr.Experiment(graph, PROMPTS, batch_size=4)


@pytest.mark.slow
@pytest.mark.parametrize("drafter", ["suffix", "model"])
def test_a_run_with_drafts_equals_one_device_without(drafter, models, pool):
    wanted = harness.train(grpo(models.actor, drafter="none", temperature=0.3), pool, steps=3)
    experiment = grpo(models.actor, drafter=models.actor if drafter == "model" else drafter, temperature=0.3)
    trainer = {"actor_train": {"devices": [0]}}
    first = trainer | {"actor_gen": {"devices": "0-3", "dp": 2, "pp": 2, "draft_tokens": 3}}
    second = trainer | {"actor_gen": {"devices": "1-2", "tp": 2, "draft_tokens": 1}}
    with harness.start(experiment, pool, first) as run:
        steps = list(run.steps(2))
        run.apply(experiment.plan(CLUSTER, second))
        steps += run.steps(1)
        harness.assert_same(harness.result(run, steps), wanted)
    acceptances = [step.metrics["draft_acceptance"] for step in steps]
    assert all(0 < share <= 1 for share in acceptances)
    # The drafter is the actor as it began.
    assert (acceptances[0] == 1) == (drafter == "model")


@pytest.mark.slow
def test_a_run_stops_drafts_that_lose_and_tries_them_again_later(models, pool):
    experiment = grpo(models.actor)
    with harness.start(experiment, pool) as run:
        planned = run.plan.draft_schedules["actor_gen"]
        tuner = DraftTuner(run.driver)
        (step,) = run.steps(1)
        assert planned and step.drafts["actor_gen"].tried
        for _ in range(2):
            tuner.observe(replace(step, drafts={"actor_gen": DraftTally(tried=5000, accepted=10)}))
        (step,) = run.steps(1)
        assert run.plan.draft_schedules == {"actor_gen": ()} and "draft_acceptance" not in step.metrics
        for _ in range(WINDOW):
            tuner.observe(step)
        assert run.plan.draft_schedules["actor_gen"] == planned


def test_a_drafter_with_another_tokenizer_is_refused_by_planning(models, tmp_path):
    small = Path(tiny.save_model(tmp_path))
    tokenizer = json.loads((small / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (small / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(
        rr.JobError, match=r"generation.drafter: .* has another tokenizer .* is 'b', and not 'a'"
    ):
        grpo(models.actor, drafter=str(small)).plan(CLUSTER)


def test_a_drafter_that_is_not_there_is_named(models):
    with pytest.raises(rr.JobError, match=r"generation\.drafter: Model /no/such/model is not a folder"):
        grpo(models.actor, drafter="/no/such/model").plan(CLUSTER)


def test_a_recurrent_model_has_no_drafts_on_the_built_in_engine(models, tmp_path):
    recurrent = tiny.save_model(tmp_path, "nemotron_h")
    assert grpo(recurrent).plan(CLUSTER).draft_schedules == {}
    with pytest.raises(rr.JobError, match="actor has recurrent layers"):
        grpo(recurrent, drafter="suffix", engine="builtin").plan(CLUSTER)
    with pytest.raises(rr.JobError, match="the drafter has recurrent layers"):
        grpo(models.actor, drafter=recurrent, engine="builtin").plan(CLUSTER)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("none", "none"),
        ("None", "none"),
        ("null", "none"),
        ("false", "none"),
        ("MTP", "mtp"),
        ("small", None),
    ],
)
def test_a_drafter_is_a_word_or_a_path_beside_the_job(written, meant, tmp_path):
    (tmp_path / "small").mkdir()
    (tmp_path / "job.yaml").write_text(
        f"algorithm: grpo\nmodels: {{actor: a/b}}\ndata: rows.jsonl\ngeneration:\n  drafter: {written}\n"
    )
    assert load_job(tmp_path / "job.yaml").generation.drafter == (meant or str(tmp_path / "small"))
