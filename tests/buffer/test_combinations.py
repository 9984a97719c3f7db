"""What combines is planned and run so, and what cannot mean anything is refused."""

import json
from collections import Counter
from statistics import geometric_mean

import numpy as np
import pytest

import rlhf_ray as rr
from jobs.benchmarks.long_tail import WORKLOADS
from planner.estimator.samples import sample_bytes
from planner.search.planning import make_plan
from rlhf_ray.driver.events import TaskEvent, working_seconds
from rlhf_ray.driver.replanning import with_times
from rlhf_ray.rewards.signatures import declared_convention

from .. import harness, modes, scores
from ..data.families import TEMPLATES
from ..harness import CLUSTER, OPTIMIZER, PROMPTS

VERL = (
    "def score(data_source, solution_str, ground_truth, extra_info=None):\n    score = 0\n    return score\n"
)
LONG = modes.UNEVEN | {"max_new_tokens": 200, "stop_token_ids": list(range(20, 26))}


@pytest.mark.slow
def test_dapo_gains_half_again_from_partial_rollouts():
    gains = []
    for workload in WORKLOADS.values():
        plan = make_plan(workload.flow(carry=4, tied=0.5), workload.cluster)
        baseline = make_plan(workload.flow(tied=0.5), workload.cluster, "colocated")
        gains.append(baseline.step_seconds / plan.step_seconds)
    assert geometric_mean(gains) >= 1.5


def test_the_search_gives_dapo_a_tail():
    workload = WORKLOADS["G"]._replace(model="Qwen/Qwen3-8B", gpus=32, prompts=32, reference=True)
    plan = make_plan(workload.flow(tied=0.5), workload.cluster)
    whole = make_plan(workload.flow(tied=0.5), workload.cluster, streaming=False)
    assert plan.calls["actor_gen"].tail_replicas and plan.step_seconds < 0.98 * whole.step_seconds


@pytest.mark.slow
@pytest.mark.parametrize(
    "generation, options",
    [({}, {}), ({}, {"dynamic_sampling": True}), ({"partial_rollouts": True}, {"max_staleness": 1})],
    ids=["plain", "dynamic sampling", "partial rollouts"],
)
def test_a_verl_reward_scores_while_others_are_drawn(generation, options, models, pool):
    graph = rr.algorithms.grpo(models.actor, [scores.explained], LONG | generation, **options)
    experiment = rr.Experiment(graph, PROMPTS, batch_size=8)
    plan = experiment.plan(CLUSTER, harness.one_device(experiment), streaming=True)

    def overlaps(step):
        generated = max(event.end for event in step.events if event.task == "actor_gen")
        return any(event.end < generated for event in step.events if event.task == "explained")

    with rr.Run(experiment, plan, 30, 120, pool) as run:
        assert any(overlaps(step) for step in run.steps(20))


def test_streaming_names_the_reward_that_cannot(models, said):
    graph = rr.algorithms.grpo(models.actor, [scores.vowels, scores.explained], LONG)
    rr.Experiment(graph, PROMPTS).plan(CLUSTER, streaming=True)
    assert [text for text in said if "chunk_size" in text] == [
        "streaming is true, but the reward vowels gets a whole step. Give it a chunk_size."
    ]


@pytest.mark.parametrize(
    "source, convention",
    [
        (VERL, "verl"),
        ("async " + VERL, "verl"),
        ("def score(queries, prompts, labels): ...", "openrlhf"),
        ("@wrap\n" + VERL, None),
        (VERL + "if fast:\n    from other import score", None),
        (VERL + "score = batched(score)", None),
        ("from verl_utils import *", None),
        ("def score(", None),
    ],
)
def test_a_convention_is_read_without_running_the_file(source, convention, tmp_path):
    (tmp_path / "reward.py").write_text("raise SystemExit\n" + source)
    assert declared_convention(f"{tmp_path}/reward.py:score") == convention


def test_a_modules_convention_is_read_too():
    assert declared_convention("tests.scores:explained") == "verl"
    assert declared_convention("no.such_module:score") is None


def test_a_plans_own_timeline_under_a_tail_gives_no_slowdown():
    workload = WORKLOADS["B"]
    everywhere = {"devices": "0-31", "dp": 8, "tp": 4}
    pins = {
        "actor_gen": everywhere | {"tail_replicas": 2, "tail_share": 0.3},
        "actor_train": everywhere | {"zero": 1},
    }
    plan = make_plan(workload.flow(), workload.cluster, pins)
    assert sum(span.name == "actor_train" for span in plan.timeline) > 1
    events = [
        TaskEvent(span.name, 1, device, span.start, span.end, part)
        for part, span in enumerate(plan.timeline)
        for device in span.devices
    ]
    flow = with_times(workload.flow(), plan, working_seconds(events))
    assert [call.work.slowdown for call in flow.placed] == pytest.approx([1, 1, 1], abs=0.01)


@pytest.mark.parametrize(
    "generation, staleness, words",
    [
        ({"weight_lag": 1}, 2, "partial_rollouts, which is off"),
        ({"weight_lag": 2, "partial_rollouts": True}, 2, "max_staleness of 3 or more"),
    ],
)
def test_a_lag_that_leaves_no_step_for_slices_is_refused(generation, staleness, words):
    with pytest.raises(rr.JobError, match=words):
        rr.algorithms.grpo("model", [scores.vowels], generation, max_staleness=staleness)


