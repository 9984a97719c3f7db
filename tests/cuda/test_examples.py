"""Every GPU job in `jobs/` plays three steps under the real allocator, and reserves about what was estimated."""

import json
import os
import subprocess
import sys

import pytest
import torch
import yaml

from rlhf_ray.jobfile import load_job
from rlhf_ray.rehearsal.command import script_for
from rlhf_ray.rehearsal.gpu_rank import play_on_device
from rlhf_ray.rehearsal.on_gpu import demanding_devices

from ..conftest import ROOT
from .processes import in_new_process

JOBS = {file.stem: yaml.safe_load(file.read_text()) for file in sorted(ROOT.glob("jobs/*.yaml"))}
GPU_JOBS = [name for name, job in JOBS.items() if job.get("cluster", {}).get("device", "cpu") != "cpu"]
CARD_GIB = 79.18

pytestmark = [pytest.mark.timeout(1800)]


def reserved_and_estimated_gib(name, *overrides):
    """Of the plan's fullest device."""
    job = load_job(ROOT / f"jobs/{name}.yaml", overrides)
    setup = job.experiment().setup
    plan = setup.plan(job.cluster.resolve(), job.plan, job.streaming)
    script = script_for(setup, plan)
    trace = play_on_device(script, demanding_devices(script)[0], torch.device("cuda", 0))
    assert trace.out_of_memory is None
    assert trace.lacks == ("flash_attention_3",)
    return trace.reserved_bytes / 2**30, max(plan.peak_memory_gib)


def rehearse(*overrides, **environment):
    command = [sys.executable, "-m", "rlhf_ray", "plan", "jobs/grpo_8b.yaml", *overrides]
    command += ["--rehearse", "--on-gpu", "--json"]
    return subprocess.run(command, cwd=ROOT, env=os.environ | environment, stdout=subprocess.PIPE)


@pytest.mark.parametrize("name", [name for name in GPU_JOBS if name != "grpo_8b"])
def test_an_example_fits_its_estimate(name, record_property):
    reserved, estimated = in_new_process(reserved_and_estimated_gib, name)
    record_property("GiB reserved and estimated", (reserved, estimated))
    assert reserved < CARD_GIB
    assert 0.8 <= reserved / estimated <= 1.02


def test_the_8b_example_fits_on_the_builtin_engine(record_property):
    """With fixed segments, cuBLAS's workspace pins the first step's cache, and the second step does not fit."""
    reserved, estimated = in_new_process(reserved_and_estimated_gib, "grpo_8b", "generation.engine=builtin")
    record_property("GiB reserved and estimated", (reserved, estimated))
    assert 0.8 <= reserved / estimated <= 1.02


def test_a_trained_tower_fits_its_estimate_under_zero_3():
    overrides = ("models.actor.train_vision=true", "plan.actor_train={devices: 0-7, dp: 8, zero: 3}")
    reserved, estimated = in_new_process(reserved_and_estimated_gib, "grpo_vl_7b", *overrides)
    assert 0.8 <= reserved / estimated <= 1.02


def test_the_command_reports_memory_and_seconds_of_the_8b_example(record_property):
    ended = rehearse()
    plan = json.loads(ended.stdout)
    report = plan["rehearsal"]
    reserved, estimated = report["reserved_memory_gib"], max(plan["peak_memory_gib"])
    record_property("GiB reserved and estimated", (reserved, estimated))
    assert ended.returncode == 0
    assert report["collectives_match"] is True
    assert 0.8 <= reserved / estimated <= 1.02
    assert list(report["call_seconds"]) == ["actor_gen", "ref_inf", "actor_train"]
    assert min(report["call_seconds"].values()) > 0
    assert report["timed_on_builtin"] == ["actor_gen"]


def test_the_command_fails_if_a_rank_runs_out_of_memory(capfd):
    ended = rehearse("cluster.devices_per_node=1", "cluster.device={like: h100, memory_gib: 400}")
    assert ended.returncode == 1
    assert (
        "ran out of memory while it loaded its models"
        in json.loads(ended.stdout)["rehearsal"]["out_of_memory"]
    )
    assert "and the plan is for the 400.0" in " ".join(capfd.readouterr().err.split())
