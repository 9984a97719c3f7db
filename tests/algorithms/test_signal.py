"""Whole steps whose rewards fail or do not apply, and updates whose ratios and rates must be exact."""

import itertools

import pytest
import torch

import rlhf_ray as rr
from rlhf_ray.algorithms.kto import mismatched

from .. import harness, scores
from ..harness import CLUSTER, GENERATION, OPTIMIZER, PROMPTS

pytestmark = pytest.mark.slow

FUSSY = {"function": scores.fussy, "max_failure_rate": 0.6}
APART = {"actor_gen": {"devices": "0-1", "dp": 2}, "actor_train": {"devices": "2-3", "dp": 2}}


def grpo(models, rewards, **options):
    generation = GENERATION | {"samples_per_prompt": 8}
    return rr.algorithms.grpo({"path": models.actor, **OPTIMIZER}, rewards, generation, **options)


def groups(samples):
    return [list(group) for _, group in itertools.groupby(samples, lambda each: (each["step"], each["row"]))]


def test_garbage_ranks_last_in_training_and_in_evaluation(models, pool, said):
    evaluation = {"samples_per_prompt": 8, "pass_at": 1}
    job = rr.Experiment(
        grpo(models, [FUSSY]), {"train": PROMPTS, "eval": PROMPTS}, batch_size=4, evaluation=evaluation
    )
    with harness.start(job, pool) as run:
        (step,) = run.steps(1)
        evaluated, held_out = run.driver.evaluate()
    samples = step.samples.to_pylist()
    garbage = [each for each in samples if scores.kind_of(each["response_ids"]) == "garbage"]
    assert garbage == [each for each in samples if each["failure"] == "sample"]
    assert step.metrics["reward_failures"] == len(garbage) > 0
    assert all(each["failure_reason"].endswith("this is no number") for each in garbage)
    for group in groups(samples):
        lowest = min(each["advantage"] for each in group)
        assert all(each["advantage"] == lowest < 0 for each in group if each in garbage)
    assert sum("this is no number" in text for text in said) == 1

    kinds = [scores.kind_of(ids) for ids in held_out["response_ids"].to_pylist()]
    assert evaluated["eval_pass@1"] == pytest.approx(kinds.count("right") / 64)
    assert evaluated["eval_reward"] == pytest.approx(2.5 * kinds.count("right") / 64 - 1)
    assert evaluated["eval_reward_failures"] == kinds.count("garbage")


def test_an_evaluation_counts_garbage_and_does_not_stop_for_it(models, pool):
    graph = grpo(models, [{"function": scores.fussy, "max_failure_rate": 0.01}])
    job = rr.Experiment(
        graph, {"train": PROMPTS, "eval": PROMPTS}, batch_size=4, evaluation={"samples_per_prompt": 8}
    )
    with harness.start(job, pool) as run:
        assert 1 < run.evaluate()["eval_reward_failures"] < 64


def test_filter_on_drops_groups_that_differ_only_in_another_reward(models, pool):
    graph = grpo(
        models, [scores.every_third_row, scores.vowels], dynamic_sampling=True, filter_on="every_third_row"
    )
    job = rr.Experiment(graph, {"train": PROMPTS, "shuffle": False}, batch_size=3)
    assert [group[0]["row"] for group in groups(harness.train(job, pool, steps=1).samples)] == [0, 3, 6]


def test_failures_among_the_last_samples_stop_no_plan(models, pool):
    """All of them are in the last chunk of a streamed step."""
    reward = {
        "function": scores.fails_on_the_longest,
        "chunk_size": 64,
        "processes": 1,
        "max_failure_rate": 0.04,
    }
    job = rr.Experiment(grpo(models, [reward]), PROMPTS, batch_size=8)
    wanted = harness.train(job, pool, steps=1)
    assert wanted.metrics[0]["reward_failures"] == 2
    with rr.Run(job, job.plan(CLUSTER, APART, streaming=True), 30, 120, pool) as run:
        (step,) = run.steps(1)
        assert [event.task for event in step.events].count("fails_on_the_longest") > 1
        harness.assert_same(harness.result(run, [step]), wanted)


