"""A worker's side of vLLM: the engine actor on its device, which it starts, fills, asks and sends to sleep.

The workers of one DP replica share one engine, and the first of them owns it, so it ends when they do.
"""

import errno
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Listener
from pathlib import Path
from typing import Any

import numpy as np
import ray
import torch
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from torch import Tensor

from planner.dataflow import tasks
from planner.engines import vllm
from planner.geometry import shards
from planner.hardware.cluster import format_devices

from ..engines.cuda_memory import release_cached_memory
from ..engines.generation.queue import GenerationRound, ReplicaShare
from ..engines.messages import Response, SamplingParams
from ..engines.vllm.engine import EPISODE_STEPS, TURN_STEPS, VllmEngine
from ..engines.vllm.settings import VllmSettings
from ..engines.vllm.weights import send_weights
from ..errors import RunError, WorkerLostError
from ..models.exporting.export import write_adapter
from ..models.parallel.collectives import CommGroup
from .world import COLLECTIVE_TIMEOUT

WAIT_SECONDS = COLLECTIVE_TIMEOUT.total_seconds()  # the driver judges whether an engine hangs
ERROR_SECONDS = 5.0  # how long an engine may take to say why it hung up

GatherWeights = Callable[[Mapping[str, Tensor]], None]  # fills whole logical tensors


