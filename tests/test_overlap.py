"""Streaming, staleness and planning again change when things run, and only staleness what they give."""

from dataclasses import replace

import pytest
import torch

import rlhf_ray as rr
from planner.dataflow.streaming import TAIL_CHUNKS, streamed_calls
from rlhf_ray.driver.draft_tuning import DraftTuner
from rlhf_ray.driver.events import TaskEvent, working_seconds
from rlhf_ray.driver.replanning import Replanner, move_pays_off

from . import harness, plain, scores
from .harness import CLUSTER, GENERATION, OPTIMIZER, PROMPTS

pytestmark = pytest.mark.slow

APART = {
    "actor_gen": {"devices": "0-1", "pp": 2},
    "reward_inf": {"devices": [2]},
    "ref_inf": {"devices": "2-3", "dp": 2},
    "critic_inf": {"devices": "1-2", "tp": 2},
    "actor_train": {"devices": "2-3", "dp": 2},
    "critic_train": {"devices": [0]},
}


def ppo(models, batch_size=5, **options):
    rewards = [{"model": models.reward}, {"function": scores.logged_vowels, "chunk_size": 64, "processes": 1}]
    generation = GENERATION | {"samples_per_prompt": 3, "top_k": 50}
    graph = rr.algorithms.ppo({"path": models.actor, **OPTIMIZER}, rewards, generation, OPTIMIZER, **options)
    return rr.Experiment(graph, {"train": PROMPTS, "eval": PROMPTS[:2]}, batch_size=batch_size)


@pytest.mark.parametrize("lag", [0, 1])
def test_streaming_changes_nothing_even_across_a_resume_and_a_change_of_plan(lag, models, pool, tmp_path):
    experiment = ppo(models, max_staleness=lag)
    wanted = harness.train(experiment, pool, steps=4)
    with rr.Run(experiment, experiment.plan(CLUSTER, APART, streaming=True), 30, 120, pool) as run:
        steps = list(run.steps(1))
        run.save(tmp_path / "checkpoint")
        run.restore(tmp_path / "checkpoint")
        for step in run.steps(3):
            steps.append(step)
            if step.number == 2:
                assert "eval_reward" in run.evaluate()  # two samples, so some chunks are empty
                run.apply(
                    experiment.plan(
                        CLUSTER, APART | {"actor_gen": {"devices": "0-3", "dp": 2, "tp": 2}}, streaming=True
                    )
                )
        found = harness.result(run, steps)
    harness.assert_same(found, wanted)
    tasks = [event.task for event in steps[0].events]
    assert tasks.count("actor_gen") == 2 * 4  # four chunks, on both stages
    assert 1 <= tasks.count("reward_inf") <= 4  # a late task takes all that is ready
    assert [sample["weight_version"] for sample in found.samples] == [
        max(0, sample["step"] - 1 - lag) for sample in found.samples
    ]


def test_early_responses_are_scored_while_generation_goes_on(models, pool):
    graph = rr.Graph()
    generation = {"max_new_tokens": 400, "stop_token_ids": [20, 21]}
    rollout = graph.model("actor", models.actor).generate(graph.prompts, generation, samples=2)
    graph.log("reward", graph.map(len, rollout.text))
    experiment = rr.Experiment(graph, PROMPTS, batch_size=8)
    plan = experiment.plan(CLUSTER, {"actor_gen": {"devices": [0]}}, streaming=True)
    with rr.Run(experiment, plan, 30, 120, pool) as run:
        (step,) = run.steps(1)
    chunks = [event for event in step.events if event.task == "actor_gen"]
    assert len(chunks) == 4 and min(e.start for e in step.events if e.task == "len") < chunks[-1].end
    assert step.metrics["reward"] == sum(map(len, step.samples["response"].to_pylist())) / 16


def test_a_lag_of_1_samples_from_the_weights_before_the_last_update_and_corrects_for_it(models, pool):
    generation = GENERATION | {"samples_per_prompt": 4}
    graph = rr.algorithms.grpo(
        {"path": models.actor, **OPTIMIZER}, [scores.vowels], generation, max_staleness=1
    )
    found = harness.train(rr.Experiment(graph, PROMPTS, batch_size=3), pool, steps=3)
    actor, sampler = plain.language_model(models.actor), plain.language_model(models.actor)
    adam = plain.adamw(actor)
    for batch, metrics in zip(plain.by_step(found.samples), found.metrics, strict=True):
        rewards = torch.tensor([sample["reward"] for sample in batch]).view(-1, 4)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
        terms = []
        for sample, advantage in zip(batch, advantages.flatten(), strict=True):
            now, then = (
                plain.logprobs(m, sample["prompt_ids"], sample["response_ids"], 0.9) for m in (actor, sampler)
            )
            terms.append(-advantage * (now - then).exp().clamp(max=2).detach() * (now - now.detach()).exp())
        sampler.load_state_dict(actor.state_dict())
        assert metrics["loss"] == pytest.approx(
            plain.update(actor, adam, torch.cat(terms).mean())[0], abs=1e-4
        )
        assert metrics["logprob_gap"] < 1e-4
    assert found.metrics[-1]["staleness_gap"] > 0.01
    harness.assert_weights(found.weights["actor"], actor)


