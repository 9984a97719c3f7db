"""Lengths, the queue, tails and partial rollouts in the planner, against random draws and single samples."""

from dataclasses import replace

import numpy as np
import pytest

from jobs.benchmarks.long_tail import DAPO, DEEPCODER, WORKLOADS
from jobs.benchmarks.rollout_events import draw_lengths
from jobs.benchmarks.step_events import simulated_step_seconds
from planner.dataflow.graph import CallWorkload
from planner.dataflow.lengths import measure_lengths, response_lengths, with_quantiles
from planner.dataflow.tasks import lower_to_tasks
from planner.engines.rollouts import piece_size
from planner.estimator.call_time import call_seconds
from planner.estimator.machine import Machine
from planner.geometry.layout import Layout, Placement
from planner.hardware.cluster import Cluster
from planner.plan import Plan
from planner.search.planning import estimate, make_plan

# Qwen3-8B on 16 GPUs, with a quarter of the samples.
SMALL = WORKLOADS["E"]._replace(model="Qwen/Qwen3-8B", gpus=16, prompts=32)


def work_of(quantiles, correlation, prompt=256):
    return with_quantiles(
        CallWorkload(64, 8, prompt, 1, prompt, 16384), tuple(quantiles.items()), correlation
    )


@pytest.mark.parametrize("quantiles, correlation", [(DAPO, 0.06), (DAPO, 0.9), (DEEPCODER, 0.6)])
def test_a_distribution_agrees_with_random_draws(quantiles, correlation):
    work = work_of(quantiles, correlation)
    lengths, drawn = response_lengths(work), draw_lengths(work, 64_000, np.random.default_rng(0))
    assert work.response_tokens == pytest.approx(drawn.mean(), rel=0.02)
    assert lengths.longest_of(64) == pytest.approx(drawn.reshape(1000, -1).max(1).mean(), rel=0.04)
    middle = np.searchsorted(lengths.tokens, np.median(drawn.max(1)))
    complete = drawn.max(1) <= lengths.tokens[middle : middle + 2].mean()
    assert lengths.complete_shares(0)[middle] == pytest.approx(drawn[complete].sum() / drawn.sum(), abs=0.03)

    measured, alike = measure_lengths(drawn[:4000].ravel(), 8)
    assert alike == pytest.approx(correlation, abs=0.05)
    assert with_quantiles(work, measured, alike).response_tokens == pytest.approx(drawn.mean(), rel=0.05)


@pytest.mark.parametrize("lengths", [[5], [0, 0], [7] * 16, [1, 900]])
def test_very_few_or_equal_lengths_still_give_a_distribution(lengths):
    work = with_quantiles(CallWorkload(4, 1, 8, 1, 8, 1000), *measure_lengths(lengths, 1))
    assert max(1, min(lengths)) * 0.99 <= response_lengths(work).mean <= max(1, *lengths) * 1.01


def test_a_group_stays_whole_where_its_prompt_outweighs_its_responses():
    assert piece_size(work_of(DAPO, 0.6, prompt=4096), replicas=4) == 8
    assert piece_size(work_of(DEEPCODER, 0.6, prompt=256), replicas=4) == 1


@pytest.mark.parametrize(
    "how, options",
    [
        ("colocated", {}),
        ("search", {}),
        ("search", {"carry": 2}),
        ("colocated", {"tied": 0.5}),
        ("search", {"carry": 2, "tied": 0.5}),
    ],
)
def test_the_planner_is_within_a_tenth_of_single_samples(how, options):
    flow = SMALL.flow(**options)
    plan = make_plan(flow, SMALL.cluster, how, streaming=False if flow.selection else None)
    assert plan.step_seconds == pytest.approx(
        simulated_step_seconds(flow, plan, range(2 if options else 8)), rel=0.1
    )
    assert plan.lower_bound_seconds <= plan.step_seconds
    assert (plan.step_seconds < 0.95 * plan.colocated_step_seconds) == (how == "search")
    assert bool(plan.calls["actor_gen"].tail_replicas) == (how == "search" and not options)
    assert make_plan(flow, SMALL.cluster, Plan.from_dict(plan.to_dict())).step_seconds == plan.step_seconds


