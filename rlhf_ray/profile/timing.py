"""The workers' side of a profile: it runs probes through the real engines. It knows nothing of Ray."""

import gc
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import psutil
import torch
import torch.distributed as dist
from torch.nn import functional

from planner.dataflow.graph import CallWorkload
from planner.geometry.layout import Layout

from ..engines.generation.builtin import generate
from ..engines.infer import infer
from ..engines.mesh import Mesh, MeshFactory
from ..engines.messages import AdamWConfig, Objective, SamplingParams, TokenBatch
from ..engines.offload import CpuOffloader
from ..engines.replica import Replica
from ..engines.training.trainer import Trainer
from ..models.ops.matmul import linear
from ..models.spec import ModelSpec
from .probes import CallProbe, MessageProbe
from .resident import release_freed_memory

MOST_RUNS = 9
LEAST_SECONDS = 0.05
_LIKELIHOOD = Objective(lambda _, outputs: (-outputs.logprobs, {}))  # type: ignore[operator]


def time_calls(
    meshes: MeshFactory, spec: ModelSpec, dtype: str, probes: Sequence[CallProbe], threads: int, seed: int
) -> list[float]:
    """Every rank of the world calls this, with the probes of one replica."""
    at, devices = probes[0].at, probes[0].devices
    busy = meshes.get(devices, Layout(dp=len(devices)))
    size = len(at.devices)
    copies = [meshes.get(devices[first : first + size], at.layout) for first in devices[::size]]
    if busy is None:
        return []
    torch.set_num_threads(threads)
    replica = Replica(spec, next(filter(None, copies)), dtype=getattr(torch, dtype), load=False)
    _randomise(replica)
    trainer, random = Trainer(replica, AdamWConfig(), at), np.random.default_rng(seed)
    if replica.dtype != torch.float32:
        for name, master in trainer.state()["weights"].items():
            master.copy_(replica.weights()[name])
    return [_seconds(_call(probe, replica, trainer, random), busy) for probe in probes]


def time_message(meshes: MeshFactory, probe: MessageProbe, threads: int) -> float | None:
    """Every rank of the world calls this."""
    mesh = meshes.get(probe.devices, Layout(dp=len(probe.devices)))
    if mesh is None:
        return None
    torch.set_num_threads(threads)
    buffer = torch.zeros(probe.size_bytes // 4, device=mesh.device)
    group, last, offloader = mesh.copies, mesh.copies.size - 1, CpuOffloader([buffer])
    count = 1 if probe.size_bytes > 2**20 else 10  # in a row, since a GPU takes longer to synchronise

    def there_and_back() -> None:
        for source, target in ((0, last), (last, 0)):
            if group.rank == source:
                dist.send(buffer, group=group.handle, group_dst=target)
            elif group.rank == target:
                dist.recv(buffer, group=group.handle, group_src=source)

    def park() -> None:
        offloader.leave()
        offloader.come_back()

    def all_reduce() -> None:
        group.sum_(buffer)

    once = {"all_reduce": all_reduce, "send": there_and_back, "offload": park}[probe.kind]
    total = _seconds(lambda: [once() for _ in range(count)], mesh)
    return total / count / (2 if probe.kind == "send" else 1)


def stock_share(meshes: MeshFactory) -> float:
    """The speed of torch's own matrix product, against that of the one which the engines choose."""
    if meshes.device.type != "cpu":
        return 1.0
    (alone,) = filter(None, [meshes.get([rank], Layout()) for rank in range(meshes.world)])
    torch.set_num_threads(1)
    x, weight = torch.rand(512, 1024), torch.rand(2048, 1024)
    with torch.no_grad():
        ours, stock = (_seconds(partial(f, x, weight), alone) for f in (linear, functional.linear))
    return min(1.0, ours / stock)


def base_bytes(meshes: MeshFactory) -> int:
    """What the worker holds of its device with no model: the process, its libraries and their buffers."""
    gc.collect()
    if meshes.device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(meshes.device)
        return total - free
    release_freed_memory()
    return psutil.Process().memory_info().rss


@torch.no_grad()
def _randomise(replica: Replica) -> None:
    """Weights of a usual size: zeros would send every token to the same experts, and draw less power."""
    torch.manual_seed(0)  # so that TP ranks route alike
    for name, tensor in sorted(replica.weights().items(), key=lambda item: "router" not in item[0]):
        if tensor.ndim > 1:
            tensor.uniform_(-0.03, 0.03)
        elif name.endswith("norm"):
            tensor.fill_(1)


def _call(
    probe: CallProbe, replica: Replica, trainer: Trainer, random: np.random.Generator
) -> Callable[[], object]:
    work, at = probe.work, probe.at
    draw = partial(_sequences, work, probe.shape.vocab, random)
    if probe.kind == "infer":
        return lambda: infer(replica, draw(), "logprobs", at)
    if probe.kind == "train":
        trainer.placement = at
        return lambda: trainer.update(draw(), _LIKELIHOOD, 1e-6)
    new, keys = work.max_response_tokens, np.arange(work.sequences, dtype=np.uint64)
    prompts = [tokens[:-new] for tokens in draw().tokens]
    return lambda: list(generate(replica, prompts, work.group_size, keys, SamplingParams(new), at))


def _sequences(work: CallWorkload, vocab: int, random: np.random.Generator) -> TokenBatch:
    """Their total differs a little from run to run, as a real batch's does: a new size costs new kernels."""
    mean, spread = int(work.prompt_tokens), work.max_prompt_tokens - int(work.prompt_tokens)
    prompts = np.linspace(mean - spread, mean + spread, work.groups).round().astype(int)
    prompts[0] += random.integers(-spread, spread + 1)
    tokens = [random.integers(vocab, size=p + work.max_response_tokens, dtype=np.int32) for p in prompts]
    masks = [np.arange(len(each)) >= prompt for each, prompt in zip(tokens, prompts, strict=True)]
    return TokenBatch(tokens, masks, np.arange(work.groups))


def _seconds(run: Callable[[], object], mesh: Mesh) -> float:
    """Of the slowest rank. The ranks start each run together, and a short one is repeated."""

    def timed() -> float:
        start = time.perf_counter()
        run()
        if mesh.device.type == "cuda":
            torch.cuda.synchronize(mesh.device)
        spent = torch.tensor([time.perf_counter() - start])
        return float(mesh.all.gather(spent).max())

    if mesh.device.type == "cuda":  # it records graphs, and chooses kernels
        run()
        torch.cuda.synchronize(mesh.device)
    mesh.all.sum_(torch.zeros(1))
    times = [timed()]
    while sum(times) < LEAST_SECONDS and len(times) < MOST_RUNS:
        times.append(timed())
    return statistics.median_low(times)
