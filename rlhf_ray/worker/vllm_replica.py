"""A worker's side of vLLM: the engine's rank on its device, which it starts, fills and sends to sleep.

Each worker owns its rank's actor, which so ends when it does. The first worker of a DP replica gives the turns to all
of that replica's ranks.
"""

import errno
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from multiprocessing.connection import Listener
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import ray
import torch
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from torch import Tensor

from planner.dataflow import tasks
from planner.engines.drafting import DraftSchedule, DraftTally
from planner.engines.vllm_weights import Bucket
from planner.hardware.cluster import format_devices

from ..engines.cuda_memory import release_cached_memory
from ..engines.generation.episodes import EncodeImages
from ..engines.generation.protocol import GenerationRequest
from ..engines.generation.queue import GenerationRound, ReplicaShare
from ..engines.messages import Response, SamplingParams
from ..engines.vllm.engine import EPISODE_STEPS, TURN_STEPS
from ..engines.vllm.process import LOOPBACK, RankPlace
from ..engines.vllm.settings import VllmSettings
from ..engines.vllm.weights import send_weights
from ..errors import RunError, WorkerLostError
from ..models.exporting.export import write_adapter
from ..models.parallel.collectives import CommGroup
from .vllm_process import VllmProcess
from .world import COLLECTIVE_TIMEOUT

WAIT_SECONDS = COLLECTIVE_TIMEOUT.total_seconds()  # the driver judges whether an engine hangs
ERROR_SECONDS = 5.0  # how long an engine may take to say why it hung up

GatherWeights = Callable[[Mapping[str, Tensor]], None]  # fills this device's shards in the next bucket


class _Peer(NamedTuple):
    """What an engine's workers tell each other."""

    node: str
    address: str
    gpu: str | None
    tag: str


