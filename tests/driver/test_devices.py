"""What is particular to GPUs in the runtime, as far as a machine without one can show it."""

import ctypes
import os
import time
import weakref
from types import SimpleNamespace

import pytest
import ray
import torch
import torch.distributed as dist

import rlhf_ray as rr
from planner.geometry.layout import Placement
from planner.hardware.profiles import GIB
from rlhf_ray.cluster import discovery
from rlhf_ray.driver.pool import WorkerPool
from rlhf_ray.engines import offload
from rlhf_ray.engines.cuda_memory import fixed_segments
from rlhf_ray.worker import health
from rlhf_ray.worker.actor import gpu_index
from rlhf_ray.worker.model_worker import ModelWorker

from .. import harness, tiny

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("visible", "gpu", "index"),
    [("5", "5", 0), (None, "5", 5), ("4,5,6,7", "6", 2), ("GPU-a,GPU-b", "GPU-b", 1)],
)
def test_a_worker_takes_the_gpu_that_ray_gave_it(monkeypatch, visible, gpu, index):
    monkeypatch.setattr(os, "environ", {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})
    assert gpu_index(gpu) == index


def failing_device():
    def check(device):
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")

    health.check_device = check


def corrupting_link():
    def all_reduce(tensor, group=None, real=dist.all_reduce):
        real(tensor, group=group)
        tensor[-1] += 1

    dist.all_reduce = all_reduce


def hanging_device():
    health.check_device = lambda device: time.sleep(600)


def test_a_broken_device_or_link_is_named(ray_cluster, monkeypatch):
    pool = WorkerPool(wait_seconds=30, call_timeout=1800)
    faults = [
        (corrupting_link, r"link between device 0 \(on [\d.]+\) and device 1 .* arrived changed"),
        (failing_device, r"device 1 \(on [\d.]+\) is broken: .*ECC"),
        (hanging_device, r"did not end within a minute on device 1 \(on [\d.]+\)\.$"),
    ]
    try:
        pool.grow({"test": Placement(range(2))}, harness.CLUSTER)
        for fault, message in faults:
            ray.get(pool.workers[1].__ray_call__.remote(lambda _, fault=fault: fault()))
            monkeypatch.setattr(health, "SECONDS", 10 if fault is hanging_device else 50)
            with pytest.raises(rr.RunError, match=message):
                pool._join_world()
    finally:
        pool.close()


def test_neighbours_link_all_devices():
    assert health.neighbour_pairs([0, 1, 4, 5, 9]) == [[(0, 1), (4, 5)], [(1, 4), (5, 9)]]
    assert health.neighbour_pairs([3]) == []


def test_cuda_graphs_go_before_the_world_that_they_use():
    class Graphs:
        def __init__(self):
            self.step = self  # a recorded step refers to its runner, and so to its graphs

    replica, alive = SimpleNamespace(graphs=Graphs()), []
    graphs = weakref.ref(replica.graphs)
    world = SimpleNamespace(device=torch.device("cpu"), join=lambda *_: alive.append(graphs() is not None))
    worker = ModelWorker(0, world, None)
    worker._replicas["actor_gen"] = replica
    worker.join([0], None)
    assert alive == [False]


def test_pinned_memory_has_the_size_of_what_it_holds(monkeypatch):
    registered = {}
    runtime = SimpleNamespace(
        cudaHostRegister=lambda address, size, _: registered.update({address: size}),
        cudaHostUnregister=registered.pop,
    )
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "check_error", lambda _: None)
    owner = offload.CpuOffloader([])
    buffers = offload.pinned_buffers({1: 2**20 + 512, 2: 0, 3: 100}, owner)
    ((address, size),) = registered.items()
    assert size == 2**20 + 1024 and [len(buffer) for buffer in buffers.values()] == [2**20 + 512, 100]
    buffers[3].fill_(7)
    assert ctypes.string_at(address + 2**20 + 511, 3) == b"\0\7\7"
    del owner
    assert not registered


def test_the_buffer_for_vllm_is_not_in_an_expandable_segment(monkeypatch):
    settings = []
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "max_split_size_mb:512,expandable_segments:True")
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", settings.append)
    with fixed_segments():
        assert settings == ["max_split_size_mb:512,expandable_segments:False"]
    assert settings[1:] == [os.environ["PYTORCH_ALLOC_CONF"]]


@pytest.mark.parametrize(
    ("line", "memory_gib", "link_gb_per_s"),
    [
        ("NVIDIA A100-SXM4-40GB, 40960, 620", 39.4, 165),
        ("NVIDIA H100 PCIe, 81559, 470", 79.2, 40),
        ("NVIDIA L4, 23034, 470", 22.0, 12),
        ("NVIDIA L40, 23034, 470", 22.0, 165),
    ],
)
def test_a_node_is_asked_for_its_gpus(ray_cluster, tmp_path, monkeypatch, line, memory_gib, link_gb_per_s):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{line}'\necho '{line}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)

    def ask(path=str(tmp_path)):
        from unittest.mock import patch

        from rlhf_ray.cluster.discovery import _smallest_gpu

        with patch.dict(os.environ, PATH=path):
            return _smallest_gpu()

    monkeypatch.setattr(discovery, "_smallest_gpu", ask)
    monkeypatch.setattr(discovery, "ASK_SECONDS", 120)
    found = discovery.ray_cluster()
    assert (found.nodes, found.devices_per_node, found.hardware.link_gb_per_s) == (2, 2, link_gb_per_s)
    assert found.hardware.memory_gib == pytest.approx(memory_gib, abs=0.05)
    assert found.hardware.host_memory_gib < ray.cluster_resources()["memory"] / GIB


def test_a_run_is_priced_with_the_kernels_and_refused_with_the_memory_that_its_gpus_have(
    pool, models, monkeypatch
):
    experiment = rr.Experiment(rr.algorithms.generate(models.actor, harness.GENERATION), harness.PROMPTS)
    plan = experiment.plan(rr.Cluster(2, 2, "h100"), harness.one_device(experiment))
    monkeypatch.setattr(pool, "find_missing_fast_paths", lambda avoid: ("paged_attention",))
    with rr.Run(experiment, plan, 30, 120, pool) as run:
        assert run.plan.cluster.hardware.lacks == ("paged_attention",) and run.plan.calls == plan.calls
        assert run.plan.step_seconds > plan.step_seconds
    monkeypatch.setattr(pool, "gpu_bytes", {0: 2 * GIB})
    with pytest.raises(rr.JobError, match=r"device 0, which has 2.0 and not the 79.2 of h100"):
        rr.Run(experiment, plan, 30, 120, pool)


def test_a_plan_is_priced_again_where_the_recurrent_kernels_do_not_run(pool, tmp_path):
    graph = rr.algorithms.generate(tiny.save_model(tmp_path, "qwen3_next"), harness.GENERATION)
    experiment = rr.Experiment(graph, harness.PROMPTS, dtype="bfloat16")
    cluster = rr.Cluster(2, 2, {"like": "h100", "recurrent_kernels": True})
    plan = experiment.plan(cluster, harness.one_device(experiment))
    with rr.Run(experiment, plan, 30, 120, pool) as run:
        assert not run.plan.cluster.hardware.recurrent_kernels
        assert run.plan.step_seconds > plan.step_seconds
