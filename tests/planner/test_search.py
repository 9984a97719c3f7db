import re
from dataclasses import replace
from itertools import product

import pytest

from jobs.benchmarks.flows import fixed_work, grpo, ppo, shape
from planner.errors import PlanError
from planner.explain.description import describe_plan
from planner.geometry.layout import Layout, Placement
from planner.hardware.cluster import Cluster
from planner.hardware.profiles import GIB, cpu_hardware
from planner.plan import Plan
from planner.search.planning import estimate, make_plan, sweep
from tests.placements import random_placements

from .jobs import GRPO_4B, HOST, LLAMA_8B, LLAMA_70B, QWEN_4B, TINY, TINY_PPO, h100

pytestmark = pytest.mark.slow

SMALL_PPO = ppo(shape("Qwen/Qwen3-0.6B"), shape("Qwen/Qwen3-0.6B"), fixed_work(32, 64, 64))


@pytest.mark.parametrize(
    "device", ["h100", "a100-40gb", cpu_hardware(2, 256 * GIB)], ids=["roomy", "tight", "cpu"]
)
def test_search_matches_brute_force_and_the_bound_is_below_both(device):
    cluster = Cluster(1, 2, device)
    flow = grpo(shape("Qwen/Qwen3-1.7B"), fixed_work(16, 128, 256, samples=4))
    ways = [Placement(range(0, 1)), Placement(range(1, 2))]
    ways += [Placement(range(2), Layout(**{axis: 2})) for axis in ("dp", "tp", "pp")]
    trains = [*ways, replace(ways[2], zero=1), replace(ways[2], zero=3)]
    every = product(ways, ways, trains)
    plans = [
        estimate(flow, cluster, dict(zip(("actor_gen", "ref_inf", "actor_train"), at, strict=True)))
        for at in every
    ]
    optimum = min(plan.step_seconds for plan in plans if plan.fits)
    found = make_plan(flow, cluster)
    assert found.fits
    slack = 1.001 if cluster.hardware.kind == "gpu" else 1.01  # a CPU plan trades a little time for memory
    assert (
        0.5 * optimum < found.lower_bound_seconds <= optimum * (1 + 1e-9)
        and found.step_seconds <= slack * optimum
    )


def test_a_seed_repeats_its_plan_and_its_figures_are_those_of_the_estimator():
    cluster = Cluster(1, 3, "h100")
    plan = make_plan(SMALL_PPO, cluster, seed=7)
    assert make_plan(SMALL_PPO, cluster, seed=7) == plan
    assert estimate(SMALL_PPO, cluster, plan.calls).step_seconds == plan.step_seconds
    assert make_plan(SMALL_PPO, cluster, plan) == plan


@pytest.mark.parametrize(
    "cluster", [Cluster(1, 2, HOST), Cluster(2, 2, "l40s"), Cluster(1, 1, "b200")], ids=str
)
def test_search_is_never_worse_than_symmetric(cluster):
    flow = TINY_PPO if cluster.hardware.kind == "cpu" else SMALL_PPO
    searched, symmetric = make_plan(flow, cluster), make_plan(flow, cluster, "symmetric")
    assert searched.step_seconds <= searched.symmetric_step_seconds == symmetric.step_seconds
    assert {(at.devices, at.layout) for at in symmetric.calls.values()} == {
        (range(cluster.size), Layout(cluster.size))
    }


def test_the_symmetric_plan_fills_a_node_with_tp_before_it_uses_pp():
    flow = ppo(LLAMA_70B, LLAMA_8B, fixed_work(256, 512, 512))
    calls = make_plan(flow, Cluster(4, 8, "h100"), "symmetric").calls
    actor = calls["actor_train"].layout
    assert actor.tp == 8 and actor.pp > 1 and calls["actor_gen"].layout == actor


