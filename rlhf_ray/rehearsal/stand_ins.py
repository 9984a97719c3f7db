"""What takes the place of the things that a rehearsal lacks: vLLM, weights and peers, and on meta tensors a GPU."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import psutil
import torch
from torch import Tensor

from planner.engines.vllm_weights import Bucket
from planner.estimator.engine_costs import ENGINE_COSTS
from planner.estimator.machine import Machine
from planner.estimator.memory import peak_working_bytes, rank_sizes_for, resident_bytes
from planner.geometry import shards
from planner.geometry.overlap import WORKSPACE_BYTES

from ..engines import offload, replica
from ..engines.cuda_memory import release_cached_memory
from ..engines.generation import cuda_graphs
from ..engines.messages import Response
from ..engines.replica import Replica
from ..engines.training import trainer
from ..engines.vllm.settings import VllmSettings
from ..engines.vllm.weights import bucket_views
from ..models import backends
from ..models.devices import upload
from ..models.layers.decoder import PipelineStage
from ..models.loading import piece_view, router_corrections
from ..models.ops.paged_attention import KVCache
from ..models.parallel import dispatch, overlap, symmetric_memory
from ..models.parallel.collectives import CommGroup
from ..models.spec import ModelSpec
from ..models.vision import encoding
from ..models.vision.tower import VisionTower
from .images import plain_tower_pass
from .network import NOISE
from .script import RehearsalScript
from .tracer import Tracer


class VllmStandIn:
    """Takes new weights by the real transfer. It holds the bytes that the planner expects vLLM to hold."""

    leads = False

    def __init__(
        self,
        script: RehearsalScript,
        device: torch.device,
        settings: VllmSettings,
        devices: tuple[int, ...],
        peers: CommGroup,
        *_: Any,
    ) -> None:
        self.settings, self.devices, self.peers, self._device = settings, devices, peers, device
        engines = script.deployment.engines
        name = next(each.name for each in engines if engines[each] == settings and devices[0] in each.devices)
        call, at, shape = script.flow.call(name), script.plan.calls[name], settings.spec.shape
        costs = ENGINE_COSTS["vllm"]
        machine = costs.machine_for(
            Machine.of(script.plan.cluster, getattr(torch, script.dtype).itemsize), call
        )
        stage = rank_sizes_for(machine, shape, at).stages[settings.layout.coordinates(peers.rank).pp]
        self._sizes = {
            "weights": resident_bytes(machine, "generate", stage, at).weights,
            "cache": peak_working_bytes(machine, "generate", shape, call.work, at),
            "staging": costs.staging_bytes(machine, call, shape, at),
        }
        self._process = self._bytes(costs.kept_bytes(machine, call, shape, at))
        self._held: dict[str, Tensor] = {}

    def generate(self, *_: Any, **__: Any) -> Iterator[Response]:
        self._wake("weights", "cache")
        yield from ()

    def take_drafts(self) -> None:
        return None

    def fill(
        self, buckets: list[Bucket], gather: Callable[[Mapping[str, Tensor]], None], dtype: torch.dtype
    ) -> None:
        self._wake("weights")
        staging = self._bytes(self._sizes["staging"]).view(dtype)
        for bucket in buckets:
            gather(bucket_views(staging, bucket))

    def sleep(self) -> None:
        if self._held:
            self._held = {}
            release_cached_memory(self._device)

    def _wake(self, *parts: str) -> None:
        release_cached_memory(self._device)
        self.peers.gather_objects(None)
        self._held |= {part: self._bytes(self._sizes[part]) for part in parts if part not in self._held}

    def _bytes(self, size: float) -> Tensor:
        return torch.empty(int(size) // 4 * 4, dtype=torch.uint8, device=self._device)


@contextmanager
def without_values() -> Iterator[None]:
    """Weights are noise instead of a model's files, and every expert gets an even share of the tokens.

    No peer maps memory, so products that would overlap run beside plain collectives.
    """
    workspaces = []

    def keep_workspace(_: CommGroup, device: torch.device) -> None:
        workspaces.append(torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device=device))

    def no_corrections(spec: ModelSpec, layers: Any, _: bool) -> dict[int, Tensor]:
        return router_corrections(spec, layers, read=False)

    def allocate_noise(cache: KVCache, blocks: int, allocate: Callable = KVCache.allocate) -> None:
        """Decoding reads blocks whose prefill was skipped."""
        allocate(cache, blocks)
        if not cache.data.is_meta:
            cache.data.normal_()

    with (
        patch.object(KVCache, "allocate", allocate_noise),
        patch.object(offload, "pinned_buffers", partial(_pinned_within_memory, offload.pinned_buffers)),
        patch.object(replica, "load_pieces", _load_noise),
        patch.object(trainer, "load_pieces", _load_noise),
        patch.object(VisionTower, "load_weights", _load_tower_noise),
        patch.object(VisionTower, "prepare_pixels", lambda *_: {}),
        patch.object(VisionTower, "forward", plain_tower_pass),
        patch.object(encoding, "RECENT_BYTES", 0),
        patch.object(backends, "router_corrections", no_corrections),
        patch.object(dispatch, "rows_by_rank", _even_rows),
        patch.object(symmetric_memory, "share_workspace", keep_workspace),
        patch.object(overlap, "gather_and_multiply", _gather_then_multiply),
        patch.object(overlap, "multiply_and_scatter", _multiply_then_scatter),
    ):
        yield


def _gather_then_multiply(x: Tensor, matrix: Tensor, group: CommGroup) -> tuple[Tensor, Tensor]:
    whole = group.gather(x)
    return whole, whole @ matrix


def _multiply_then_scatter(x: Tensor, matrix: Tensor, group: CommGroup) -> Tensor:
    return group.sum_scatter(x @ matrix)


def _pinned_within_memory(pin: Callable, sizes: Mapping[int, int], owner: object) -> dict[int, Tensor]:
    """A machine with one GPU may lack a node's host memory. Then all copies go to one buffer, and take as long."""
    if sum(sizes.values()) < psutil.virtual_memory().available / 2:
        return pin(sizes, owner)
    (buffer,) = pin({0: max(sizes.values())}, owner).values()
    return {key: buffer[:size] for key, size in sizes.items() if size}


