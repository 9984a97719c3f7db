"""What differs in price between a call on the built-in engines and one on vLLM."""

from dataclasses import replace
from functools import lru_cache
from typing import Protocol

from ..dataflow.graph import Call, Dataflow, EngineName
from ..engines import vllm_weights
from ..geometry.layout import Placement
from ..geometry.overlap import WORKSPACE_BYTES
from ..hardware.profiles import GIB
from ..shapes.model import ModelShape
from .communicators import CommunicatorKey, communicator_keys
from .machine import EngineTraits, Machine
from .memory import ResidentBytes, graph_bytes, offload_seconds
from .overheads import vllm_overheads
from .transfer_time import (
    TransferCost,
    TransferEnd,
    host_transfer_seconds,
    piece_seconds,
    rough_transfer_seconds,
    routed_transfer,
    shard_bytes,
    stagewise_seconds,
)

VLLM_TRAITS = EngineTraits(
    native_attention=True,
    chunked_head=False,
    chunked_prefill=True,
    overlaps_tp=False,
    shares_cache_reads=True,
    gathers_for_experts=True,
)
# Assumed, beyond a worker's process: CUDA graphs and buffers, which stay while it sleeps.
VLLM_OWN_BYTES = GIB
# On a GPU each byte goes straight from the bucket into place. The CPU build copies it out of the bucket and into a
# new layer, repacks it, and puts it in place.
VLLM_LOAD_COPIES = {"gpu": 1, "cpu": 4}
# Rounding a layer of experts, which fills 1.5 buckets, holds two copies of it and one in FP8: 4.8 buckets in all on
# the null GPU. An update that begins in the middle of a layer holds that part too.
VLLM_FP8_BUCKETS = 6
# Host time, measured with the makers' vLLM on the null GPU: for each matrix of the checkpoint, and each bucket.
VLLM_MATRIX_SECONDS = 40e-6
VLLM_BUCKET_SECONDS = 0.5e-3
VLLM_ADAPTER_BYTES_PER_SECOND = 1e9  # assumed: to the host, through a file, and back to the device


class EngineCosts(Protocol):
    kept_label: str  # names `kept_bytes` in a plan's list of memory

    def machine_for(self, machine: Machine, call: Call) -> Machine:
        """The machine as this engine drives it. The other methods take what this gives."""

    def kept_bytes(self, machine: Machine, call: Call, shape: ModelShape, at: Placement) -> float:
        """What the engine holds between calls, beside the weights."""

    def staging_bytes(self, machine: Machine, call: Call, shape: ModelShape, at: Placement) -> float:
        """What taking new weights adds to the call's own peak."""

    def communicators(self, call: Call, shape: ModelShape, at: Placement) -> frozenset[CommunicatorKey]:
        """The NCCL communicators that the call makes the worker keep."""

    def offload_seconds(
        self,
        machine: Machine,
        flow: Dataflow,
        call: Call,
        held: ResidentBytes,
        weights: bool,
        state: bool,
        shared: bool,
    ) -> float:
        """For each step. `weights` and `state` say what is offloaded, and `shared` that others use the devices."""

    def fill(
        self, machine: Machine, shape: ModelShape, source: TransferEnd, target: TransferEnd, routed: bool
    ) -> TransferCost:
        """A transfer of weights into this engine. Without `routed` it is priced roughly, and quickly."""


class BuiltinCosts:
    kept_label = "CUDA graphs and workspace"

    def machine_for(self, machine: Machine, call: Call) -> Machine:
        return _with_options(machine, call)

    def kept_bytes(self, machine: Machine, call: Call, shape: ModelShape, at: Placement) -> float:
        overlaps = machine.overlaps_tp and at.layout.tp > 1 and call.kind != "generate"
        return graph_bytes(machine, call.kind, shape, call.work, at) + (WORKSPACE_BYTES if overlaps else 0)

    def staging_bytes(self, machine: Machine, call: Call, shape: ModelShape, at: Placement) -> float:
        return 0.0

    def communicators(self, call: Call, shape: ModelShape, at: Placement) -> frozenset[CommunicatorKey]:
        return communicator_keys(call, shape, at)

    def offload_seconds(
        self,
        machine: Machine,
        flow: Dataflow,
        call: Call,
        held: ResidentBytes,
        weights: bool,
        state: bool,
        shared: bool,
    ) -> float:
        return offload_seconds(machine, held, weights, state)

    def fill(
        self, machine: Machine, shape: ModelShape, source: TransferEnd, target: TransferEnd, routed: bool
    ) -> TransferCost:
        if routed:
            move = routed_transfer(machine, shape, source, target)
        else:
            move = TransferCost(rough_transfer_seconds(machine, shape, source, target), 0)
        seconds = move.seconds
        if machine.gpu:
            seconds = machine.issued(seconds, piece_seconds(machine, shape, source, target))
        return TransferCost(seconds + host_transfer_seconds(machine, shape, source, target), move.bytes)