def test_more_gpus_on_a_slow_link_are_never_slower():
    slow = h100(network_gb_per_s=0.02, network_seconds=0.01)
    few, many = (make_plan(GRPO_4B, Cluster(nodes, 8, slow)) for nodes in (1, 4))
    assert many.step_seconds <= few.step_seconds < many.symmetric_step_seconds
    assert (
        len({device // 8 for name in ("actor_gen", "actor_train") for device in many.calls[name].devices})
        == 1
    )
    assert "actor_gen" in many.critical_path


def test_memory_that_fits_each_call_but_not_the_switch_between_them():
    lean = {"micro_batch_tokens": 1, "offload": False}
    flow = grpo(replace(TINY, hidden=2048, ffn=8192), fixed_work(1, 2, 2))
    pins = {
        "actor_gen": {"devices": 1, **lean},
        "ref_inf": {"devices": 0, **lean},
        "actor_train": {"devices": 0, "recompute": True, **lean},
    }
    roomy = make_plan(flow, Cluster(1, 2, "h100"), pins)
    staging = roomy.fullest_device_gib["actor_train>actor_gen staging"]
    tight = Cluster(1, 2, h100(memory_gib=roomy.peak_memory_gib[0] - staging / 2))
    with pytest.raises(PlanError, match=r"(?s)GiB over.*actor_train>actor_gen staging.*searched plan fits"):
        make_plan(flow, tight, pins)
    assert make_plan(flow, tight).fits


def test_offload_is_used_where_it_must_be_and_refused_beyond_host_memory():
    gpu = h100(memory_gib=76)
    assert any(at.offload for at in make_plan(GRPO_4B, Cluster(1, 1, gpu)).calls.values())
    small_host = Cluster(1, 1, replace(gpu, host_memory_gib=4))
    with pytest.raises(PlanError, match="No plan fits"):
        make_plan(GRPO_4B, small_host)
    with pytest.raises(PlanError, match=r"GiB of host memory on node 0, which has 4\.00"):
        make_plan(GRPO_4B, small_host, {"ref_inf": {"devices": 0, "offload": True}})


def test_cpu_devices_share_the_memory_of_their_host():
    cluster = Cluster(1, 4, cpu_hardware(4, GIB))  # room for two worker processes
    plan = make_plan(TINY_PPO, cluster)
    assert len(plan.devices) <= 2 and plan.symmetric_step_seconds is None


def test_a_refusal_adds_up_and_names_the_smallest_cluster_that_fits():
    flow = grpo(LLAMA_8B, fixed_work(8, 128, 128))
    with pytest.raises(PlanError) as refusal:
        make_plan(flow, Cluster(1, 1, "h100"))
    message = str(refusal.value)
    items = [float(size) for size in re.findall(r"^ +([\d.]+) GiB", message, re.MULTILINE)]
    assert sum(items) == pytest.approx(float(re.search(r"needs ([\d.]+) GiB", message)[1]), abs=0.05)
    assert "cluster.nodes=1 cluster.devices_per_node=2" in message
    assert make_plan(flow, Cluster(1, 2, "h100")).fits


def test_the_kv_cache_takes_what_is_left_and_no_more_than_it_needs():
    flow = grpo(replace(QWEN_4B, lora_rank=8), fixed_work(512, 1024, 1024))
    plan = make_plan(flow, Cluster(1, 1, "h100"))
    slot_gib = 2048 * 2 * 36 * 8 * 128 * 2 / GIB
    assert 0 <= 0.93 * 79.2 - plan.peak_memory_gib[0] < 6 * slot_gib
    assert make_plan(TINY_PPO, Cluster(1, 1, HOST)).calls["actor_gen"].kv_cache_tokens == 8 * 32


def test_a_stock_model_is_only_data_parallel():
    flow = grpo(replace(QWEN_4B, splittable=False), fixed_work(16, 64, 64))
    assert all(
        at.layout.tp == at.layout.pp == 1 for at in make_plan(flow, Cluster(1, 2, "h100")).calls.values()
    )


def test_a_sweep_marks_what_does_not_fit_and_never_slows_down():
    rows = sweep(grpo(LLAMA_8B, fixed_work(8, 128, 128)), Cluster(1, 8, "h100"), [4, 1, 2, 3])
    assert [(cluster.size, plan is None) for cluster, plan in rows] == [
        (1, True),
        (2, False),
        (3, False),
        (4, False),
    ]
    seconds = [plan.step_seconds for _, plan in rows[1:]]
    assert seconds == sorted(seconds, reverse=True)


def test_random_plans_cover_the_space_and_are_kept_as_pins():
    cluster = Cluster(1, 4, HOST)
    draws = [random_placements(TINY_PPO, cluster, seed) for seed in range(100)]
    trains = [draw["actor_train"] for draw in draws]
    assert {at.zero for at in trains} == {0, 1, 3} and {len(at.devices) for at in trains} == {1, 2, 3, 4}
    for switch in ("recompute", "sequence_parallel", "offload"):
        assert {getattr(at, switch) for at in trains} == {False, True}
    for draw in draws[:5]:
        assert make_plan(TINY_PPO, cluster, draw).calls == draw


@pytest.mark.parametrize(
    ("flow", "cluster"),
    [
        (ppo(LLAMA_70B, LLAMA_70B, fixed_work(1024, 4096, 4096, minibatches=8)), Cluster(16, 8, "h100")),
        (grpo(shape("Qwen/Qwen3-30B-A3B"), fixed_work(128, 1024, 4096, samples=8)), Cluster(4, 8, "h100")),
        (grpo(replace(LLAMA_8B, lora_rank=16), fixed_work(32, 1024, 1024, samples=8)), Cluster(1, 1, "h100")),
    ],
    ids=["70B PPO at 8k", "MoE GRPO", "8B LoRA"],
)
def test_the_models_that_people_train_fit(flow, cluster):
    plan = make_plan(flow, cluster)
    assert len(plan.peak_memory_gib) == cluster.size and max(plan.peak_memory_gib) < 80
    assert plan.lower_bound_seconds <= plan.step_seconds < 1.25 * plan.lower_bound_seconds


def test_headroom_is_kept_where_a_plan_can_keep_it():
    flow = grpo(replace(QWEN_4B, lora_rank=8), fixed_work(512, 1024, 1024))
    plan = make_plan(flow, Cluster(1, 1, "h100", headroom=0.25))
    assert 0.7 < plan.peak_memory_gib[0] / 79.2 <= 0.75
    assert Plan.from_dict(plan.to_dict()).cluster == plan.cluster
    tight = make_plan(flow, Cluster(1, 1, "h100", headroom=0.9))
    assert tight.fits and any(
        "may run out of memory" in line for line in describe_plan(tight, flow)[0].sentences
    )
    with pytest.raises(PlanError, match="headroom is 7"):
        Cluster(headroom=7)


def test_long_contexts_get_cp_and_gain_by_it():
    flow = grpo(shape("Qwen/Qwen3-8B"), fixed_work(4, 130_048, 1024, samples=2))
    cluster = Cluster(4, 8, "h100")
    plan, plain = (make_plan(replace(flow, extra_axes=axes), cluster) for axes in (True, False))
    assert plan.calls["actor_train"].layout.cp > 1 == plan.calls["actor_gen"].layout.cp
    assert {at.layout.cp for at in plain.calls.values()} == {1} and plan.step_seconds < plain.step_seconds
