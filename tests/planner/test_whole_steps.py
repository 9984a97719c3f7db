"""Whole steps against NeMo-RL 0.3's published ones, and the fit of their overheads."""

from dataclasses import replace

import numpy as np
import pytest

from jobs.benchmarks import whole_steps
from jobs.benchmarks.flows import fixed_work, grpo
from jobs.benchmarks.step_runs import predicted_seconds, steps_with_phases
from planner.dataflow.graph import Call, Dataflow, DataflowModel
from planner.estimator.estimate import estimate
from planner.geometry.layout import Placement
from planner.hardware.cluster import Cluster

from .jobs import QWEN_4B


def test_steps_and_their_large_phases_take_about_as_long_as_published():
    ratios = [whole_steps.ratios_of(step, {}) for step in steps_with_phases()]
    assert np.median([each["step"] for each in ratios]) == pytest.approx(1, abs=0.07)
    for each in ratios:
        assert [each[name] for name in ("step", "generate", "train")] == pytest.approx([1] * 3, abs=0.2)
        assert 0.3 < each["reshard"] < 1.5


def test_the_fit_finds_the_overheads_that_made_the_steps():
    truth = {"passes": 1.4, "experts": 1.8, "vllm_sampling": 2.0, "transfers": 1.5, "sleep_seconds": 2.0}
    engine = whole_steps.engine_with(truth)
    steps = [replace(step, measured=predicted_seconds(step, engine)) for step in steps_with_phases()[::3]]
    found = whole_steps.fit_overheads(steps)
    assert [found["passes"], found["experts"]] == pytest.approx([1.4, 1.8], rel=0.1)


def test_only_calls_that_share_devices_pay_for_taking_them_over():
    work = fixed_work(8, 64, 64)
    cluster = Cluster(1, 3, "h200")
    flow = grpo(QWEN_4B, work)
    apart = {call.name: Placement(range(index, index + 1)) for index, call in enumerate(flow.placed)}
    shared = estimate(flow, cluster, apart | {"ref_inf": apart["actor_train"]}).call_seconds
    alone = Dataflow({"actor": DataflowModel(QWEN_4B)}, (Call("actor_train", "train", "actor", work=work),))
    training = estimate(alone, cluster, {"actor_train": Placement(range(1))}).call_seconds["actor_train"]
    assert estimate(flow, cluster, apart).call_seconds["actor_train"] == pytest.approx(training)
    assert 0.1 < shared["actor_train"] - training < 1
