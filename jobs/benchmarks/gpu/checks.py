"""The stages that check results rather than time them."""

import math
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from planner.engines.vllm_weights import rank_buckets
from planner.geometry import shards
from planner.geometry.layout import Layout, Placement
from planner.hardware.cluster import Cluster
from planner.search.planning import estimate
from rlhf_ray.engines.cuda_memory import use_expandable_segments
from rlhf_ray.engines.vllm.weights import receive_buckets, send_weights
from rlhf_ray.rehearsal.script import RehearsalScript
from rlhf_ray.worker import health

from .. import flows
from .bench import Bench, Figures, random_weights
from .grpo import Grpo
from .steps import LARGE, SMALL, TINY_WORK

FAMILIES = ("qwen3", "gemma2", "mixtral")  # of tests/gpu
SPAWN = multiprocessing.get_context("spawn")


def tests(bench: Bench) -> Figures:
    """A process for each family on a GPU, where each has its kernels to compile."""
    others = [" or ".join(other for other in FAMILIES if other != family) for family in FAMILIES]
    pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "tests/gpu", "-k"]
    running = [subprocess.Popen([*pytest, f"not ({names})"]) for names in bench.size(others, others[:1])]
    failed = sum(bool(process.wait()) for process in running)
    yield {"failed_processes": failed}
    if failed:
        raise SystemExit("Tests failed.")


def two_ranks(bench: Bench) -> Figures:
    """Two steps with TP, PP, DP and reallocation on two ranks of the one device, against one rank."""
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(3, SPAWN) as pool:
        runs = [pool.submit(_rank, bench, *rank, Path(folder)) for rank in ((0, 1), (0, 2), (1, 2))]
        (wanted, norm), (tokens, found), _ = (run.result() for run in runs)
    yield {"same_tokens": tokens == wanted, "grad_norm_error": abs(found / norm - 1)}
    if tokens != wanted or not math.isclose(found, norm, rel_tol=1e-3):
        raise SystemExit("Two ranks do not give the result of one.")


def shared_weights(bench: Bench) -> Figures:
    """Weights go to another process as they go to vLLM's, under the allocator setting that hinders it."""
    use_expandable_segments()
    spec, (ours, theirs), sent = bench.spec(SMALL, tie_word_embeddings=False), SPAWN.Pipe(), list[int]()
    SPAWN.Process(target=_take_weights, args=(theirs, bench.device), daemon=True).start()
    theirs.close()

    def gather(into: Mapping[str, Tensor]) -> None:
        for tensor in into.values():
            tensor.fill_(len(sent) % 7 + 1)
            sent.append(tensor.numel() * (len(sent) % 7 + 1))

    buckets = rank_buckets(spec.shape, Layout(), 0, bench.dtype.itemsize)
    send_weights(ours, spec, buckets, gather, dtype=bench.dtype, device=bench.device, timeout_seconds=50)
    intact = ours.recv() == sum(sent) and len(sent) == len(shards.logical_tensors(spec.shape))
    yield {"buckets": len(buckets), "intact": intact}
    if not intact:
        raise SystemExit("The weights arrived changed.")


def _rank(bench: Bench, number: int, size: int, folder: Path) -> tuple[Any, float]:
    os.environ["NCCL_HOSTID"] = f"rank-{number}"  # NCCL refuses two ranks of one host on one GPU
    torch.set_num_threads(1)
    health.check_device(bench.device)
    spec, devices = bench.spec(LARGE, tiny=True), range(size)
    flow = flows.grpo(spec.shape, TINY_WORK)
    placements = {
        "actor_gen": Placement(devices, Layout(tp=size)),
        "ref_inf": Placement(devices, Layout(pp=size), micro_batch_tokens=64, offload=True),
        "actor_train": Placement(devices, Layout(dp=size), zero=3 * (size > 1), micro_batch_tokens=64),
    }
    script = RehearsalScript(
        flow, estimate(flow, Cluster(1, size), placements), {"actor": spec, "ref": spec}, "float32"
    )
    with random_weights():
        run = Grpo(bench, script, number, folder / f"world-{size}")
    for pairs in health.neighbour_pairs(devices):
        if problem := health.check_link(pairs, bench.device):
            raise RuntimeError(problem)
    columns, metrics, _ = [run.step(step) for step in range(2)][-1]
    run.join(folder / f"next-world-{size}")  # as for a new plan, while its graphs are alive
    return {id: tokens.tolist() for id, tokens in columns["actor_gen.response"].items()}, metrics["grad_norm"]


def _take_weights(connection: Connection, device: torch.device) -> None:
    total = 0
    for bucket in receive_buckets(connection, connection.recv(), device):
        total += sum(int(tensor.sum(dtype=torch.float64)) for tensor in bucket.values())
    connection.send(total)
