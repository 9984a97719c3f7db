"""Plays one step of one rank on meta tensors, and counts what a GPU would do."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch

from planner.dataflow.tasks import Task
from planner.estimator.communicators import COMMUNICATOR_BYTES
from planner.hardware.profiles import GIB

from ..engines.microbatch import MicroBatch
from ..models.fast_paths import FAST_PATH_BY_NAME
from ..worker.model_worker import ModelWorker
from .batches import made_up_batch
from .decoding import Meter, SampledPasses
from .images import made_up_encoding
from .matching import CollectiveLog
from .network import RecordingNetwork
from .rounds import made_up_round
from .script import RehearsalScript
from .stage import lone_worker, tasks_of
from .stand_ins import on_meta
from .tracer import Tracer

META = torch.device("meta")
DRAWN_TOKENS = 24  # of the longest response in a round. The cache has its planned size however few there are.


class PassCounts(NamedTuple):
    """For one micro-batch, or for one token of all samples."""

    launches: int
    host_syncs: int


@dataclass
class RankTrace:
    log: CollectiveLog
    tensor_bytes: int = 0  # at the peak
    other_bytes: float = 0.0  # assumed: the process, its libraries, and the communicators that it used
    counts: dict[str, PassCounts] = field(default_factory=dict)  # by call


def start_up(script: RehearsalScript, number: int) -> CollectiveLog:
    """The groups alone, which is quick."""
    network = RecordingNetwork()
    with lone_worker(script, number, META, network) as worker:
        worker.make_groups(script.deployment, 1)
    return network.log


def play_rank(script: RehearsalScript, number: int) -> RankTrace:
    tracer = Tracer()
    network = RecordingNetwork(on_launch=tracer.launch)
    trace = RankTrace(network.log)
    hardware = script.plan.cluster.hardware

    def meter() -> np.ndarray:
        return np.array([tracer.launches, tracer.syncs])

    with ExitStack() as stack:
        for name in hardware.lacks:
            stack.enter_context(patch.dict(FAST_PATH_BY_NAME[name].verdicts, {META: False}))
        stack.enter_context(on_meta(tracer))
        stack.enter_context(tracer.installed())
        worker = stack.enter_context(lone_worker(script, number, META, network))
        worker.deploy(script.deployment, torch.get_num_threads())
        for task in tasks_of(script, number):
            network.task = task.name
            tracer.empty_cache()
            if task.call is None:
                worker.transfer(task)
                continue
            if task.call.is_tower:
                list(worker.run(*made_up_encoding(script, task.call, largest=True)))
                continue
            play = _play_round if task.call.kind == "generate" else _play_batch
            counts = play(script, worker, task, meter)
            if counts is not None:
                trace.counts[task.call.name] = PassCounts(*counts.tolist())
        worker.clear()
    trace.tensor_bytes = tracer.peak
    trace.other_bytes = hardware.reserved_gib * GIB + (len(network.communicators) - 1) * COMMUNICATOR_BYTES
    return trace


def _play_round(script: RehearsalScript, worker: ModelWorker, task: Task, meter: Meter) -> np.ndarray | None:
    """Gives the counts of a decode step that recorded no graph, if it had one."""
    made_up = made_up_round(script, task, DRAWN_TOKENS)
    sampled = SampledPasses(made_up.samples, meter, fine=False)
    with sampled.installed():
        list(worker.run(made_up.request, made_up.inputs))
    costs = [played.cost for played in sampled.passes if played.decodes and played.typical]
    return min(costs, key=lambda cost: 0 if cost is None else cost[0], default=None)


def _play_batch(script: RehearsalScript, worker: ModelWorker, task: Task, meter: Meter) -> np.ndarray | None:
    """Gives the counts between its last two micro-batches. The whole call stands for a single one.

    An interleaved pipeline takes turns among its micro-batches, so there it gives their mean.
    """
    assert task.call
    marks = []
    build = MicroBatch.__init__

    def marked(*arguments: Any) -> None:
        marks.append(meter())
        build(*arguments)

    with patch.object(MicroBatch, "__init__", marked):
        list(worker.run(*made_up_batch(script, task)))
    if not marks:
        return None
    if len(marks) == 1 or script.plan.calls[task.call.name].layout.vpp > 1:
        return (meter() - marks[0]) // len(marks)
    return marks[-1] - marks[-2]
