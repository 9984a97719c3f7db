"""What calls are priced on: a device's sustained rates, its links, and the habits of the software on it."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import gcd, inf, log2
from typing import Literal

from ..dataflow.drafter import Drafter
from ..engines.builtin import CHUNK_LOGITS
from ..hardware.cluster import Cluster
from ..hardware.profiles import GIB, Hardware
from ..shapes.model import ModelShape
from .overheads import BUILTIN_OVERHEADS, NO_OVERHEADS, Overheads

UNFUSED = 3  # times the passes over memory, where a GPU falls back from a fused kernel; assumed


@dataclass(frozen=True)
class EngineTraits:
    """How the software runs a model. The defaults are the built-in engines; others price published runs."""

    cuda_graphs: bool = True
    attention: Literal["fused", "stored", "recomputed"] = "fused"  # unfused scores pass through memory
    native_attention: bool = False  # its fused kernel is written for this GPU, and is not FlashAttention-2
    chunked_head: bool = True  # otherwise a micro-batch's logits are all held, for the backward pass
    chunked_prefill: bool = False  # otherwise a sequence longer than a micro-batch is still one pass
    lean_layers: bool = True  # norms and the FFN's gate keep only their inputs for the backward pass
    gradient_bytes: int = 4  # per element, as held and as reduced
    # Of the bytes that we hold for Adam and the master weights, the share that it holds on the device.
    optimizer_share: float = 1.0
    scatters_gradients: bool = True  # under ZeRO 1, on a GPU; otherwise they are all-reduced
    overlap: float = 0.7  # share of traffic that may hide behind compute, on a GPU
    prefetches: bool = True  # under ZeRO 3 it gathers a whole layer ahead, whatever its host waits for
    overlaps_tp: bool = True  # under sequence parallelism, products run while their inputs and outputs travel
    balanced_stages: bool = False  # the head counts when layers are dealt to stages
    shares_cache_reads: bool = False  # a sample's drafts read its cache once, and not once each
    gathers_for_experts: bool = False  # under EP all ranks get all tokens, so no count is sent or waited for
    overheads: Overheads = BUILTIN_OVERHEADS


BUILTIN = EngineTraits()


@dataclass(frozen=True, eq=False)  # hashed by identity, which keeps the caches keyed on it fast
class Machine:
    hardware: Hardware
    devices_per_node: int
    dtype_bytes: int
    speed: float = 1.0  # of a CPU worker, against one core
    engine: EngineTraits = BUILTIN
    usable_share: float = 1.0  # of a device's memory
    fp8_cache: bool = False
    fp8_weights: bool = False  # of the layers' products
    drafter: Drafter | None = None

    @classmethod
    def of(
        cls,
        cluster: Cluster,
        dtype_bytes: int | None = None,
        workers: int = 1,
        engine: EngineTraits = BUILTIN,
    ) -> "Machine":
        """`workers` is the number of devices that the plan uses on a node: on a CPU they share its cores."""
        hardware, speed = cluster.hardware, 1.0
        if hardware.kind == "cpu":
            threads = hardware.cores // workers
            speed = threads**hardware.thread_scaling if threads else hardware.cores / workers
        dtype_bytes = dtype_bytes or (4 if hardware.kind == "cpu" else 2)
        usable = cluster.usable_gib / hardware.memory_gib
        return cls(hardware, cluster.devices_per_node, dtype_bytes, speed, engine, usable)

    def on(self, devices: range, tp: int = 1) -> "Machine":
        """As a mesh sees it. One that is out of step with the nodes is priced as if they were smaller."""
        width = self.devices_per_node
        if devices.start // width == (devices.stop - 1) // width:
            return self
        width = gcd(devices.start, width)
        width = gcd(width, tp) if width % tp else width
        if width not in self._narrower:
            self._narrower[width] = replace(self, devices_per_node=width)
        return self._narrower[width]

    @cached_property
    def _narrower(self) -> dict[int, "Machine"]:
        return {self.devices_per_node: self}

    @cached_property
    def chunk_logits(self) -> float:
        """The most logits that the head makes at once."""
        return CHUNK_LOGITS[self.hardware.kind] if self.engine.chunked_head else inf

    @cached_property
    def cache_dtype_bytes(self) -> int:
        return 1 if self.fp8_cache else self.dtype_bytes

    @cached_property
    def gpu(self) -> bool:
        return self.hardware.kind == "gpu"

    @cached_property
    def is_builtin(self) -> bool:
        """Whether it has the built-in engines, under any overheads and wherever its optimizer is."""
        return replace(self.engine, optimizer_share=1.0, overheads=BUILTIN_OVERHEADS) == BUILTIN

    @cached_property
    def builtin_gpu(self) -> bool:
        """Whether the built-in engines drive a GPU."""
        return self.gpu and self.is_builtin

    @cached_property
    def overheads(self) -> Overheads:
        """The software's, unless the hardware's constants hold them already, as a CPU's do."""
        return self.engine.overheads if self.hardware.bare_kernels else NO_OVERHEADS

    @cached_property
    def phase_overheads(self) -> Overheads:
        """Those of a change between calls, which no profile times. A CPU has no memory to hand over."""
        return self.engine.overheads if self.gpu else NO_OVERHEADS

    @cached_property
    def overlaps_tp(self) -> bool:
        return self.gpu and self.engine.overlaps_tp and not self.lacks("tp_overlap")

    def runs_decoder(self, shape: ModelShape) -> bool:
        """Whether this model runs on the built-in engines' own decoder."""
        return self.is_builtin and shape.splittable

    def lacks(self, fast_path: str) -> bool:
        """Whether a GPU falls back from it. A CPU's constants are those of the plain paths."""
        return self.builtin_gpu and not self.hardware.counts_on(fast_path)

    @cached_property
    def capacity_bytes(self) -> float:
        return self.hardware.memory_gib * GIB * self.usable_share

    @cached_property
    def peak_flops(self) -> float:
        # Float32 products on a GPU do not use the tensor cores.
        return self.hardware.tflops * 1e12 * self.speed / (16 if self.gpu and self.dtype_bytes == 4 else 1)

    @cached_property
    def flops(self) -> float:
        overhead = self.overheads.a100_products if self.hardware.like_a100 else self.overheads.products
        return self.peak_flops * self.hardware.matmul_efficiency / overhead

    @cached_property
    def attention_flops(self) -> float:
        """Of a fused kernel over whole sequences."""
        is_native = self.engine.native_attention or (self.builtin_gpu and not self.lacks("flash_attention_3"))
        share = 1.0 if is_native else self.hardware.portable_attention_share
        return self.peak_flops * self.hardware.attention_efficiency * share / self.overheads.attention

    @cached_property
    def bandwidth(self) -> float:
        return self.hardware.memory_gb_per_s * 1e9 * self.hardware.bandwidth_efficiency * self.speed

    @cached_property
    def activation_bandwidth(self) -> float:
        return self.bandwidth * self.hardware.cache_speedup

    @cached_property
    def cache_bandwidth(self) -> float:
        """Of decoding's attention through the KV cache."""
        return self.bandwidth * self.hardware.cache_read_speed / self._passes("paged_attention")

    @cached_property
    def elementwise_passes(self) -> float:
        """Over a layer's activations between its products, against fully fused kernels."""
        return max(self.overheads.elementwise, self._passes("compile"))

    @cached_property
    def logit_passes(self) -> float:
        """The same over the head's logits."""
        return max(self.elementwise_passes, self._passes("float32_products"))

    @cached_property
    def kernel_seconds(self) -> float:
        return self.hardware.kernel_seconds * self.overheads.kernels

    def _passes(self, fast_path: str) -> int:
        return UNFUSED if self.lacks(fast_path) else 1

    def roofline(self, compute_seconds: float, memory_seconds: float) -> float:
        """The larger of the two, with the soft knee that real kernels show where they are alike.

        A CPU's kernels repack their operands and then multiply, so there it is the sum.
        """
        if not self.gpu:
            return compute_seconds + memory_seconds
        return (compute_seconds**3 + memory_seconds**3) ** (1 / 3)

    def issued(self, device_seconds: float, host_seconds: float) -> float:
        """A GPU works while its host issues the next kernels. A CPU does one after the other."""
        if self.gpu:
            return (device_seconds**8 + host_seconds**8) ** 0.125
        return device_seconds + self.serial(host_seconds)

    def serial(self, seconds: float) -> float:
        """Work for one thread, which more cores do not speed up."""
        return seconds / min(1.0, self.speed)

    def exposed(self, traffic_seconds: float, compute_seconds: float, overlap: float | None = None) -> float:
        """What is left of traffic that runs beside compute. On a CPU both need the same cores."""
        overlap = self.engine.overlap if overlap is None else overlap
        hidden = overlap * min(traffic_seconds, compute_seconds) if self.gpu else 0.0
        return traffic_seconds - hidden

    def spread(self, ranks: int, stride: int, mesh: int) -> tuple[int, int]:
        """(ranks per node, nodes) of a group whose members lie `stride` apart in a mesh of that size."""
        if mesh <= self.devices_per_node:
            return ranks, 1
        local = min(ranks, max(1, self.devices_per_node // stride))
        return local, -(-ranks // local)

    def gather_seconds(self, size_bytes: float, group: tuple[int, int]) -> float:
        """An all-gather or reduce-scatter of a buffer of that whole size; an all-reduce is one of each.

        Each rank of a node carries its share of the traffic between nodes on its own network port.
        """
        local, nodes = group
        hardware, overheads = self.hardware, self.overheads
        inside = size_bytes * (local - 1) / local / (hardware.link_gb_per_s * 1e9)
        inside += hardware.link_seconds * overheads.latency * log2(local) / 2
        if nodes == 1:
            return inside
        between = size_bytes / local * (nodes - 1) / nodes / (hardware.network_gb_per_s * 1e9)
        between *= 1 + (overheads.contention - 1) * (1 - 2 / nodes)
        return inside + between + hardware.network_seconds * log2(nodes) / 2

    def scatter_seconds(self, size_bytes: float, group: tuple[int, int]) -> float:
        """A reduce-scatter. gloo makes it of a copy, a whole all-reduce, and a copy of the rank's part."""
        seconds = self.gather_seconds(size_bytes, group)
        return seconds if self.gpu or not seconds else 2 * seconds + 3 * size_bytes / self.bandwidth

    def all_gather_seconds(self, size_bytes: float, group: tuple[int, int]) -> float:
        """gloo gathers between buffers of its own."""
        seconds = self.gather_seconds(size_bytes, group)
        return seconds if self.gpu or not seconds else seconds + 3 * size_bytes / self.bandwidth

    def all_to_all_seconds(self, size_bytes: float, group: tuple[int, int]) -> float:
        """Each rank deals out that many bytes. What leaves the node goes through the rank's own network port."""
        local, nodes = group
        hardware, overheads, each = self.hardware, self.overheads, size_bytes / (local * nodes)
        inside = (
            each * (local - 1) / (hardware.link_gb_per_s * 1e9) + hardware.link_seconds * overheads.latency
        )
        if nodes == 1:
            return inside
        between = each * local * (nodes - 1) / (hardware.network_gb_per_s * 1e9)
        return max(
            inside, between * (1 + (overheads.contention - 1) * (1 - 2 / nodes)) + hardware.network_seconds
        )

    def send_seconds(self, size_bytes: float, across_nodes: bool) -> float:
        """Inside a CPU node it goes twice as fast as a collective, in which each core sends and receives."""
        hardware = self.hardware
        if across_nodes:
            return hardware.network_seconds + size_bytes / (hardware.network_gb_per_s * 1e9)
        return hardware.link_seconds + size_bytes / (hardware.link_gb_per_s * (1e9 if self.gpu else 2e9))

    def host_seconds(self, size_bytes: float) -> float:
        return size_bytes / (self.hardware.host_gb_per_s * 1e9)

    def dispatch_seconds(self, devices: int) -> float:
        """The driver sends a task to its workers one by one."""
        return self.hardware.dispatch_seconds * (1 + devices / 32)
