"""Plays one rank's part of a script, through the worker that a run uses."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from planner.engines.builtin import GRAPH_ROWS
from planner.estimator.communicators import COMMUNICATOR_BYTES
from planner.hardware.profiles import GIB

from ..engines.generation.runner import ModelRunner
from ..engines.generation.scheduler import ScheduledBatch
from ..engines.microbatch import MicroBatches
from ..models.fast_paths import FAST_PATH_BY_NAME
from ..worker.model_worker import ModelWorker
from ..worker.world import ProcessWorld
from .matching import CollectiveLog
from .network import RecordingNetwork
from .script import STOP, RehearsalScript
from .stand_ins import VllmStandIn, on_meta
from .tracer import Tracer

META = torch.device("meta")
DRAWN_TOKENS = (
    5  # of the longest responses: a prefill, a step too large for a graph, a recording, two replays
)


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
    with _joined(script, number, META, network) as worker:
        worker.make_groups(script.deployment, 1)
    return network.log


def play_rank(script: RehearsalScript, number: int, device: torch.device = META) -> RankTrace:
    """On a real device nothing is counted, and the caller measures."""
    tracer, marks = Tracer(), list[PassCounts]()
    network = RecordingNetwork(tracer.launch)
    trace, hardware = RankTrace(network.log), script.plan.cluster.hardware
    with ExitStack() as stack:
        if device == META:
            for name in hardware.lacks:
                stack.enter_context(patch.dict(FAST_PATH_BY_NAME[name].verdicts, {META: False}))
            stack.enter_context(on_meta(tracer))
            stack.enter_context(tracer.installed())
        stack.enter_context(_watched(tracer, marks))
        worker = stack.enter_context(_joined(script, number, device, network))
        worker.deploy(script.deployment, torch.get_num_threads())
        for task in script.order:
            if not any(number in mesh for mesh in task.devices):
                continue
            network.task = task.name
            if task.call is None:
                worker.transfer(task)
                continue
            marks.clear()
            list(worker.run(*script.inputs(task.call)))
            if len(marks) == 1:  # the whole call stands for its one micro-batch
                marks.append(PassCounts(tracer.launches, tracer.syncs))
            if marks:
                trace.counts[task.name] = PassCounts(*(b - a for a, b in zip(*marks[-2:], strict=True)))
        worker.clear()
    trace.tensor_bytes = tracer.peak
    trace.other_bytes = hardware.reserved_gib * GIB + (len(network.communicators) - 1) * COMMUNICATOR_BYTES
    return trace


@contextmanager
def _joined(
    script: RehearsalScript, number: int, device: torch.device, network: RecordingNetwork
) -> Iterator[ModelWorker]:
    world = ProcessWorld("", device)
    start_vllm: Any = partial(VllmStandIn, script, device)
    worker = ModelWorker(number, world, start_vllm)
    with tempfile.TemporaryDirectory() as folder, network.installed():
        worker.join(script.plan.devices, Path(folder, "world"), timedelta(minutes=1))
        world.connect()
        yield worker


@contextmanager
def _watched(tracer: Tracer, marks: list[PassCounts]) -> Iterator[None]:
    """Notes the counts at each micro-batch and token, and ends responses early."""
    build, collect = MicroBatches.__getitem__, ModelRunner.collect

    def marked(batches: MicroBatches, number: int) -> Any:
        marks.append(PassCounts(tracer.launches, tracer.syncs))
        return build(batches, number)

    def made_up(runner: ModelRunner, work: ScheduledBatch, draws: torch.Tensor | None) -> list[list[float]]:
        collect(runner, work, draws)
        drawn = [len(sample.tokens) + 1 for sample in work.samples]
        if runner.mesh.pp.size == 1 or max(drawn) < DRAWN_TOKENS:  # a pipeline drains in its last round
            marks.append(PassCounts(tracer.launches, tracer.syncs))
        ends = [count >= (DRAWN_TOKENS if row < GRAPH_ROWS else 2) for row, count in enumerate(drawn)]
        return [[STOP if end else STOP + 1, 0.0, 0.0] for end in ends]

    with patch.object(MicroBatches, "__getitem__", marked), patch.object(ModelRunner, "collect", made_up):
        yield