@torch.no_grad()
def _load_noise(spec: ModelSpec, pieces: Iterable[shards.ShardPiece], into: Mapping[str, Tensor]) -> None:
    for piece in pieces:
        if not into[piece.tensor].is_meta:
            piece_view(into, piece).normal_(mean=float(piece.tensor.endswith("norm")), std=NOISE)


@torch.no_grad()
def _load_tower_noise(tower: VisionTower) -> None:
    for weight in tower.parameters():
        if not weight.is_meta:
            weight.normal_(std=NOISE)


def _even_rows(leaving: Tensor, arriving: Tensor, held: list[int], rows: int) -> tuple[list[int], list[int]]:
    """As many rows arrive as leave. It waits for the device, as the real one does."""
    torch.cat([leaving, arriving]).cpu()
    by_expert = torch.tensor(_even_sizes(rows, len(arriving)))
    arriving.copy_(upload(by_expert, arriving.device))
    return _even_sizes(rows, len(held)), _even_sizes(rows, len(held))


def _even_sizes(count: int, parts: int) -> list[int]:
    return [len(shards.even_split(count, parts, part)) for part in range(parts)]


@contextmanager
def on_meta(tracer: Tracer) -> Iterator[None]:
    """Lets the code for a GPU run on meta tensors."""
    from torch.distributed.fsdp._fully_shard import _fsdp_param_group, _fully_shard

    def pinned(sizes: Mapping[int, int], _: object) -> dict[int, Tensor]:
        with tracer.elsewhere():
            return {key: torch.empty(size, dtype=torch.uint8, device="meta") for key, size in sizes.items()}

    def tower_on_meta(tower: VisionTower, *given: Any, build: Callable = VisionTower.__init__) -> None:
        """FSDP could not move its buffers there."""
        build(tower, *given)
        tower.to(meta)

    meta = torch.device("meta")
    replacements = [
        (offload, "pinned_buffers", pinned),
        # On a GPU too, a model is built and sharded on the meta device, and only then gets memory.
        (PipelineStage, "__init__", tracer.elsewhere()(PipelineStage.__init__)),
        (VisionTower, "__init__", tracer.elsewhere()(tower_on_meta)),
        (Replica, "shard", tracer.elsewhere()(Replica.shard)),
        (_fully_shard, "_get_device_from_mesh", lambda _: meta),
        (_fsdp_param_group.FSDPParamGroup, "_validate_no_meta_params", lambda _: None),
    ]
    with ExitStack() as stack:
        for owner, name, value in replacements:
            stack.enter_context(patch.object(owner, name, value))
        stack.enter_context(
            patch.object(torch, "meta", torch.cpu, create=True)
        )  # where FSDP asks for streams
        stack.enter_context(patch.dict(cuda_graphs.RECORDERS, meta=lambda _: _recorder(tracer)))
        yield


def _recorder(tracer: Tracer) -> cuda_graphs.GraphRecorder | None:
    """A replay runs its step again, in a pool of memory that stays as large as the largest step needs."""
    if not cuda_graphs.PAGED_ATTENTION.usable(torch.device("meta")):
        return None
    pool = torch.empty(0, dtype=torch.uint8, device="meta").untyped_storage()

    def record(step: cuda_graphs.DecodeStep) -> cuda_graphs.DecodeStep:
        peak, tracer.peak = tracer.peak, tracer.live
        step()
        needed, tracer.peak = tracer.peak - tracer.live, max(peak, tracer.peak)
        pool.resize_(max(pool.nbytes(), needed))

        def replay() -> cuda_graphs.StepResults:
            with tracer.elsewhere():
                return step()

        return replay

    return record