class VllmCosts:
    kept_label = "vLLM process"

    def machine_for(self, machine: Machine, call: Call) -> Machine:
        if machine.builtin_gpu:
            machine = _on_vllm(machine)
        return _with_options(machine, call)

    def kept_bytes(self, machine: Machine, call: Call, shape: ModelShape, at: Placement) -> float:
        return machine.hardware.reserved_gib * GIB + VLLM_OWN_BYTES

    def staging_bytes(self, machine: Machine, call: Call, shape: ModelShape, at: Placement) -> float:
        """The bucket that both processes see. With FP8 weights, and on the CPU build, vLLM copies it and builds a
        layer from the copy.

        An engine that never sleeps keeps its cache meanwhile.
        """
        bucket = vllm_weights.largest_bucket_elements(shape, at.layout, machine.dtype_bytes)
        buckets = VLLM_FP8_BUCKETS if call.fp8_weights else 1 if machine.gpu else 3
        return buckets * bucket * machine.dtype_bytes

    def communicators(self, call: Call, shape: ModelShape, at: Placement) -> frozenset[CommunicatorKey]:
        return frozenset()  # its own are part of its process

    def offload_seconds(
        self,
        machine: Machine,
        flow: Dataflow,
        call: Call,
        held: ResidentBytes,
        weights: bool,
        state: bool,
        shared: bool,
    ) -> float:
        """It sleeps once a step on GPUs that others use. Weights that the next step replaces are just dropped."""
        if not (shared and machine.gpu):
            return 0.0
        shape = flow.shape(call)
        refilled = flow.trainer(str(call.model)) and shape.splittable and not shape.lora_rank
        sleeping = machine.phase_overheads.sleep_seconds
        return sleeping + (0.0 if refilled else 2 * machine.host_seconds(held.weights))

    def fill(
        self, machine: Machine, shape: ModelShape, source: TransferEnd, target: TransferEnd, routed: bool
    ) -> TransferCost:
        """Each device is sent its shard, bucket by bucket."""
        layout = vllm_weights.sent_layout(shape, target.layout)
        awake = TransferEnd(target.devices, layout)
        move = BuiltinCosts().fill(machine, shape, source, awake, routed)
        moving = max(move.seconds, stagewise_seconds(machine, shape, source, awake))
        size = shard_bytes(machine, shape, awake)
        if shape.lora_rank:
            loading = size / VLLM_ADAPTER_BYTES_PER_SECOND
        else:
            loading = 2 * VLLM_LOAD_COPIES[machine.hardware.kind] * size / machine.bandwidth
        buckets = len(vllm_weights.bucket_names(shape, layout, machine.dtype_bytes))
        loading += vllm_weights.sent_matrices(shape, layout) * VLLM_MATRIX_SECONDS
        loading += buckets * VLLM_BUCKET_SECONDS
        return TransferCost(moving + loading, move.bytes)


ENGINE_COSTS: dict[EngineName, EngineCosts] = {"builtin": BuiltinCosts(), "vllm": VllmCosts()}


@lru_cache(maxsize=64)
def _on_vllm(machine: Machine) -> Machine:
    return replace(machine, engine=replace(VLLM_TRAITS, overheads=vllm_overheads(machine.engine.overheads)))


def _with_options(machine: Machine, call: Call) -> Machine:
    if not (call.fp8_cache or call.fp8_weights or call.active_drafter):
        return machine
    return _changed(
        machine, fp8_cache=call.fp8_cache, fp8_weights=call.fp8_weights, drafter=call.active_drafter
    )


# Prices are cached by a machine's identity.
_changed = lru_cache(maxsize=64)(replace)