class VllmReplica:
    """This device's part in one engine. All its workers call `generate` and `fill` together."""

    def __init__(
        self,
        settings: VllmSettings,
        devices: tuple[int, ...],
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
        self._drafts: DraftTally | None = None
        self._is_filled = False
        self._failed = False
        node = ray.get_runtime_context().get_node_id()
        own = _Peer(
            node, ray.util.get_node_ip_address(), gpu if device.type == "cuda" else None, uuid.uuid4().hex
        )
        everyone: list[_Peer] = peers.gather_objects(own)
        self._names = [f"vLLM {everyone[0].tag[:6]} device {number}" for number in devices]
        self._node_ranks = [rank for rank, peer in enumerate(everyone) if peer.node == node]
        tp = settings.layout.tp
        # The folder is private to this user, and is gone once the two ends have met.
        with tempfile.TemporaryDirectory() as folder, Listener(f"{folder}/weights", "AF_UNIX") as listener:
            place = RankPlace(
                rank=peers.rank,
                gpus=tuple(peer.gpu for peer in everyone if peer.gpu and peer.node == node),
                local_rank=self._node_ranks.index(peers.rank),
                threads=threads,
                host=own.address if any(peer.address != own.address for peer in everyone) else LOOPBACK,
                tp_spans_nodes=any(
                    peer.node != everyone[rank - rank % tp].node for rank, peer in enumerate(everyone)
                ),
                weights_socket=listener.address,
            )
            self._start(place)
            self._connection = listener.accept() if settings.takes_weights else None

    @property
    def leads(self) -> bool:
        """Whether it is the first of its DP replica."""
        return self.peers.rank == self._replica_ranks[0]

    def can_serve(self, settings: VllmSettings) -> bool:
        return not self._failed and self.settings.serves(settings)

    def generate(
        self,
        prompts: Sequence[np.ndarray],
        samples: int,
        keys: np.ndarray,
        sampling: SamplingParams,
        round: GenerationRound,
        replica: tasks.ReplicaSpec,
        schedule: DraftSchedule,
        encode_images: EncodeImages,
    ) -> Iterator[Response]:
        """As `builtin.generate`: every worker exhausts the iterator, and the first yields its replica's share."""

        def with_features(requests: list[GenerationRequest]) -> list[GenerationRequest]:
            return [
                replace(each, images=encode_images(each.images)) if each.images else each for each in requests
            ]

        were_awake = self.peers.gather_objects(self._awake)
        self._take_device()
        with self._failing_together("generate"):
            self._await_result(self._actor.begin_round.remote(schedule, forget_prompts=not all(were_awake)))
        with self._failing_together("generate"):
            if self.leads:
                layout = replica.layout
                number = layout.coordinates(replica.devices.index(self.devices[self.peers.rank])).dp
                share = ReplicaShare(prompts, samples, keys, sampling, round, layout.dp, number)
                steps = EPISODE_STEPS if round.episodes else TURN_STEPS
                yield from share.draw(
                    lambda requests: self._ask_replica("turn", with_features(requests), steps),
                    partial(self._ask_replica, "withdraw"),
                    idle=partial(self._ask_replica, "serve_idle_passes") if layout.shares_experts else None,
                )
                self._drafts = self._ask_replica("end_round")

    def take_drafts(self) -> DraftTally | None:
        """Once, after a round that it has led."""
        drafts = self._drafts
        self._drafts = None
        return drafts

    def end_generation(self) -> None:
        """Lets its rank drop the weights at its next sleep."""
        self._ask_own_rank("end_call", "end a call")

    def fill(self, buckets: list[Bucket], gather: GatherWeights, dtype: torch.dtype) -> None:
        """Wakes the engine, and gives it the new weights or adapter."""
        self._take_device()
        with self._failing_together("wake"):
            self._await_result(self._actor.prepare_update.remote())
        if self.settings.takes_adapter:
            self._send_adapter(buckets, gather, dtype)
        else:
            with self._failing_together("take new weights"):
                self._send_weights(buckets, gather, dtype)
        self._is_filled = True

    def sleep(self) -> None:
        """Frees this device. The engine's other ranks need not sleep too."""
        if self._awake:
            self._ask_own_rank("sleep", "sleep")
            self._awake = False

    def close(self) -> None:
        """Ends its rank, and waits for its memory, which whatever comes next may need."""
        with suppress(RunError):
            self.sleep()
        if self._connection:
            self._connection.close()
        ray.kill(self._actor)

    @cached_property
    def _replica_ranks(self) -> list[int]:
        layout = self.settings.layout
        own = layout.coordinates(self.peers.rank).dp
        return [rank for rank in range(layout.size) if layout.coordinates(rank).dp == own]

    @cached_property
    def _replica_actors(self) -> list[Any]:
        """The first is this worker's, if it leads."""
        try:
            return [ray.get_actor(self._names[rank]) for rank in self._replica_ranks]
        except ValueError as error:
            raise ray.exceptions.RayError(str(error)) from None

    def _start(self, place: RankPlace) -> None:
        rendezvous = None
        with self._failing_together("start"):
            self._actor = _spawn_rank(self._names[place.rank])
            rendezvous = self._await_result(self._actor.take_place.remote(self.settings, place))
        rendezvous = self.peers.gather_objects(rendezvous)[0]
        with self._failing_together("start"):
            self._await_result(self._actor.join_and_start.remote(self.settings, place, rendezvous))

    def _ask_replica(self, method: str, *arguments: Any) -> Any:
        """Gives the first rank's answer. It ends at the first failure, though other ranks then hang."""
        asked = [getattr(actor, method).remote(*arguments) for actor in self._replica_actors]
        return ray.get(asked, timeout=WAIT_SECONDS)[0]

    def _ask_own_rank(self, method: str, what: str) -> None:
        try:
            self._await_result(getattr(self._actor, method).remote())
        except ray.exceptions.RayError as error:
            raise self._failure(what, _describe_error(error)) from None

    def _take_device(self) -> None:
        """Its rank may wake only once this worker has freed its memory."""
        if self._device.type == "cuda":
            # This frees the last update's buffer, if vLLM let go of it after this process did.
            torch.cuda.ipc_collect()
        release_cached_memory(self._device)
        self._awake = True

    def _send_weights(self, buckets: list[Bucket], gather: GatherWeights, dtype: torch.dtype) -> None:
        assert self._connection
        update = self._actor.update_weights.remote()
        try:
            send_weights(
                self._connection,
                self.settings.spec,
                buckets,
                gather,
                dtype=dtype,
                device=self._device,
                timeout_seconds=WAIT_SECONDS,
                mark_unsent=not self._is_filled,
            )
        except (EOFError, OSError):
            with suppress(ray.exceptions.GetTimeoutError):
                ray.get(update, timeout=ERROR_SECONDS)
            raise
        self._await_result(update)

    def _send_adapter(self, buckets: list[Bucket], gather: GatherWeights, dtype: torch.dtype) -> None:
        """vLLM's public interface takes an adapter as files. The engine's first worker on each node writes them."""
        writer = self._node_ranks[0]
        adapter: dict[str, Tensor] = {}
        for bucket in buckets:
            tensors = {
                name: torch.empty(slot.dims, dtype=dtype, device=self._device)
                for name, slot in bucket.items()
            }
            gather(tensors)
            if self.peers.rank == writer:
                adapter |= {name: tensor.cpu() for name, tensor in tensors.items()}
        folder = None
        with self._failing_together("take new weights"):
            if self.peers.rank == writer:
                folder = tempfile.TemporaryDirectory(prefix="adapter-", dir=_scratch_folder())
                write_adapter(self.settings.spec, adapter, Path(folder.name))
        path = self.peers.gather_objects(folder.name if folder else None)[writer]
        with self._failing_together("take new weights"):
            self._await_result(self._actor.update_adapter.remote(path))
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
            # Other workers may be waiting for ranks that wait for this one.
            self._kill_ranks()
        problems = [each for each in self.peers.gather_objects(problem) if each]
        if problems:
            causes = [each for each in problems if "ray.kill" not in each]
            raise self._failure(what, (causes or problems)[0])

    def _kill_ranks(self) -> None:
        for name in self._names:
            with suppress(ValueError):
                ray.kill(ray.get_actor(name))

    def _failure(self, what: str, problem: str) -> RunError:
        self._failed = True
        self._awake = False
        ray.kill(self._actor)
        # Only an engine that has once started is worth another try.
        kind = RunError if what == "start" else WorkerLostError
        return kind(f"The vLLM engine on devices {self._describe_devices()} failed to {what}: {problem}")

    def _describe_devices(self) -> str:
        width = self.settings.layout.stage_size
        if self.devices[-1] - self.devices[0] < len(self.devices):
            width = len(self.devices)
        return ", ".join(format_devices(range(first, first + width)) for first in self.devices[::width])

    def _await_result(self, ref: ray.ObjectRef) -> Any:
        return ray.get(ref, timeout=WAIT_SECONDS)


def _spawn_rank(name: str) -> Any:
    """The workers hold the devices already, so it claims nothing."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return ray.remote(VllmProcess).options(name=name, num_cpus=0, scheduling_strategy=here).remote()


def _scratch_folder() -> str:
    """A worker is ended by a kill, and cannot clean up. This is where operators expect what Ray's jobs leave."""
    return ray.get_runtime_context().get_temp_dir()


def _describe_error(error: Exception) -> str:
    if isinstance(error, ray.exceptions.RayTaskError):
        return f"{error.cause!r:.200}\n{error}"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"{_scratch_folder()} has no room for the adapter."
    return f"its process died, perhaps for lack of memory.\n{error}"