@pytest.mark.parametrize(
    "fault, words", [("critic", "critic_inf"), ("state", "has a state"), ("lag", "lag by 2")]
)
def test_what_a_steps_loop_cannot_have_is_refused(fault, words):
    graph = rr.Graph()
    actor = graph.model("actor", "model")
    rollout = actor.generate(graph.prompts, modes.PARTIAL, max_staleness=1)
    value = graph.reward(rollout, [scores.vowels])
    if fault == "critic":
        critic = graph.model("critic", head="value", like=actor)
        value = critic.infer(rollout, "scores")
        critic.train(len, rollout)
    elif fault == "state":
        value = graph.map(max, value, scope="batch", state={"seen": 0})
    else:
        actor.generate(graph.prompts, max_staleness=2)
    graph.replace_tied_groups(value)
    with pytest.raises(rr.JobError, match=words):
        rr.Experiment(graph)


@pytest.mark.slow
def test_weights_hold_for_the_rows_as_they_begin(models, pool, tmp_path):
    files = []
    for name in ("first", "second"):
        files.append(tmp_path / f"{name}.jsonl")
        files[-1].write_text("".join(json.dumps(row) + "\n" for row in PROMPTS))
    graph = rr.algorithms.grpo(models.actor, [scores.vowels], modes.PARTIAL, max_staleness=2)
    experiment = rr.Experiment(graph, {"train": files, "weights": [1, 1]}, batch_size=4, epochs=2)
    found = harness.train(experiment, pool, steps=None)
    assert Counter(sample["data_source"] for sample in found.samples) == {file.name: 48 for file in files}


def paused_experiment(models, **generation):
    generation = modes.EPISODES | {"partial_rollouts": True} | generation
    graph = rr.algorithms.grpo({"path": models.actor, **OPTIMIZER}, generation=generation, max_staleness=3)
    data = {"train": PROMPTS, "chat_template": TEMPLATES["qwen"], "max_tokens": 400}
    return rr.Experiment(graph, data, batch_size=4)


@pytest.mark.slow
def test_no_more_episodes_pause_than_the_limit_also_under_a_tail(models, pool):
    experiment = paused_experiment(models, max_paused_episodes=5)
    wanted = harness.train(experiment, pool, steps=4)
    assert 0 < max(line["unfinished_samples"] for line in wanted.metrics) <= 5
    tail = {"actor_gen": {"devices": "0-3", "dp": 4, "tail_replicas": 1, "tail_share": 0.5}}
    harness.assert_same(
        harness.train(experiment, pool, harness.one_device(experiment) | tail, steps=4), wanted
    )


def test_paused_episodes_are_priced_up_to_their_limit(models):
    flows = [paused_experiment(models, max_paused_episodes=limit).setup.dataflow for limit in (0, 5)]
    assert sample_bytes(flows[1]) - sample_bytes(flows[0]) == pytest.approx(25 * 2**20)


def centred(rewards, state):
    state["seen"] += len(rewards)
    return rewards - rewards.mean() + state["seen"]


@pytest.mark.slow
def test_a_resume_keeps_what_a_map_of_the_batch_made_of_steps_drawn_ahead(models, pool, tmp_path):
    graph = rr.Graph()
    actor = graph.model("actor", {"path": models.actor, **OPTIMIZER})
    rollout = actor.generate(graph.prompts, modes.UNEVEN, max_staleness=2)
    reward = graph.map(
        centred, graph.reward(rollout, [scores.every_third_row]), scope="batch", state={"seen": 0}
    )
    graph.log("centred", reward)
    graph.replace_tied_groups(reward)
    actor.train(lambda outputs, weight: -outputs.logprobs * weight[:, None] / 100, rollout, weight=reward)
    with harness.start(rr.Experiment(graph, PROMPTS, batch_size=2), pool) as run:
        list(run.steps(1))
        run.save(tmp_path / "first")
        wanted = harness.result(run, list(run.steps(4)))
        run.restore(tmp_path / "first")
        run.save(tmp_path / "second")
        run.restore(tmp_path / "second")
        harness.assert_same(harness.result(run, list(run.steps(4))), wanted)


@pytest.mark.slow
def test_a_models_scores_can_be_logged_as_the_reward_and_decide_ties(models, pool):
    graph = rr.Graph()
    actor = graph.model("actor", {"path": models.actor, **OPTIMIZER})
    rollout = actor.generate(graph.prompts, modes.UNEVEN)
    rewards = graph.model("judge", models.reward, head="value").infer(rollout, "scores")
    graph.log("reward", rewards)
    graph.replace_tied_groups(rewards)
    actor.train(lambda outputs, rewards: -outputs.logprobs * rewards, rollout, rewards=rewards)
    found = harness.train(rr.Experiment(graph, PROMPTS, batch_size=2), pool, steps=1)
    scored = np.array([sample["reward"] for sample in found.samples])
    assert [found.metrics[0][name] for name in ("reward", "reward_std")] == pytest.approx(
        [scored.mean(), scored.std()]
    )
