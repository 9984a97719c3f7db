"""What the gauges keep repeating between two steps."""

import math
from contextlib import closing
from types import SimpleNamespace

import pytest
from ray.util.metrics import Gauge

from rlhf_ray.driver import probes
from rlhf_ray.launch import monitoring

from ..machine import wait_for


@pytest.fixture
def sent(monkeypatch):
    """Each name, device and value that Ray is given."""
    found, real_set = [], Gauge.set

    def noting(gauge, value, tags=None):
        real_set(gauge, value, tags)
        found.append((gauge.info["name"], (tags or {}).get("device"), value))

    monkeypatch.setattr(Gauge, "set", noting)
    monkeypatch.setattr(monitoring, "REPEAT_SECONDS", 0.05)
    return found


def plan_on(devices):
    peaks = dict.fromkeys(devices, 1.0)
    return SimpleNamespace(calls={"train": devices}, devices=devices, call_seconds={}, peak_memory_gib=peaks)


def repeated(sent):
    """At least one whole round."""
    sent.clear()
    wait_for(lambda: [name for name, _, _ in sent].count("rlhf_step") >= 3)
    return set(sent)


def test_a_loss_that_turns_nan_is_not_shown_at_its_last_good_value(pool, sent):
    plan = plan_on([0])
    with closing(monitoring.RayGauges("run", pool, 0)) as gauges:
        gauges.publish({"step": 1, "step_seconds": 1.0, "loss": 0.5}, [], plan)
        assert ("rlhf_loss", None, 0.5) in repeated(sent)

        gauges.publish({"step": 2, "step_seconds": 1.0, "loss": math.nan}, [], plan)
        assert "rlhf_loss" not in {name for name, _, _ in repeated(sent)}


def test_a_device_that_leaves_the_plan_loses_its_gauges(pool, sent, monkeypatch):
    monkeypatch.setattr(monitoring, "MEMORY_SECONDS", 0.0)
    metrics = {"step": 1, "step_seconds": 1.0}
    with closing(monitoring.RayGauges("run", pool, 0)) as gauges:
        gauges.publish(metrics, [], plan_on([0, 1]))
        # A worker answers in order, so the first plan's answers are there after this.
        assert probes.peak_memory_now(pool, 1)

        def has_measured():
            # Each step brings a new plan object, as it does when a run tunes its drafts.
            gauges.publish(metrics, [], plan_on([0]))
            return ("rlhf_peak_memory_bytes", "0") in {(name, device) for name, device, _ in list(sent)}

        wait_for(has_measured)
        assert {device for _, device, _ in repeated(sent)} == {None, "0"}