def test_fixed_lengths_get_no_tail_and_are_no_slower_than_colocated():
    plan = make_plan(SMALL._replace(cap=300).flow(), SMALL.cluster)
    assert not plan.calls["actor_gen"].tail_replicas and plan.step_seconds <= plan.colocated_step_seconds


def placements(**train):
    return {
        "actor_gen": Placement(range(16), Layout(4, 4), kv_cache_tokens=400_000, tail_replicas=1),
        "ref_inf": Placement(range(16), Layout(16), micro_batch_tokens=65536),
        "actor_train": Placement(range(16), Layout(2, 4, 2), recompute=True, **train),
    }


def test_freed_replicas_are_those_with_no_device_in_the_tail():
    tasks = lower_to_tasks(SMALL._replace(reference=True).flow(), placements())
    devices = {name: task.devices for name, task in tasks.nodes(data="task")}
    assert devices["actor_gen#0"] == devices["actor_train"] == (range(16),)
    assert devices["actor_gen#1"] == devices["actor_gen"] == (range(4),)
    assert (devices["ref_inf#0"], devices["actor_train#0"]) == ((range(4, 16),), (range(4, 8), range(12, 16)))
    assert "actor_train#0" not in lower_to_tasks(SMALL._replace(reference=True).flow(), placements(zero=3))


def test_pending_gradients_count_beside_inference_although_training_offloads():
    flow, calls = SMALL._replace(reference=True, cap=1024).flow(), placements(offload=True)
    calls["actor_gen"] = replace(calls["actor_gen"], kv_cache_tokens=2048)
    calls["ref_inf"] = replace(calls["ref_inf"], offload=True)
    peaks = estimate(flow, SMALL.cluster, calls).peak_memory_gib
    assert peaks[4] - peaks[0] == pytest.approx(4 * 8.2e9 / 8 / 2**30, rel=0.05)


def test_an_fp8_cache_takes_half_the_memory_and_is_read_faster():
    calls = {name: at for name, at in placements().items() if name != "ref_inf"}
    plain, small = (estimate(SMALL.flow(fp8=fp8), SMALL.cluster, calls) for fp8 in (False, True))
    assert small.call_seconds["actor_gen"] < 0.95 * plain.call_seconds["actor_gen"]
    assert plain.fullest_device_gib["actor_gen KV cache"] == 400_000 * 2 * 36 * 256 * 2 / 2**30
    assert small.fullest_device_gib["actor_gen KV cache"] == 400_000 * 2 * 36 * 256 / 2**30


@pytest.mark.parametrize(
    "prompts, cache, bound",
    [(128, 40_000, "cache size"), (128, None, "cache bandwidth"), (2, None, "longest sample")],
)
def test_what_bounds_generation(prompts, cache, bound):
    flow = SMALL._replace(prompts=prompts).flow()
    at = Placement(range(4), Layout(2, 2), kv_cache_tokens=cache)
    assert (
        estimate(replace(flow, calls=flow.calls[:1]), Cluster(1, 8, "h100"), {"actor_gen": at})
        .generation_bounds["actor_gen"]
        .name
        == bound
    )


def test_no_rank_is_done_before_the_longest_sequence():
    flow, machine = SMALL.flow(), Machine.of(Cluster(64, 8, "h100"))
    work, shape = flow.call("actor_train").work, flow.models["actor"].shape
    longest = round(draw_lengths(work, 32 * 100, np.random.default_rng(0)).reshape(100, -1).max(1).mean())
    alone = call_seconds(
        machine, "infer", shape, CallWorkload(1, 1, 512, longest, 512, longest), Placement(range(1))
    )
    spread = call_seconds(machine, "infer", shape, work, Placement(range(256), Layout(256)))
    assert spread == pytest.approx(alone, rel=0.1)
