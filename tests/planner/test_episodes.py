"""What turns, observations and waits do to a plan."""

import numpy as np
import pytest

import rlhf_ray as rr
from planner.dataflow.waits import episode_waits

GAME = {"environment": "never_loaded.py:Game", "max_new_tokens": 2048, "max_turns": 8}


def planned(generation, **workload):
    graph = rr.algorithms.grpo("Qwen/Qwen3-8B", [len], generation)
    experiment = rr.Experiment(
        graph, batch_size=32, workload={"prompt_tokens": 500, "new_tokens": 1000, **workload}
    )
    pins = {"actor_gen": {"devices": "0-7", "dp": 8}, "actor_train": {"devices": "0-7", "dp": 8, "zero": 3}}
    return experiment.plan(rr.Cluster(1, 8, "h100"), pins, streaming=False)


@pytest.mark.parametrize("episodes", [1, 64])
def test_waits_against_the_formula_and_single_draws(episodes):
    harmonic = sum(1 / n for n in range(1, episodes + 1))
    assert episode_waits(2.0, 2, episodes) == pytest.approx((2, 2 * harmonic), rel=0.02)
    totals = np.random.default_rng(1).lognormal(0, 1, (4000, episodes, 3)).sum(-1)
    found = episode_waits(((0.5, 1.0), (0.8413, np.e)), 4, episodes)
    assert found == pytest.approx((totals.mean(), totals.max(1).mean()), rel=0.05)


def test_observations_are_trained_on_but_not_decoded_and_waits_only_delay_generation():
    short, long = (planned(GAME, turns=5, observation_tokens=tokens).call_seconds for tokens in (0, 250))
    assert 1.6 < long["actor_train"] / short["actor_train"] < 2.2
    assert 1 < long["actor_gen"] / short["actor_gen"] < 1.5

    slow = planned(GAME, turns=5, observation_tokens=250, tool_seconds=60)
    longest = episode_waits(60.0, 5, 256)[1]
    assert longest < slow.call_seconds["actor_gen"] < longest + long["actor_gen"]
    assert (
        slow.call_seconds["actor_train"] == long["actor_train"]
        and slow.generation_bounds["actor_gen"].name == "tools"
    )
    few = planned(GAME | {"concurrency": 4}, turns=5, observation_tokens=250, tool_seconds=60)
    assert few.call_seconds["actor_gen"] == pytest.approx(256 * 4 * 60 / 4, rel=0.02)
