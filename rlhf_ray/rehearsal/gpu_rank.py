"""Plays several steps of one rank on a real device, with its allocator and kernels, and times the last."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from planner.dataflow.graph import Call, CallWorkload
from planner.dataflow.tasks import Task
from planner.estimator.call_time import micro_batches, update_count
from planner.estimator.communicators import COMMUNICATOR_BYTES

from ..engines.offload import CpuOffloader
from ..engines.training.trainer import Trainer
from ..models.fast_paths import FAST_PATH_BY_NAME, failed_fast_paths, missing_fast_paths
from ..worker.model_worker import ModelWorker
from .batches import made_up_batch, played_work
from .decoding import SampledPasses
from .images import ENCODED_IMAGES, made_up_encoding
from .network import RecordingNetwork
from .rounds import made_up_round
from .script import RehearsalScript
from .stage import lone_worker, tasks_of

# The first compiles and records. What it leaves for good is in the way of the second, and the third is steady.
STEPS = 3


@dataclass
class GpuTrace:
    reserved_bytes: int = 0  # the most that it took of the card, with its process and its communicators
    tensor_bytes: int = 0  # of that, what tensors took
    task_seconds: dict[str, float] = field(
        default_factory=dict
    )  # of the calls' tasks, scaled to their whole work
    out_of_memory: str | None = None  # where it ran out
    lacks: tuple[str, ...] = ()  # the fast paths that it ran without


def play_on_device(
    script: RehearsalScript, number: int, device: torch.device, steps: int = STEPS
) -> GpuTrace:
    """Give it a new process, whose allocator holds nothing. On a CPU it measures no memory."""
    trace = GpuTrace()
    buffers = []

    def take_buffers() -> None:
        if device.type == "cuda":
            buffers.append(torch.empty(int(COMMUNICATOR_BYTES), dtype=torch.uint8, device=device))

    for name in script.plan.cluster.hardware.lacks:
        FAST_PATH_BY_NAME[name].verdicts[device] = False
    network = RecordingNetwork(on_new_communicator=take_buffers, keeps_log=False)
    place = "while it loaded its models"
    process_bytes = 0
    try:
        with lone_worker(script, number, device, network) as worker:
            missing_fast_paths(device)
            worker.deploy(script.deployment, torch.get_num_threads())
            for step in range(1, steps + 1):
                for task in tasks_of(script, number):
                    place = f"in {(task.call or task).name} of step {step}"
                    _play_task(script, worker, task, device, trace.task_seconds)
                    process_bytes = max(process_bytes, _process_bytes(device))
    except torch.OutOfMemoryError:
        trace.out_of_memory = place
        process_bytes = max(process_bytes, _process_bytes(device))
    if device.type == "cuda":
        trace.reserved_bytes = torch.cuda.max_memory_reserved(device) + process_bytes
        trace.tensor_bytes = torch.cuda.max_memory_allocated(device)
        trace.lacks = failed_fast_paths(device)
    return trace


def _play_task(
    script: RehearsalScript, worker: ModelWorker, task: Task, device: torch.device, seconds: dict[str, float]
) -> None:
    """A later call in chunks is timed in its last, which has all its devices, and is scaled whole."""

    def clock() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    call = task.call
    if call is None:
        worker.transfer(task)
    elif call.is_tower:
        seconds[task.name] = _time_encoding(script, worker, call, clock)
    elif call.is_sampler or (call.is_judge and task.name == call.name):
        seconds[task.name] = _time_round(script, worker, task, clock)
    elif call.is_judge:
        _time_round(script, worker, task, clock)
    elif task.name == call.name:
        seconds[task.name] = _time_batch(script, worker, task, clock)
    else:
        list(worker.run(*made_up_batch(script, task)))


def _time_encoding(
    script: RehearsalScript, worker: ModelWorker, call: Call, clock: Callable[[], float]
) -> float:
    list(worker.run(*made_up_encoding(script, call, largest=True)))
    start = clock()
    list(worker.run(*made_up_encoding(script, call, largest=False)))
    assert call.work.images
    images = call.work.groups * call.work.images.per_row / script.plan.calls[call.name].layout.dp
    return (clock() - start) * images / ENCODED_IMAGES


def _time_round(
    script: RehearsalScript, worker: ModelWorker, task: Task, clock: Callable[[], float]
) -> float:
    made_up = made_up_round(script, task)
    sampled = SampledPasses(made_up.samples, lambda: np.array([clock()]), fine=True)
    start = clock()
    with sampled.installed():
        list(worker.run(made_up.request, made_up.inputs))
    return clock() - start + sampled.skipped_cost()


def _time_batch(
    script: RehearsalScript, worker: ModelWorker, task: Task, clock: Callable[[], float]
) -> float:
    """Its passes grow with the call's work, the optimizer's step with its updates, and offloading with neither."""
    call = task.call
    assert call
    made_up = made_up_batch(script, task)
    spent: dict[str, float] = defaultdict(float)
    with ExitStack() as stack:
        stack.enter_context(_timed(Trainer, "_step", clock, spent))
        stack.enter_context(_timed(CpuOffloader, "leave", clock, spent))
        stack.enter_context(_timed(CpuOffloader, "come_back", clock, spent))
        start = clock()
        list(worker.run(*made_up))
        passes = clock() - start - sum(spent.values())

    placement = script.plan.calls[call.name]
    played = played_work(call, placement, placement.layout.dp)
    idle_passes = (placement.layout.pp - 1) / placement.layout.vpp
    passes *= _load(script, call, call.work, idle_passes) / _load(script, call, played, 0)
    updates = update_count(call.work) if call.kind == "train" else 1
    return float(updates * (passes + spent["_step"]) + spent["leave"] + spent["come_back"])


def _load(script: RehearsalScript, call: Call, work: CallWorkload, idle_passes: float) -> float:
    """Of a rank in one mini-batch, in tokens. A token costs about as much as attention between 6 x hidden pairs."""
    shape = script.flow.shape(call)
    sizes = micro_batches(call.kind, shape, work, script.plan.calls[call.name])
    return (sizes.passes + idle_passes) * (sizes.tokens + sizes.pairs / (6 * shape.hidden))


@contextmanager
def _timed(owner: type, name: str, clock: Callable[[], float], spent: dict[str, float]) -> Iterator[None]:
    method = getattr(owner, name)

    def timed(*arguments: Any) -> None:
        start = clock()
        method(*arguments)
        spent[name] += clock() - start

    with patch.object(owner, name, timed):
        yield


def _process_bytes(device: torch.device) -> int:
    """What is taken of the card beside torch's allocator: the context, kernels and graphs, and other programs."""
    if device.type != "cuda":
        return 0
    free, total = torch.cuda.mem_get_info(device)
    return total - free - torch.cuda.memory_reserved(device)
