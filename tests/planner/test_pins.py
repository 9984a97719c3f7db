from dataclasses import replace

import pytest

from jobs.benchmarks.flows import fixed_work, grpo
from planner.errors import PlanError
from planner.geometry.layout import Layout
from planner.hardware.cluster import Cluster
from planner.pins import parse_pins
from planner.plan import Plan
from planner.search.planning import make_plan

from .jobs import GRPO_4B, HOST, TINY, TINY_PPO

CLUSTER = Cluster(1, 8, HOST)


@pytest.mark.parametrize(("given", "devices"), [(2, [2]), ("2", [2]), ("1-3", [1, 2, 3]), ([1, 0], [0, 1])])
def test_ways_to_write_devices(given, devices):
    pin = parse_pins({"call": {"devices": given, "tp": len(devices)}})["call"]
    assert (list(pin.devices), pin.layout) == (devices, Layout(tp=len(devices)))


@pytest.mark.parametrize(
    ("pins", "message"),
    [
        ({"actor_trian": {"devices": 0}}, "Did you mean 'actor_train'"),
        ({"actor_gen": {"devices": 0, "offlod": True}}, "Did you mean 'offload'"),
        ({"actor_gen": {"devices": "0-3", "dp": 2}}, r"4 devices \(0-3\), but dp 2 x tp 1 x pp 1 is 2"),
        ({"actor_gen": {"devices": [0, 2], "dp": 2}}, "consecutive"),
        ({"actor_gen": {"devices": [1, 1], "dp": 2}}, "named once"),
        ({"actor_gen": {"devices": "3-1"}}, "Write a device"),
        ({"actor_gen": {"devices": -1}}, "Write a device"),
        ({"actor_gen": {"dp": 2}}, "devices is missing"),
        ({"actor_gen": [0, 1]}, "must be a mapping"),
        ({"actor_gen": {"devices": "7-8", "dp": 2}}, "wants devices 7-8, but the cluster has 8"),
        ({"actor_gen": {"devices": "0-7", "tp": 8}}, "4 attention heads"),
        ({"actor_gen": {"devices": "0-7", "pp": 8}}, "4 layers"),
        ({"actor_gen": {"devices": "0-1", "dp": 2, "zero": 3}}, "zero: 3"),
        ({"actor_gen": {"devices": "0-1", "pp": 2, "vpp": 2}}, "for inference and training"),
        ({"actor_train": {"devices": "0-1", "dp": 2, "vpp": 2}}, "pp must be more than 1"),
        (
            {"actor_train": {"devices": "0-1", "pp": 2, "vpp": 3}},
            "pp 2 x vpp 3 is more than the model's 4 layers",
        ),
        ({"actor_train": {"devices": "0-1", "dp": 2, "defer_reduction": True}}, "a train call with zero: 3"),
        ({"actor_gen": {"devices": 0, "kv_cache_tokens": 8}}, "one sequence may need 32"),
        ({"actor_train": {"devices": 0, "zero": 2}}, "0, 1 or 3"),
        ({"actor_train": {"devices": 0, "dp": True}}, "whole number"),
        ({"actor_train": {"devices": 0, "micro_batch_tokens": 0}}, "whole number"),
        ({"actor_train": {"devices": 0, "recompute": "yes"}}, "true or false"),
        ("symetric", "Did you mean 'symmetric'"),
    ],
)
def test_a_wrong_pin_is_explained(pins, message):
    with pytest.raises(PlanError, match=message):
        make_plan(TINY_PPO, CLUSTER, pins)


def test_pinned_calls_are_kept_and_the_options_left_out_are_searched():
    pins = {"actor_train": {"devices": "1-2", "dp": 2, "recompute": True, "micro_batch_tokens": 777}}
    plan = make_plan(GRPO_4B, Cluster(2, 2, "l40s"), pins)
    at = plan.calls["actor_train"]
    assert (at.devices, at.layout, at.recompute, at.micro_batch_tokens) == (range(1, 3), Layout(2), True, 777)
    assert at.zero == 3 and plan.fits  # nothing less fits 48 GB


def test_interleaving_and_deferred_reduction_are_stored_and_older_plans_have_neither():
    pin = {"devices": "0-3", "dp": 2, "pp": 2, "vpp": 2, "zero": 3, "defer_reduction": True}
    stored = make_plan(grpo(TINY, fixed_work(8, 16, 16)), CLUSTER, {"actor_train": pin}).to_dict()
    placement = Plan.from_dict(stored).calls["actor_train"]
    assert (placement.layout, placement.defer_reduction) == (Layout(dp=2, pp=2, vpp=2), True)
    del stored["calls"]["actor_train"]["vpp"], stored["calls"]["actor_train"]["defer_reduction"]
    placement = Plan.from_dict(stored).calls["actor_train"]
    assert (placement.layout, placement.defer_reduction) == (Layout(dp=2, pp=2), False)


def test_a_plan_for_another_job_or_a_larger_cluster_is_refused():
    flow = grpo(TINY, fixed_work(8, 16, 16))
    plan = make_plan(flow, Cluster(1, 2, HOST), "symmetric")
    with pytest.raises(PlanError, match="does not place reward_inf"):
        make_plan(TINY_PPO, CLUSTER, plan)
    with pytest.raises(PlanError, match="the cluster has 1"):
        make_plan(flow, Cluster(1, 1, HOST), plan)


def test_a_saved_plan_serves_longer_sequences_than_it_was_made_for():
    cluster = Cluster(1, 1, HOST)
    plan = make_plan(grpo(TINY, fixed_work(2, 4, 4)), cluster)
    again = make_plan(grpo(TINY, fixed_work(2, 40, 40)), cluster, plan)
    assert again.calls["actor_gen"] == replace(plan.calls["actor_gen"], kv_cache_tokens=160)