class VllmReplica:
    """This device's part in one engine. All workers of the engine call each method, but for `sleep`."""

    def __init__(
        self,
        settings: VllmSettings,
        devices: range,
        peers: CommGroup,
        threads: int,
        *,
        device: torch.device,
        gpu: str | None,
    ) -> None:
        self.settings = settings
        self.devices = devices
        self.peers = peers
        self._device = device
        self._awake = True
        self._adapter_folder: tempfile.TemporaryDirectory | None = None
        self.failed = False
        # The folder is private to this user, and is gone once the two ends have met.
        with tempfile.TemporaryDirectory() as folder, Listener(f"{folder}/weights", "AF_UNIX") as listener:
            offer = (listener.address, gpu, uuid.uuid4().hex[:6])
            addresses, gpus, tags = zip(*peers.gather_objects(offer), strict=True)
            name = f"vLLM {tags[0]} devices {format_devices(devices)}"
            with self._failing_together("start"):
                if self._leads:
                    self._actor = _spawn_engine(name)
                    visible = list(gpus) if device.type == "cuda" else []
                    self._await_result(self._actor.start.remote(settings, list(addresses), visible, threads))
            if not self._leads:
                self._actor = ray.get_actor(name)
            self._connection = listener.accept() if settings.takes_weights else None

    def generate(
        self,
        prompts: Sequence[np.ndarray],
        samples: int,
        keys: np.ndarray,
        sampling: SamplingParams,
        round: GenerationRound,
        replica: tasks.ReplicaSpec,
    ) -> Iterator[Response]:
        """As `builtin.generate`: every worker exhausts the iterator, and the first yields its replica's share."""
        self._take_device()
        with self._failing_together("generate"):
            if self._leads:
                layout = replica.layout
                number = layout.coordinates(replica.devices.index(self.devices[0])).dp
                share = ReplicaShare(prompts, samples, keys, sampling, round, layout.dp, number)
                steps = EPISODE_STEPS if round.episodes else TURN_STEPS
                yield from share.draw(
                    lambda requests: self._await_result(self._actor.turn.remote(requests, steps)),
                    lambda: self._await_result(self._actor.withdraw.remote()),
                )

    def end_generation(self) -> None:
        """Lets the engine drop its weights at its next sleep, which another worker may be the first to ask for."""
        with self._failing_together("end a call"):
            if self._leads:
                self._await_result(self._actor.end_call.remote())

    def fill(self, gather: GatherWeights, dtype: torch.dtype) -> None:
        """Wakes the engine, and gives it the new weights or adapter."""
        self._take_device()
        with self._failing_together("wake"):
            if self._leads:
                self._await_result(self._actor.prepare_update.remote())
        with self._failing_together("take new weights"):
            if self.settings.takes_adapter:
                self._send_adapter(gather, dtype)
            else:
                self._send_weights(gather, dtype)

    def sleep(self) -> None:
        """Frees the device. Any one worker may ask, since all of them leave the engine's other methods together."""
        if self._awake:
            try:
                self._await_result(self._actor.sleep.remote())
            except ray.exceptions.RayError as error:
                raise self._failure("sleep", _describe_error(error)) from None
            self._awake = False

    def close(self) -> None:
        """Ends the engine, and waits for its memory, which whatever comes next may need."""
        with suppress(RunError):
            self.sleep()
        if self._connection:
            self._connection.close()
        ray.kill(self._actor)

    @property
    def _leads(self) -> bool:
        return self.peers.rank == 0

    def _take_device(self) -> None:
        """The engine may wake only once each of its workers has ended its last task, and freed its memory."""
        if self._device.type == "cuda":
            # This frees the last update's buffer, if vLLM let go of it after this process did.
            torch.cuda.ipc_collect()
        release_cached_memory(self._device)
        self.peers.gather_objects(None)
        self._awake = True

    def _send_weights(self, gather: GatherWeights, dtype: torch.dtype) -> None:
        assert self._connection
        spec = self.settings.spec
        update = self._actor.update_weights.remote() if self._leads else None
        try:
            send_weights(
                self._connection,
                spec,
                vllm.weight_buckets(spec.shape, dtype.itemsize),
                gather,
                dtype=dtype,
                device=self._device,
                timeout_seconds=WAIT_SECONDS,
            )
        except (EOFError, OSError):
            with suppress(ray.exceptions.GetTimeoutError):
                ray.get([update] if update else [], timeout=ERROR_SECONDS)
            raise
        if update:
            self._await_result(update)

    def _send_adapter(self, gather: GatherWeights, dtype: torch.dtype) -> None:
        """vLLM's public interface takes an adapter as files, which all its ranks read."""
        spec = self.settings.spec
        dims = shards.logical_tensors(spec.shape)
        adapter: dict[str, Tensor] = {}
        for names in vllm.weight_buckets(spec.shape, dtype.itemsize):
            bucket = {name: torch.empty(dims[name], dtype=dtype, device=self._device) for name in names}
            gather(bucket)
            if self._leads:
                adapter |= {name: tensor.cpu() for name, tensor in bucket.items()}
        if not self._leads:
            return
        folder = tempfile.TemporaryDirectory(prefix="adapter-", dir=_scratch_folder())
        write_adapter(spec, adapter, Path(folder.name))
        self._await_result(self._actor.update_adapter.remote(folder.name))
        if self._adapter_folder:
            self._adapter_folder.cleanup()
        self._adapter_folder = folder

    @contextmanager
    def _failing_together(self, what: str) -> Iterator[None]:
        """All workers leave the block at once, and if one fails then all do."""
        problem = None
        try:
            yield
        except (ray.exceptions.RayError, EOFError, OSError) as error:
            problem = _describe_error(error)
        problems = [each for each in self.peers.gather_objects(problem) if each]
        if problems:
            raise self._failure(what, problems[0])

    def _failure(self, what: str, problem: str) -> RunError:
        self.failed = True
        self._awake = False
        if hasattr(self, "_actor"):
            ray.kill(self._actor)
        # Only an engine that has once started is worth another try.
        kind = RunError if what == "start" else WorkerLostError
        return kind(f"The vLLM engine on devices {format_devices(self.devices)} failed to {what}: {problem}")

    def _await_result(self, ref: ray.ObjectRef) -> Any:
        return ray.get(ref, timeout=WAIT_SECONDS)


def _spawn_engine(name: str) -> Any:
    """The workers hold the devices already, so the engine claims nothing."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return ray.remote(VllmEngine).options(name=name, num_cpus=0, scheduling_strategy=here).remote()


def _scratch_folder() -> str:
    """A worker is ended by a kill, and cannot clean up. This is where operators expect what Ray's jobs leave."""
    return ray.get_runtime_context().get_temp_dir()


def _describe_error(error: Exception) -> str:
    if isinstance(error, ray.exceptions.RayTaskError):
        return f"{error.cause!r:.200}\n{error}"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"{_scratch_folder()} has no room for the adapter."
    return f"its process died, perhaps for lack of memory.\n{error}"
