"""How many drafts the planner gives, and what it expects of them."""

from dataclasses import replace

import numpy as np
import pytest

from jobs.benchmarks.flows import fixed_work, grpo, shape
from jobs.benchmarks.long_tail import HEAD, WORKLOADS
from planner.dataflow.drafter import Drafter
from planner.engines.drafting import DraftTally, draft_length, tokens_per_round
from planner.errors import PlanError
from planner.estimator.draft_costs import round_seconds
from planner.estimator.engine_costs import ENGINE_COSTS
from planner.estimator.estimate import estimate, machine_of_plan
from planner.estimator.machine import BUILTIN
from planner.estimator.measured_drafts import schedules_for, with_tally
from planner.estimator.pass_time import token_seconds
from planner.explain.drafts import describe_schedule
from planner.geometry.layout import Layout
from planner.geometry.rank_sizes import rank_sizes
from planner.hardware.cluster import Cluster
from planner.plan import Plan
from planner.search.planning import make_plan

from .jobs import QWEN_4B

ONE_GPU = Cluster(1, 1, "h200")
SUFFIXES = Drafter("suffix", 0.45)


def job(drafter, engine="builtin", samples=64):
    work = replace(fixed_work(samples, 256, 4096), response_tokens=1024)
    flow = grpo(QWEN_4B, work)
    return flow.with_call(replace(flow.call("actor_gen"), drafter=drafter, engine=engine))


def test_a_round_yields_what_drafts_that_are_tossed_for_do():
    right = np.random.default_rng(0).random((200_000, 3)) < 0.75
    assert tokens_per_round(0.75, 3) == pytest.approx(1 + right.cumprod(1).sum(1).mean(), rel=0.005)


def test_drafts_get_fewer_as_more_samples_are_live_and_end_where_they_lose():
    schedule = make_plan(job(SUFFIXES, samples=512), ONE_GPU).draft_schedules["actor_gen"]
    lengths = [draft_length(schedule, rows) for rows in (1, 4, 16, 64, 256, 512)]
    assert lengths == sorted(lengths, reverse=True) and lengths[0] >= 2 and lengths[-1] == 0


@pytest.mark.parametrize("engine", ["builtin", "vllm"])
def test_the_schedule_beats_each_fixed_length_and_a_useless_drafter_gets_none(engine):
    drafter = SUFFIXES if engine == "builtin" else HEAD
    flow = job(drafter, engine, samples=48 if engine == "builtin" else 256)
    plan = make_plan(flow, ONE_GPU)

    def generation_seconds(length):
        pinned = replace(plan.calls["actor_gen"], draft_tokens=length)
        return estimate(flow, ONE_GPU, plan.calls | {"actor_gen": pinned}).call_seconds["actor_gen"]

    assert generation_seconds(None) < 1.005 * min(map(generation_seconds, (0, 1, 2, 3, 5)))
    assert generation_seconds(None) < 0.9 * generation_seconds(0)
    useless = make_plan(job(replace(drafter, acceptance=0.05), engine), ONE_GPU)
    assert useless.draft_schedules == {"actor_gen": ()}
    assert useless.step_seconds == pytest.approx(
        make_plan(job(None, engine), ONE_GPU).step_seconds, rel=0.002
    )


def test_the_baseline_stays_that_with_no_drafter_and_a_plan_keeps_its_schedule():
    plain = make_plan(job(None), ONE_GPU)
    drafted = make_plan(job(SUFFIXES), ONE_GPU)
    assert drafted.colocated_step_seconds == pytest.approx(plain.colocated_step_seconds)
    assert plain.colocated_drafted_step_seconds == plain.colocated_step_seconds
    assert (
        drafted.step_seconds <= drafted.colocated_drafted_step_seconds < 0.95 * drafted.colocated_step_seconds
    )
    assert Plan.from_dict(drafted.to_dict()) == drafted


def test_a_drafter_that_the_job_has_not_asked_for_stays_off_vllm():
    flow = job(replace(SUFFIXES, builtin_only=True), "vllm")
    assert make_plan(flow, ONE_GPU).draft_schedules == {}
    with pytest.raises(PlanError, match="nothing drafts for that call on the vllm engine"):
        make_plan(flow, ONE_GPU, {"actor_gen": {"devices": 0, "draft_tokens": 2}})


def test_a_small_model_takes_memory_and_gives_its_cache_up_where_it_does_not_pay():
    small = Drafter("model", 0.8, shape("Qwen/Qwen3-0.6B"))
    plain = make_plan(job(None, samples=4), ONE_GPU)
    drafted = estimate(job(small, samples=4), ONE_GPU, plain.calls)
    assert drafted.fullest_device_gib["actor_gen drafter"] == pytest.approx(0.596e9 * 2 / 2**30, rel=0.01)
    off = plain.calls | {"actor_gen": replace(plain.calls["actor_gen"], draft_tokens=0)}
    assert estimate(job(small, samples=4), ONE_GPU, off).peak_memory_gib == plain.peak_memory_gib
    crowded = make_plan(job(replace(small, acceptance=0.3), samples=2048), ONE_GPU)
    assert crowded.calls["actor_gen"].draft_tokens == 0


@pytest.mark.parametrize(
    ("accepted", "extra_cost", "drafts"),
    [(4500, 1, "as planned"), (9000, 1, "more"), (200, 1, "none"), (4500, 20, "none")],
)
def test_what_a_run_measures_sets_the_schedule(accepted, extra_cost, drafts):
    """The machine is three times as slow as estimated, which says nothing of drafts."""
    flow = job(SUFFIXES)
    plan = make_plan(flow, ONE_GPU)
    machine = machine_of_plan(ONE_GPU, plan.calls, None, BUILTIN)
    load = (
        ENGINE_COSTS["builtin"].machine_for(machine, flow.call("actor_gen")),
        rank_sizes(QWEN_4B, Layout()),
    )
    plain = token_seconds(*load, Layout(), 8, 2000)
    added = round_seconds(*load, Layout(), 8, 2000, 2) - plain
    tally = DraftTally(tried=10_000, accepted=accepted)
    for _ in range(10):
        tally.add_pass(rows=8, drafts=0, context_tokens=16_000, seconds=3 * plain)
        tally.add_pass(rows=8, drafts=16, context_tokens=16_000, seconds=3 * (plain + extra_cost * added))

    measured = with_tally(flow, plan, "actor_gen", tally, None)
    assert measured.call("actor_gen").drafter.cost_ratios == ((8, pytest.approx(extra_cost)),)
    before = draft_length(plan.draft_schedules["actor_gen"], 8)
    after = draft_length(schedules_for(measured, plan, None)["actor_gen"], 8)
    assert before and {"as planned": after == before, "more": after > before, "none": after == 0}[drafts]


def test_fp8_weights_speed_up_a_lone_sample():
    flow = job(None, "vllm", samples=1)
    plan = make_plan(flow, ONE_GPU)
    fp8 = estimate(flow.with_call(replace(flow.call("actor_gen"), fp8_weights=True)), ONE_GPU, plan.calls)
    assert 0.7 < fp8.call_seconds["actor_gen"] / plan.call_seconds["actor_gen"] < 0.95


@pytest.mark.slow
def test_a_head_speeds_up_a_long_tail_by_half():
    plan = make_plan(WORKLOADS["B"].flow(drafter=HEAD), WORKLOADS["B"].cluster)
    assert plan.colocated_step_seconds / plan.step_seconds > 1.45


def test_a_schedule_in_words():
    assert describe_schedule(((5, 3), (22, 1))) == "3 drafts up to 5 samples, 1 up to 22"
    assert describe_schedule(()) == "no drafts"
