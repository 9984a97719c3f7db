"""Each mode gives what it gave before there was one buffer, and any mix of them equals one undisturbed device."""

import json
import random
from collections import Counter

import pytest

import rlhf_ray as rr
from rlhf_ray.driver import helpers

from .. import harness, modes, scores
from ..conftest import ROOT
from ..data.families import TEMPLATES
from ..placements import random_placements

RECORDED = json.loads((ROOT / "tests/fixtures/modes.json").read_text())
ROWS = [
    {"prompt": f"{row['prompt']} {turn}", "answer": row["answer"]}
    for turn in "abc"
    for row in harness.PROMPTS
]
# In the order in which an exhaustive count would take them, so the first 8 seeds have every mix of these three.
FEATURES = ("lag", "partial rollouts", "dynamic sampling")


@pytest.mark.parametrize("mode", [pytest.param(mode, marks=pytest.mark.slow) for mode in modes.MODES])
def test_samples_metrics_and_weights_equal_the_recorded_ones(mode, models, pool):
    found = modes.digest(harness.train(modes.experiment(models.actor, mode), pool, steps=modes.STEPS))
    wanted = RECORDED[mode]
    assert found["samples"] == wanted["samples"]
    assert found["metrics"].keys() == wanted["metrics"].keys()
    for name, values in wanted["metrics"].items():
        assert found["metrics"][name] == pytest.approx(values, rel=1e-3, abs=1e-4, nan_ok=True), name
    for role, numbers in wanted["weights"].items():
        assert found["weights"][role] == pytest.approx(numbers, abs=5e-5)


def draw_experiment(models, seed):
    rng = random.Random(seed)
    lag, partial, dynamic = (seed >> bit & 1 for bit in range(len(FEATURES)))
    lag *= rng.randint(1, 2)
    carry = partial * rng.randint(1, 2)
    generation = dict(modes.EPISODES if rng.random() < 0.3 else modes.UNEVEN)
    if carry:
        generation |= {"partial_rollouts": True, "weight_lag": lag}
    rewards = [{"function": scores.by_step_on_most_rows, "chunk_size": 64, "processes": 1}]
    if seed >= 12:
        rewards = [{"function": scores.against_the_longest, "name": "by_step_on_most_rows"}]
    if rng.random() < 0.3:
        rewards.append({"model": models.reward, "weight": 0})
    graph = rr.algorithms.grpo(
        {"path": models.actor, **harness.OPTIMIZER},
        rewards,
        generation,
        max_staleness=lag + carry,
        dynamic_sampling=bool(dynamic),
        filter_on="by_step_on_most_rows" if dynamic and "environment" in generation else None,
        kl_coef=rng.choice([0, 0.1]),
        minibatches=rng.randint(1, 2),
    )
    data = {"train": ROWS, "eval": ROWS[:2], "shuffle": False}
    if "environment" in generation:
        data |= {"chat_template": TEMPLATES["qwen"], "max_tokens": 400}
    return rr.Experiment(graph, data, batch_size=4, epochs=1, workload={"new_tokens": 10}), lag + carry


def draw_plan(experiment, seed, kind):
    calls = random_placements(experiment.setup.dataflow, harness.CLUSTER, seed)
    if kind == "tail":
        everywhere = {"devices": "0-3", "dp": 4}
        calls["actor_gen"] = everywhere | {"tail_replicas": 1 + seed % 2, "tail_share": 0.5}
        calls["actor_train"] = everywhere | {"zero": seed % 2}
    plan = experiment.plan(harness.CLUSTER, calls, streaming=kind != "whole")
    assert plan.chunks > 1 or kind != "tail"
    return plan


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed != 7)) for seed in range(16)]
)
def test_any_mix_under_any_plan_and_across_a_resume_equals_one_undisturbed_device(
    seed, models, pool, tmp_path, monkeypatch
):
    experiment, staleness = draw_experiment(models, seed)
    wanted = harness.train(experiment, pool, steps=None)

    rng = random.Random(f"plans {seed}")
    kinds = ["tail", rng.choice(["streamed", "streamed", "whole"])][:: 1 if seed < 8 else -1]
    first, second = (draw_plan(experiment, rng.randrange(1000), kind) for kind in kinds)
    if seed % 7 == 1:
        monkeypatch.setattr(helpers, "LARGE_RUN_TOKENS", 0)
    stop = rng.randint(1, len(wanted.metrics) - 1)
    steps = []
    with rr.Run(experiment, first, 30, 120, pool) as run:
        for step in run.steps():
            steps.append(step)
            if step.number == stop:  # the next step has begun
                run.evaluate()
                run.save(tmp_path / "checkpoint")
                break
    with rr.Run(experiment, second, 30, 120, pool) as run:
        run.restore(tmp_path / "checkpoint")
        found = harness.result(run, steps + list(run.steps()))
    harness.assert_same(found, wanted)

    assert all(0 <= each["step"] - 1 - each["weight_version"] <= staleness for each in found.samples)
    trained = Counter(sample["row"] for sample in found.samples)
    if not experiment.setup.resolved.graph.group_filter:
        assert trained == dict.fromkeys(range(len(ROWS)), 3)
        return
    # Rows that the reward cannot tie are trained once. Only the last batch is filled from the next epoch.
    untied = [row for row, given in enumerate(ROWS) if given["answer"] % 3]
    earlier = Counter(sample["row"] for sample in found.samples if sample["step"] < len(found.metrics))
    assert sorted(trained) == untied and set(earlier.values()) == {3}