@pytest.mark.parametrize("batch_size", [2, 8])
def test_an_evaluation_knows_its_step_and_not_its_batches(batch_size, models, pool):
    rewards = [scores.first_rows_only, scores.last_rows_only, scores.finished_steps]
    graph = rr.algorithms.remax(models.actor, rewards, GENERATION)
    job = rr.Experiment(graph, {"train": PROMPTS, "eval": PROMPTS}, batch_size=batch_size)
    with harness.start(job, pool) as run:
        list(run.steps(1))
        found = run.evaluate()
    assert [found[f"eval_reward/{reward.__name__}"] for reward in rewards] == [0.2, 1, 1]


@pytest.mark.parametrize("layout", [{"devices": [0]}, {"devices": "0-3", "dp": 2, "pp": 2, "zero": 3}])
def test_in_bfloat16_no_ratio_is_clipped_before_the_weights_move(layout, models, pool):
    generation = GENERATION | {"samples_per_prompt": 4}
    graph = rr.algorithms.gspo(
        {"path": models.actor, "lr": 1e-12}, [scores.vowels], generation, minibatches=2, update_epochs=2
    )
    job = rr.Experiment(graph, PROMPTS, batch_size=4, dtype="bfloat16")
    pins = {"actor_gen": {"devices": "0-1", "tp": 2}, "actor_train": layout}
    (metrics,) = harness.train(job, pool, pins, steps=1).metrics
    assert metrics["logprob_gap"] > 4e-4, "the sampler's own would be outside the clip"
    assert (metrics["clip_fraction"], metrics["ratio"]) == (0, 1)


def test_the_pass_for_old_logprobs_is_priced_where_it_runs(models):
    def seconds(dtype, **options):
        job = rr.Experiment(grpo(models, [scores.vowels], minibatches=4, **options), PROMPTS, dtype=dtype)
        return job.plan(CLUSTER, harness.one_device(job)).call_seconds["actor_train"]

    assert seconds("bfloat16") > 1.1 * seconds("bfloat16", importance_cap=2)
    assert seconds("float32") == pytest.approx(seconds("float32", importance_cap=2))


@pytest.mark.parametrize(("cap", "weight"), [(None, 2.0), (0, 1.0)])
def test_a_sampler_that_rounds_otherwise_is_corrected_by_default(cap, weight, models):
    loss = grpo(models, [scores.vowels], importance_cap=cap).definition.nodes["actor_train"].rounded.loss
    outputs = rr.Outputs(torch.ones(1, 1, dtype=torch.bool), torch.tensor([[-1.0]]), torch.zeros(1, 1))
    terms, _ = loss(outputs, advantages=torch.ones(1), sampled=torch.tensor([[-3.0]]))
    assert terms.item() == -weight


def test_a_schedule_reaches_its_floor_when_tied_rows_use_up_the_epochs(models, pool):
    actor = {"path": models.actor, "lr": 0.01, "schedule": "cosine"}
    graph = rr.algorithms.grpo(actor, [scores.every_third_row], GENERATION, dynamic_sampling=True)
    job = rr.Experiment(graph, {"train": PROMPTS, "shuffle": False}, batch_size=3, epochs=6)
    with harness.start(job, pool) as run:
        rates = [step.metrics["lr"] for step in run.steps()]
    assert rates == sorted(rates, reverse=True) and len(rates) == 7
    assert rates[-1] == pytest.approx(rr.Model(**actor).lr_at(7, 7))


def test_a_kto_row_that_is_alone_gets_the_completion_of_the_step_before():
    state, trained = {}, torch.tensor([[False, True, True]])
    assert mismatched(torch.tensor([[1, 2, 3]]), trained, state)[2] is False
    (tokens,), (mask,), paired = mismatched(torch.tensor([[4, 5, 6]]), trained, state)
    assert (tokens.tolist(), mask.tolist(), paired) == ([4, 2, 3], [False, True, True], True)
