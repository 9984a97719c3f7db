"""Two processes with NCCL's real process groups, which on the null GPU carry nothing."""

import multiprocessing
from collections import Counter
from datetime import timedelta
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

from planner.geometry.layout import Layout
from rlhf_ray.engines.cuda_memory import use_expandable_segments
from rlhf_ray.engines.mesh import MeshFactory
from rlhf_ray.engines.replica import Replica
from rlhf_ray.engines.training.trainer import Trainer
from rlhf_ray.models.kernels.compiling import COMPILE
from rlhf_ray.worker.world import ProcessWorld
from tests.engines import ranks

from .conftest import ON_NULL_GPU
from .real_widths import save_model

pytestmark = pytest.mark.skipif(not ON_NULL_GPU, reason="NCCL refuses two ranks on one real GPU")

DEVICE = torch.device("cuda", 0)
SECONDS = 300


def operations_of_an_update(meshes, spec, layout, **options):
    """How often each of torch's operations ran in it, with 6 micro-batches of 1,001 tokens."""
    mesh = meshes.get([0, 1], layout)
    placement = ranks.placed(mesh, micro_batch_tokens=1024, **options)
    replica = Replica(spec, mesh, dtype=torch.bfloat16, sharded=placement.zero == 3)
    trainer = Trainer(replica, ranks.UNCLIPPED, placement)
    batch = ranks.sequences([(1000, [2])] * 6)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        trainer.update(batch, ranks.WEIGHTED, lr=1e-3)
    return Counter(event.name for event in profile.events())


def play(rank, folder, spec, results):
    use_expandable_segments()
    COMPILE.verdicts[DEVICE] = False  # other tests wait for the compiler
    world = ProcessWorld("127.0.0.1", DEVICE)
    world.join(rank, 2, folder / "first")
    meshes = MeshFactory(DEVICE, timedelta(seconds=SECONDS))
    found = {
        "interleaved": operations_of_an_update(meshes, spec, Layout(pp=2, vpp=2)),
        "deferred": operations_of_an_update(meshes, spec, Layout(dp=2), zero=3, defer_reduction=True),
        "overlapped": operations_of_an_update(meshes, spec, Layout(tp=2), sequence_parallel=True),
    }
    # A new plan makes a new world, whose groups must share memory again.
    world.join(1 - rank, 2, folder / "second")
    meshes = MeshFactory(DEVICE, timedelta(seconds=SECONDS))
    found["again"] = operations_of_an_update(meshes, spec, Layout(tp=2), sequence_parallel=True)
    dist.destroy_process_group()
    results.send(found)


def test_interleaving_deferred_reduction_and_overlap_run_on_nccl(tmp_path):
    spec = save_model(tmp_path / "model", "qwen3", num_hidden_layers=4, vocab_size=1024, hidden_size=512)
    context = multiprocessing.get_context("spawn")
    pipes = [context.Pipe(duplex=False) for _ in range(2)]
    processes = [
        context.Process(target=play, args=(rank, tmp_path, spec, pipes[rank][1])) for rank in range(2)
    ]
    try:
        for process, (_, theirs) in zip(processes, pipes, strict=True):
            process.start()
            theirs.close()
        found = []
        waiting = [ours for ours, _ in pipes]
        while waiting:
            ready = wait(waiting, SECONDS)
            assert ready, f"The ranks did not finish in {SECONDS} s."
            found.append(ready[0].recv())
            waiting.remove(ready[0])
    finally:
        for process in processes:
            process.kill()
            process.join()

    for counts in found:
        # A micro-batch crosses three borders each way.
        assert (counts["interleaved"]["c10d::send"], counts["interleaved"]["c10d::recv_"]) == (6 * 3, 6 * 3)
        assert counts["deferred"]["c10d::_reduce_scatter_base_"] == 4 + 1
        for name in ("overlapped", "again"):
            assert counts[name]["symm_mem::fused_all_gather_matmul"] == 6 * 4 * 4
            assert counts[name]["symm_mem::fused_matmul_reduce_scatter"] == 6 * 4 * 4