def test_only_group_and_batch_scopes_stop_a_stream(models):
    flow = ppo(models).setup.dataflow
    assert {"reward_inf", "ref_inf", "critic_inf", "logged_vowels"} <= streamed_calls(flow).keys()
    assert streamed_calls(flow).keys().isdisjoint({"reward", "Advantages", "actor_train"})


def test_the_planner_streams_where_lengths_spread():
    def experiment(new_tokens):
        grader = {"function": scores.vowels, "chunk_size": 8}
        graph = rr.algorithms.grpo("meta-llama/Llama-3.1-8B-Instruct", [grader], {"max_new_tokens": 4096})
        workload = {"prompt_tokens": 512, "new_tokens": new_tokens, "reward_seconds": 10}
        return rr.Experiment(graph, batch_size=32, workload=workload)

    cluster, tailed = rr.Cluster(1, 4, "h100"), experiment(512)
    plan, whole = tailed.plan(cluster), tailed.plan(cluster, streaming=False)
    assert (plan.chunks, whole.chunks, experiment(4096).plan(cluster).chunks) == (TAIL_CHUNKS, 1, 1)
    assert plan.lower_bound_seconds <= plan.step_seconds < whole.step_seconds
    assert tailed.plan(cluster, rr.Plan.from_dict(plan.to_dict())).step_seconds == pytest.approx(
        plan.step_seconds
    )


def test_a_run_moves_to_a_better_plan_once_and_keeps_its_pins_and_its_result(models, pool):
    graph = rr.Graph()
    actor = graph.model("actor", models.actor, **OPTIMIZER)
    rollout = actor.generate(graph.prompts, GENERATION)
    ref = graph.reference(actor).infer(rollout)
    actor.train(lambda outputs, ref: (outputs.logprobs - ref - 1) ** 2, rollout, ref=ref)
    experiment = rr.Experiment(graph, PROMPTS, batch_size=8)
    wanted = harness.train(experiment, pool, steps=9)
    # Micro-batches of one sequence, through three stages: far slower than any plan that a search gives.
    slow = {"devices": "0-2", "pp": 3, "micro_batch_tokens": 1}
    pins = {"actor_gen": {"devices": [3]}}
    with harness.start(experiment, pool, pins | {"ref_inf": slow, "actor_train": slow}) as run:
        replanner = Replanner(run.driver, DraftTuner(run.driver), pins, None, last_step=10**6)
        steps = []
        changes = []
        for step in run.steps(9):
            steps.append(step)
            # Each task as long as predicted, so that the load on this machine does not decide the test.
            events = [
                TaskEvent(span.name, step.number, 0, span.start, span.end) for span in run.plan.timeline
            ]
            changes.append(replanner.observe(replace(step, events=events)))
        harness.assert_same(harness.result(run, steps), wanted)
    assert changes == [number == 4 for number in range(1, 10)]
    assert run.plan.calls["actor_gen"].devices == range(3, 4) and run.plan.calls["actor_train"].layout.pp != 3


def test_it_searches_again_when_the_work_drifts_but_not_when_steps_alternate(models, pool, monkeypatch):
    experiment, searched = ppo(models, max_staleness=1), []
    monkeypatch.setattr(Replanner, "_search", lambda _, step, measured: searched.append(step))
    with harness.start(experiment, pool) as run:
        replanner = Replanner(run.driver, DraftTuner(run.driver), "search", None, last_step=100)
        for number in range(1, 21):
            metrics = {"step_seconds": (1, 6)[number % 2], "response_tokens": 10 if number < 10 else 20}
            events = [TaskEvent("actor_gen", number, 0, 0, 3 if number < 15 else 4)]
            replanner.observe(rr.Step(number, metrics, None, events))
    assert searched == [4, 11, 16]  # a median of three follows a change at its second step


def test_a_move_must_save_a_tenth_and_twice_its_cost():
    assert move_pays_off(10, 8, move_seconds=20, steps_left=21)
    assert not move_pays_off(10, 8, move_seconds=20, steps_left=20)
    assert not move_pays_off(10, 9.1, move_seconds=0, steps_left=10**6)


def test_a_task_is_not_charged_for_waiting_on_a_busy_peer():
    events = [
        TaskEvent("a", 1, 0, 0, 7),
        TaskEvent("a", 1, 1, 5, 6),
        TaskEvent("b", 1, None, 1, 2),
        TaskEvent("b", 1, None, 4, 6),
    ]
    assert working_seconds(events) == {"a": 2, "b": 3}
