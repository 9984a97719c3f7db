"""What takes the place of the things that need a real GPU: vLLM, CUDA graphs, pinned memory, FSDP's streams."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from planner import shards, vllm
from planner.machine import Machine
from planner.memory import held_bytes, peak_working_bytes, shares

from ..engines import offload
from ..engines.generation import graphs
from ..engines.messages import Response
from ..engines.replica import Replica
from ..engines.vllm import Settings
from ..engines.vllm_weights import views
from ..models.collectives import Group
from ..models.decoder import Stage
from .script import Script
from .tracer import Tracer


class VllmStandIn:
    """Takes new weights by the real transfer. It holds the bytes that the planner expects vLLM to hold."""

    failed = False

    def __init__(
        self, script: Script, device: torch.device, settings: Settings, devices: range, peers: Group, *_: Any
    ) -> None:
        self.settings, self.devices, self.peers, self._device = settings, devices, peers, device
        engines = script.deployment.engines
        name = next(each.name for each in engines if engines[each] == settings and devices[0] in each.devices)
        call, at, shape = script.flow.call(name), script.plan.calls[name], settings.spec.shape
        machine = vllm.machine_for(
            Machine.of(script.plan.cluster, getattr(torch, script.dtype).itemsize), call
        )
        self._sizes = {
            "weights": held_bytes(machine, "generate", shares(machine, shape, at).stages[0], at).weights,
            "cache": peak_working_bytes(machine, "generate", shape, call.work, at),
            "staging": vllm.staging_bytes(machine, call, shape),
        }
        self._process, self._held = self._bytes(vllm.process_bytes(machine, call)), dict[str, Tensor]()

    def generate(self, *_: Any, **__: Any) -> Iterator[Response]:
        self._wake("weights", "cache")
        yield from ()

    def fill(self, gather: Callable[[Mapping[str, Tensor]], None], dtype: torch.dtype) -> None:
        self._wake("weights")
        shape, staging = self.settings.spec.shape, self._bytes(self._sizes["staging"]).view(dtype)
        dims = shards.tensors(shape)
        for names in vllm.buckets(shape, dtype.itemsize):
            gather(views(staging, {name: dims[name] for name in names}))

    def sleep(self) -> None:
        self._held = {}

    def _wake(self, *parts: str) -> None:
        self.peers.gather_objects(None)
        self._held |= {part: self._bytes(self._sizes[part]) for part in parts if part not in self._held}

    def _bytes(self, size: float) -> Tensor:
        return torch.empty(int(size) // 4 * 4, dtype=torch.uint8, device=self._device)


@contextmanager
def on_meta(tracer: Tracer) -> Iterator[None]:
    """Lets the code for a GPU run on meta tensors."""
    from torch.distributed.fsdp._fully_shard import _fsdp_param_group, _fully_shard

    def pinned(sizes: Mapping[int, int], _: object) -> dict[int, Tensor]:
        with tracer.elsewhere():
            return {key: torch.empty(size, dtype=torch.uint8, device="meta") for key, size in sizes.items()}

    meta = torch.device("meta")
    replacements = [
        (offload, "pinned", pinned),
        (torch, "meta", torch.cpu),  # FSDP asks the device's module for streams
        # On a GPU too, a model is built and sharded on the meta device, and only then gets memory.
        (Stage, "__init__", tracer.elsewhere()(Stage.__init__)),
        (Replica, "_shard", tracer.elsewhere()(Replica._shard)),
        (_fully_shard, "_get_device_from_mesh", lambda _: meta),
        (_fsdp_param_group.FSDPParamGroup, "_validate_no_meta_params", lambda _: None),
    ]
    with ExitStack() as stack:
        for owner, name, value in replacements:
            stack.enter_context(patch.object(owner, name, value, create=True))
        stack.enter_context(patch.dict(graphs.RECORDERS, meta=lambda _: _recorder(tracer)))
        yield


def _recorder(tracer: Tracer) -> graphs.Recorder | None:
    """A replay runs its step again, in a pool of memory that stays as large as the largest step needs."""
    if not graphs.PAGED_ATTENTION.usable(torch.device("meta")):
        return None
    pool = torch.empty(0, dtype=torch.uint8, device="meta").untyped_storage()

    def record(step: graphs.Step) -> graphs.Step:
        peak, tracer.peak = tracer.peak, tracer.live
        step()
        needed, tracer.peak = tracer.peak - tracer.live, max(peak, tracer.peak)
        pool.resize_(max(pool.nbytes(), needed))

        def replay() -> Tensor:
            with tracer.elsewhere():
                return step()

        return replay

    return record
