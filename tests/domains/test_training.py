"""Domains in whole runs: against plain transformers, under other plans, and in each mode of the rollout buffer."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

import rlhf_ray as rr
from rlhf_ray.driver.manifest import ForkChanges
from rlhf_ray.errors import RunError

from .. import harness, plain, scores, tiny
from ..harness import PROMPTS
from . import rules
from .mixes import COLOURS, GENERATION, PLANS, experiment, three_domains


def of_domain(samples, name):
    return [sample for sample in samples if sample["domain"] == name]


def run_with(experiment, pool, pins, steps=2):
    plan = experiment.plan(harness.CLUSTER, pins, streaming=True)
    with rr.Run(experiment, plan, 30, 120, pool) as run:
        return harness.result(run, list(run.steps(steps)))


def assert_same_samples(found, wanted):
    harness.assert_same(found, wanted)
    for ours, theirs in zip(found.samples, wanted.samples, strict=True):
        rounded = {"advantage", "baseline", "group_std"} & theirs.keys()
        assert ours == theirs | {name: pytest.approx(theirs[name], abs=1e-5) for name in rounded}


def assert_metrics_by_source(metrics, samples):
    sources = {sample["data_source"] for sample in samples if sample["domain"] != "words"}
    assert sources and {
        name for name in metrics if name.startswith("source/") and name.endswith("/rows")
    } == {f"source/{source}/rows" for source in sources}
    for source in sources:
        own = [sample for sample in samples if sample["data_source"] == source]
        wanted = {
            "rows": len(own) / 3,
            "reward": np.mean([one["reward"] for one in own]),
            "response_tokens": np.mean([sum(one["loss_mask"]) for one in own]),
            "truncation_rate": np.mean([one["truncated"] for one in own]),
        }
        if of_domain(own, "echo"):
            wanted |= {"turns": np.mean([one["turns"] for one in own]), "tool_errors": 0}
        assert {name: metrics[f"source/{source}/{name}"] for name in wanted} == pytest.approx(wanted)


def test_three_domains_and_a_judge_equal_plain_transformers_under_every_plan(pool, models, judge):
    mixed = experiment(models.actor, three_domains(judge))
    wanted = harness.train(mixed, pool)
    assert Counter(sample["domain"] for sample in wanted.samples) == {"words": 12, "colours": 6, "echo": 6}

    tokenizer = tiny.tokenizer()
    for sample in of_domain(wanted.samples, "colours"):
        assert sample["prompt"] == COLOURS[sample["row"]]["prompt"] and sample["messages"] is None
        assert len(sample["response_ids"]) <= 5 and "e" not in tokenizer.decode(sample["response_ids"][:-1])
        assert sample["reward"] == len(sample["response"]) % 5 and sample["reward/judge"] is None
    assert max(len(sample["response_ids"]) for sample in of_domain(wanted.samples, "words")) > 5
    for sample in of_domain(wanted.samples, "words") + of_domain(wanted.samples, "echo"):
        verdict = json.loads(sample["reward_extras"])["judge"]["verdict"]
        if sample["failure"]:
            assert not verdict[-1:].isdigit()
            continue
        paid = sum(sample["turn_rewards"]) if sample["domain"] == "echo" else 0
        assert sample["reward"] == pytest.approx(int(verdict[-1]) / 9 + paid)
    assert max(sample["turns"] for sample in of_domain(wanted.samples, "echo")) > 1
    limits = {"words": 16, "colours": 5, "echo": 14}
    for sample in wanted.samples:
        assert bool(sample["cut_by"]) == sample["truncated"]
        if sample["truncated"]:
            is_full = sum(sample["loss_mask"]) == limits[sample["domain"]]
            assert (sample["cut_by"] == "max_new_tokens") == is_full

    model = plain.language_model(models.actor)
    optimizer = plain.adamw(model)
    for samples, metrics in zip(plain.by_step(wanted.samples), wanted.metrics, strict=True):
        for name in ("words", "colours", "echo"):
            own = of_domain(samples, name)
            assert metrics[f"domain/{name}/rows"] == len(own) / 3
            assert metrics[f"domain/{name}/reward"] == pytest.approx(np.mean([one["reward"] for one in own]))
            sampled = np.mean([sum(one["loss_mask"]) for one in own])
            assert metrics[f"domain/{name}/response_tokens"] == pytest.approx(sampled)
        assert_metrics_by_source(metrics, samples)
        rewards = torch.tensor([sample["reward"] for sample in samples]).view(-1, 3)
        advantages = ((rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten()
        terms = []
        for advantage, sample in zip(advantages, samples, strict=True):
            logprobs = plain.logprobs(model, sample["prompt_ids"], sample["response_ids"], 0.9)[
                sample["loss_mask"]
            ]
            terms.append(-advantage * (logprobs - logprobs.detach()).exp())
        plain.update(model, optimizer, torch.cat(terms).mean())
    harness.assert_weights(wanted.weights["actor"], model)

    for pins in PLANS.values():
        assert_same_samples(run_with(mixed, pool, pins), wanted)


MODES = {
    "a lag": ({}, {"max_staleness": 1}),
    "partial rollouts": ({"partial_rollouts": True}, {"max_staleness": 2}),
    "all at once": (
        {"partial_rollouts": True, "weight_lag": 1},
        {"max_staleness": 3, "dynamic_sampling": True},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_every_mode_of_the_buffer_is_the_same_under_two_plans_and_across_a_resume(
    pool, models, judge, tmp_path, mode
):
    generation, options = MODES[mode]
    mixed = experiment(models.actor, three_domains(judge), generation, **options)
    wanted = harness.train(mixed, pool, steps=4)
    assert {sample["domain"] for sample in wanted.samples} == {"words", "colours", "echo"}
    with harness.start(mixed, pool, PLANS["on the devices that a tail frees"]) as run:
        steps = list(run.steps(2))
        evaluated, table = run.driver.evaluate()
        assert evaluated == run.evaluate()
        turns = np.mean([sample["turns"] for sample in of_domain(table.to_pylist(), "echo")])
        assert evaluated["eval_turns/echo"] == evaluated["eval_turns"] == pytest.approx(turns)
        assert evaluated["eval_tool_errors/echo"] == 0 and "eval_turns/words" not in evaluated
        run.save(tmp_path / "saved")
    with harness.start(mixed, pool, PLANS["apart, streamed"]) as run:
        run.restore(tmp_path / "saved")
        assert_same_samples(harness.result(run, steps + list(run.steps(2))), wanted)


def test_each_domain_is_evaluated_with_its_own_rewards(pool, models):
    domains = {
        "words": {"train": PROMPTS, "eval": PROMPTS[:3], "rewards": [rules.right_or_wrong, scores.vowels]},
        "colours": {"train": COLOURS, "rewards": [{"model": models.reward}]},
        "unseen": {"eval": COLOURS, "weight": 0, "generation": {"max_new_tokens": 2}},
    }
    evaluation = {"samples_per_prompt": 2, "pass_at": 1, "pass_on": "acc", "pass_reward": 1}
    mixed = experiment(models.actor, domains, rewards=[rules.knows_its_rows], evaluation=evaluation)
    with harness.start(mixed, pool) as run:
        (step,) = run.steps(1)
        metrics, table = run.driver.evaluate()
    classifier = plain.classifier(models.reward)
    for sample in step.samples.to_pylist():
        if sample["domain"] == "colours":
            score = plain.head(classifier, sample["prompt_ids"] + sample["response_ids"])[-1].item()
            assert sample["reward"] == pytest.approx(score, abs=1e-5)
        else:
            assert sample["domain"] == "words" and sample["reward/reward"] is None
    words, unseen = (of_domain(table.to_pylist(), name) for name in ("words", "unseen"))
    assert (len(words), len(unseen), len(table)) == (6, 10, 16)
    assert max(len(sample["response_ids"]) for sample in unseen) == 2
    assert metrics["eval_reward/unseen"] == np.mean([len(sample["response"]) % 5 for sample in unseen])
    assert metrics["eval_pass@1/words"] == np.mean([len(sample["response"]) % 2 for sample in words])
    assert metrics["eval_pass@1/unseen"] == np.mean([sample["reward"] >= 1 for sample in unseen])


def test_a_pass_on_that_no_domain_knows_is_refused(pool, models):
    domains = {
        "words": {"train": PROMPTS, "eval": PROMPTS[:1]},
        "colours": {"train": COLOURS, "eval": COLOURS[:1]},
    }
    mixed = experiment(models.actor, domains, rewards=[rules.length], evaluation={"pass_on": "lenght"})
    with (
        harness.start(mixed, pool) as run,
        pytest.raises(rr.JobError, match=r"pass_on is 'lenght'.*Known: length"),
    ):
        run.evaluate()


def test_a_number_that_one_domain_logs_does_not_tie_the_groups_of_another(pool, models):
    domains = {
        "words": {"train": PROMPTS, "rewards": [rules.right_or_wrong]},
        "colours": {"train": COLOURS, "rewards": [rules.length, scores.vowels]},
    }
    found = harness.train(
        experiment(models.actor, domains, dynamic_sampling=True, filter_on="acc"), pool, steps=1
    )
    assert found.metrics[0]["domain/colours/rows"] >= 2


def test_the_overlong_penalty_starts_at_each_domains_own_limit(pool, models):
    domains = {"long": PROMPTS, "short": {"train": COLOURS, "generation": {"max_new_tokens": 4}}}
    mixed = experiment(models.actor, domains, rewards=[rules.length], overlong_scale=1.0, overlong_tokens=2)
    found = harness.train(mixed, pool, steps=1)
    for name, limit in (("long", 16), ("short", 4)):
        beyond = [
            max(0, len(sample["response_ids"]) - (limit - 2)) for sample in of_domain(found.samples, name)
        ]
        assert found.metrics[0][f"domain/{name}/overlong_penalty"] == pytest.approx(-np.mean(beyond) / 2)
    assert found.metrics[0]["domain/short/overlong_penalty"] < 0


def test_supervised_domains_are_mixed_by_weight(pool, models):
    texts = [{"prompt": row["prompt"], "completion": " so"} for row in PROMPTS]
    domains = {"many": {"train": texts, "weight": 3}, "few": {"train": texts[:1], "eval": texts[:2]}}
    mixed = rr.Experiment(rr.algorithms.sft(models.actor, domains=domains), batch_size=8)
    with harness.start(mixed, pool) as run:
        (step,) = run.steps(1)
        assert (step.metrics["domain/many/rows"], step.metrics["domain/few/rows"]) == (6, 2)
        assert run.evaluate()["eval_loss/few"] > 0


@pytest.mark.parametrize(
    ("small", "ended", "message"),
    [
        (
            {"rewards": [rules.down]},
            0,
            "Reward down failed on 3 of 3 samples in the domain small.*grader is down",
        ),
        (
            {"generation": {"environment": {"class": "tests.domains.rules:GoesDown", "kwargs": {"at": 4}}}},
            5,
            "3 of 3 episodes failed in the domain small.*sandbox is down",
        ),
    ],
)
def test_the_outage_of_a_small_domain_stops_the_run_with_its_name(pool, models, small, ended, message):
    """It has one row in eight, which is under the rate of failures that a whole step may have."""
    domains = {"large": {"train": COLOURS, "weight": 7}, "small": {"train": PROMPTS, **small}}
    mixed = experiment(models.actor, domains, data={"shuffle": False}, batch_size=8, rewards=[rules.length])
    with harness.start(mixed, pool) as run, pytest.raises(RunError, match=f"(?s){message}"):
        list(run.steps(8))
    assert run.step == ended


def test_one_bad_row_of_a_small_domain_stops_a_resumed_run_no_more_than_a_straight_one(
    pool, models, tmp_path
):
    flaky = {"environment": {"class": "tests.domains.rules:OneBadRow", "kwargs": {"at": 2}}}
    domains = {"large": {"train": COLOURS, "weight": 3}, "small": {"train": PROMPTS, "generation": flaky}}
    mixed = experiment(models.actor, domains, data={"shuffle": False}, rewards=[rules.length])
    with harness.start(mixed, pool) as run:
        list(run.steps(2))
        run.save(tmp_path / "saved")
    with harness.start(mixed, pool) as run:
        run.restore(tmp_path / "saved")
        assert [step.metrics["domain/small/reward_failures"] for step in run.steps(2)] == [3, 0]


@pytest.mark.parametrize("staleness", [0, 1])
def test_a_resume_trains_no_further_step_while_a_small_domain_is_down(pool, models, tmp_path, staleness):
    down = {"environment": {"class": "tests.domains.rules:GoesDown", "kwargs": {"at": 1}}}
    domains = {"large": {"train": COLOURS, "weight": 3}, "small": {"train": PROMPTS, "generation": down}}
    mixed = experiment(
        models.actor, domains, data={"shuffle": False}, rewards=[rules.length], max_staleness=staleness
    )
    for attempt in range(3):
        with harness.start(mixed, pool) as run:
            if attempt:
                run.restore(tmp_path / "saved")
            with pytest.raises(RunError, match="in the domain small"):
                list(run.steps(3))
            assert run.driver.abandon_step() and run.step <= 2
            run.save(tmp_path / "saved")


def test_a_checkpoint_from_before_domains_resumes_on_rows_that_pay_nothing(pool, models, tmp_path):
    generation = GENERATION | {"environment": "tests.domains.rules:PaysOnTheFirstRow"}
    graph = rr.algorithms.grpo({"path": models.actor}, generation=generation)
    sparse = rr.Experiment(graph, {"train": PROMPTS, "max_tokens": 400, "shuffle": False}, batch_size=2)
    with harness.start(sparse, pool) as run:
        list(run.steps(1))
        run.save(tmp_path / "saved")
    file = tmp_path / "saved/manifest.json"
    manifest = json.loads(file.read_text())
    del manifest["failures"]
    file.write_text(json.dumps(manifest))
    with harness.start(sparse, pool) as run:
        run.restore(tmp_path / "saved")
        assert [step.number for step in run.steps(1)] == [2]


@pytest.mark.parametrize("earlier_name", ["other", "added"])
def test_a_domain_that_a_new_run_adds_or_changes_is_judged_as_in_a_first_step(
    pool, models, tmp_path, earlier_name
):
    old = {earlier_name: {"train": PROMPTS, "generation": {"environment": "tests.domains.rules:Grid"}}}
    with harness.start(experiment(models.actor, old), pool) as run:
        list(run.steps(1))
        run.save(tmp_path / "saved")
    added = {"train": PROMPTS, "generation": {"environment": "tests.domains.rules:NeverPays"}}
    with harness.start(experiment(models.actor, old | {"added": added}), pool) as run:
        run.driver.restore(tmp_path / "saved", ForkChanges(rows=True, sampling=True, options=frozenset()))
        with pytest.raises(RunError, match="gave no episode a reward, and the domain added has no `rewards`"):
            list(run.steps(1))


def test_an_environment_that_never_pays_stops_the_run_once_no_failure_explains_it(pool, models, tmp_path):
    environment = {"class": "tests.domains.rules:NeverPays", "kwargs": {"at": 0}}
    domains = {
        "idle": {"train": PROMPTS, "generation": {"environment": environment, "max_failure_rate": 0.6}}
    }
    idle = experiment(models.actor, domains, data={"shuffle": False}, batch_size=2)
    with harness.start(idle, pool) as run:
        list(run.steps(1))
        run.save(tmp_path / "saved")
    with harness.start(idle, pool) as run, pytest.raises(RunError, match="gave no episode a reward"):
        run.restore(tmp_path / "saved")
        list(run.steps(1))


def test_rewards_of_two_domains_may_have_one_name_and_share_one_model(pool, models):
    domains = {}
    for weight, (name, function) in enumerate({"maths": rules.never, "code": rules.nor_this}.items(), 1):
        rewards = [
            {"function": function, "name": "correct"},
            rules.length,
            {"model": models.reward, "weight": weight},
        ]
        domains[name] = {"train": PROMPTS, "eval": PROMPTS[:2], "rewards": rewards}
    mixed = experiment(models.actor, domains, evaluation={"pass_at": 1, "pass_on": "correct"})
    assert list(mixed.setup.resolved.models) == ["actor", "reward"]
    with harness.start(mixed, pool) as run:
        metrics = run.evaluate()
    assert metrics["eval_reward/code"] > 1 and metrics["eval_reward/code/correct"] == 0
    assert metrics["eval_pass@1/maths"] == metrics["eval_pass@1/code"] == 0


def test_an_algorithm_with_generation_settings_of_its_own_takes_domains(pool, models):
    @rr.blocks.algorithm
    def fixed(actor, rewards):
        graph = rr.Graph()
        rollout = graph.model("actor", actor).generate(graph.prompts, max_new_tokens=3)
        graph.reward(rollout, rewards)
        graph.log("limit", rollout.max_length)
        return graph

    domains = {"words": PROMPTS, "colours": {"train": COLOURS, "rewards": [rules.never]}}
    graph = fixed(models.actor, [rules.length], domains=domains)
    (metrics,) = harness.train(rr.Experiment(graph, batch_size=4), pool, steps=1).metrics
    assert (metrics["limit"], metrics["domain/colours/reward"]) == (3, 0) and metrics[
        "domain/words/reward"
    ] >= 1


def test_a_parameter_called_row_with_a_default_stays_a_setting(pool, models):
    domains = {"grid": {"train": PROMPTS, "generation": {"environment": "tests.domains.rules:Grid"}}}
    found = harness.train(experiment(models.actor, domains, batch_size=1), pool, steps=1)
    assert "a board of 3" in found.samples[0]["prompt"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loader", "message"),
    [
        ("load_misspelt", "raised for every episode on the first 4 rows of the domain riddles.*contnet"),
        ("load_with_a_lock", r"reads state\['lock'\] of a whole group"),
    ],
)
def test_a_rubric_that_cannot_work_stops_the_run(pool, models, loader, message):
    environment = f"{Path(__file__).with_name('riddles.py')}:{loader}"
    domains = {"riddles": {"generation": {"environment": environment, "max_turn_tokens": 4}}}
    with pytest.raises(RunError, match=f"(?s){message}"):
        harness.train(experiment(models.actor, domains), pool, steps=1)
