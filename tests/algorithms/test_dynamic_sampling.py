"""Dynamic sampling trains the first rows whose groups are not tied, whatever the plan."""

import pytest
import torch

import rlhf_ray as rr
from planner.dataflow import selection
from rlhf_ray.buffer import policy

from .. import harness, scores
from ..harness import GENERATION, OPTIMIZER, PROMPTS
from .test_grpo import PLAN, REF
from .test_recipes import replay, surrogate, within_groups

pytestmark = pytest.mark.slow


def experiment(models, reward=scores.every_third_row, **options):
    actor, generation = {"path": models.actor, **OPTIMIZER}, GENERATION | {"samples_per_prompt": 4}
    graph = rr.algorithms.grpo(actor, [reward], generation, dynamic_sampling=True, **options)
    return rr.Experiment(graph, {"train": PROMPTS, "shuffle": False}, batch_size=2, steps=3)


def test_the_rows_and_the_update_are_the_same_under_any_plan_and_size_of_round(models, pool, monkeypatch):
    def loss(actor, batch):
        pairs = zip(batch, within_groups({}, batch, None), strict=True)
        return torch.cat([surrogate(actor, *pair) for pair in pairs]).mean()

    alone = harness.train(experiment(models), pool, steps=3)
    assert [sample["row"] for sample in alone.samples[::4]] == [0, 3, 6, 0, 3, 6]
    assert [line["drawn_rows"] for line in alone.metrics] == [4, 5, 6]
    assert alone.metrics[0]["tied_groups"] == 0.5
    replay(alone, models, loss)
    harness.assert_same(harness.train(experiment(models), pool, PLAN, steps=3), alone)
    monkeypatch.setattr(policy, "rows_to_draw", lambda *_: 1)
    harness.assert_same(harness.train(experiment(models), pool, PLAN, steps=3), alone)


@pytest.mark.parametrize("staleness", [0, 1])
def test_a_resumed_run_equals_a_straight_one(models, pool, tmp_path, staleness):
    job = experiment(models, max_staleness=staleness, kl_coef=0.1)
    straight = harness.train(job, pool, steps=3)
    apart = {"actor_gen": {"devices": "0-1", "dp": 2}, "actor_train": {"devices": "2-3", "tp": 2}}
    with harness.start(job, pool, apart | REF) as run:
        steps = list(run.steps(1))
        run.save(tmp_path / "checkpoint")
    with harness.start(job, pool, PLAN | REF) as run:
        run.restore(tmp_path / "checkpoint")
        harness.assert_same(harness.result(run, steps + list(run.steps(2))), straight)
    assert [sample["weight_version"] for sample in straight.samples[::8]] == [0, 1 - staleness, 2 - staleness]


def test_a_step_that_reaches_the_limit_trains_what_it_has(models, pool, said):
    found = harness.train(experiment(models, max_sampling_batches=1), pool, PLAN, steps=2)
    assert [sample["row"] for sample in found.samples[::4]] == [0, 3]
    assert sum("trains 1 rows" in text for text in said) == 1


def test_data_on_which_every_group_ties_stops_with_the_cause(models, pool):
    job = experiment(models, lambda completions, **_: [0.5] * len(completions), max_sampling_batches=3)
    with pytest.raises(rr.RunError, match=r"each of 6 groups all rewards are equal, and their mean is 0\.5"):
        harness.train(job, pool)


def test_the_planner_prices_the_rows_that_are_thrown_away(models):
    def generated(**options):
        graph = rr.algorithms.grpo(models.actor, [scores.vowels], GENERATION, **options)
        job = rr.Experiment(graph, PROMPTS, batch_size=64, workload={"tied_groups": 0.5})
        groups = {call.name: call.work.groups for call in job.setup.dataflow.placed}
        return groups, job.plan(harness.CLUSTER, harness.one_device(job)).step_seconds

    (groups, seconds), (_, without) = generated(dynamic_sampling=True), generated()
    assert groups == {"actor_gen": selection.rows_to_draw(64, 0.5, 64), "actor_train": 64}
    assert 128 < groups["actor_gen"] < 150 and seconds > 1.1 * without
