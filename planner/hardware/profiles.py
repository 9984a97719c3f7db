"""What the estimator knows of a device and its links: datasheet figures, and a few fitted constants."""

import math
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Literal

import psutil

from ..errors import PlanError, unknown_name_error

GIB = 2**30
VERSION = 1
ORIGINS = ("fitted", "datasheet", "measured", "assumed")
# The kernels that a GPU may lack, and what happens then.
FAST_PATHS = {
    "flash_attention": "attention over whole sequences is padded and masked",
    "paged_attention": "decoding copies the KV cache, and runs without CUDA graphs",
    "compile": "the steps between matrix products are not fused",
    "grouped_experts": "experts run one after another",
    "float32_products": "logits and weight gradients take extra passes",
    "tp_overlap": "products wait for the collectives of TP",
    "flash_attention_3": "attention over whole sequences runs on FlashAttention-2",
    "fused_sinks": "attention with sinks is padded and masked",
    "recurrent_step": "a recurrent layer's decoding copies its states",
}


@dataclass(frozen=True)
class Hardware:
    """One kind of device. On a CPU, rates are those of one core, and devices share the host's memory."""

    name: str
    kind: Literal["cpu", "gpu"]
    origin: str  # one of ORIGINS
    memory_gib: float  # of a GPU, as CUDA reports it; of the host, on a CPU
    host_memory_gib: float  # per node
    reserved_gib: float  # per device: the process, its libraries and its communication buffers

    tflops: float  # dense matrix products: 16-bit on a GPU, float32 on a CPU
    memory_gb_per_s: float
    matmul_efficiency: float  # share of `tflops` that a large product sustains
    attention_efficiency: float  # the same for attention over whole sequences, counting the causal half
    decode_attention_efficiency: float  # the same for one query against cached keys, unless memory binds
    bandwidth_efficiency: float  # share of `memory_gb_per_s` that a kernel sustains
    kernel_seconds: float  # per layer and pass: the fixed cost of its small kernels, even in a CUDA graph
    launch_seconds: float  # per layer and forward pass: the host's time to issue it without a graph
    sample_seconds: float  # per generated token: the host's bookkeeping

    link_gb_per_s: float  # per device and direction, inside a node
    link_seconds: float  # latency of a message between two devices of a node
    network_gb_per_s: float  # per device and direction, between nodes
    network_seconds: float
    host_gb_per_s: float  # per device, to or from pinned host memory
    dispatch_seconds: float = 0.003  # per task

    cores: int = 0  # per node, of a CPU
    thread_scaling: float = 1.0  # a worker with n threads is n ** thread_scaling times as fast as one
    cache_speedup: float = 1.0  # over `memory_gb_per_s`, for a layer's activations, which a CPU's caches hold
    stock_matmul_share: float = 1.0  # the speed of torch's own products, where the engines have faster ones
    pass_seconds: float = 0.0  # per micro-batch and direction: packing it, and compiling kernels for its size
    lacks: tuple[str, ...] = ()  # among FAST_PATHS
    recurrent_kernels: bool = False  # flash-linear-attention's, from the extra `recurrent`, run on it
    flash_attention_3: bool = False  # it is installed, and runs on it

    bare_kernels: bool = False  # software's overheads come on top of these constants, and are not within them
    product_seconds: float = 0.0  # the fixed cost of a matrix product's kernel
    attention_seconds: float = 0.0  # the same for attention
    cache_read_speed: float = 1.0  # of decoding's attention through the KV cache, against other kernels
    portable_attention_share: float = 1.0  # the speed of FlashAttention-2, against the device's own kernel

    def __post_init__(self) -> None:
        if not isinstance(self.lacks, list | tuple):
            raise PlanError(f"The hardware's lacks is {self.lacks!r}, and must be a list.")
        for name in self.lacks:
            if name not in list(FAST_PATHS):
                raise unknown_name_error("fast path", name, FAST_PATHS)
        object.__setattr__(self, "lacks", tuple(name for name in FAST_PATHS if name in self.lacks))
        if self.kind not in ("cpu", "gpu"):
            raise unknown_name_error("kind of hardware", self.kind, ("cpu", "gpu"))
        if self.origin not in ORIGINS:
            raise unknown_name_error("origin of a hardware profile", self.origin, ORIGINS)
        for key in ("bare_kernels", "recurrent_kernels", "flash_attention_3"):
            if not isinstance(getattr(self, key), bool):
                raise PlanError(f"The hardware's {key} is {getattr(self, key)!r}, and must be true or false.")
        numeric_keys = [field.name for field in fields(self) if field.type in (int, float)]
        for key in numeric_keys:
            value = getattr(self, key)
            may_be_zero = key.endswith("_seconds") or key in ("reserved_gib", "thread_scaling")
            may_be_zero |= key == "cores" and self.kind == "gpu"
            number = isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
            if not number or value < 0 or (value == 0 and not may_be_zero):
                raise PlanError(f"The hardware's {key} is {value!r}, and must be a positive number.")

    @property
    def like_a100(self) -> bool:
        """Whether it takes the A100's measurements. Every other GPU takes the H100's."""
        return self.tflops == A100.tflops

    def counts_on(self, fast_path: str) -> bool:
        """Whether a plan for this device is priced with that fast path."""
        return fast_path not in self.lacks and (fast_path != "flash_attention_3" or self.flash_attention_3)

    def to_dict(self) -> dict[str, Any]:
        return {"version": VERSION, **asdict(self), "lacks": list(self.lacks)}

    @classmethod
    def from_dict(cls, description: Mapping[str, Any]) -> "Hardware":
        """Reads a whole profile, or changes to a known one, such as `{"like": "h100", "memory_gib": 94}`."""
        values = dict(description)
        version, like = values.pop("version", VERSION), values.pop("like", None)
        if version != VERSION:
            raise PlanError(f"The hardware profile has version {version!r}; this release reads {VERSION}.")
        keys = [field.name for field in fields(cls)]
        for key in values:
            if key not in keys:
                raise unknown_name_error("hardware key", key, ["like", *keys])
        if like is not None:
            base = named_hardware(like)
            if base.kind == "cpu" and "memory_gib" in values:
                values.setdefault("host_memory_gib", values["memory_gib"])
            changed = {"name": f"{base.name}-like", "origin": "assumed"} if values else {}
            return replace(base, **{**changed, **values})
        if missing := [key for key in keys if key not in values and not hasattr(cls, key)]:
            raise PlanError(
                f"The hardware description lacks {', '.join(missing)}. Give these, or start from a known "
                "device, as in {like: h100, memory_gib: 94}."
            )
        return cls(**values)


def cpu_hardware(cores: int, memory_bytes: int) -> Hardware:
    """A host with server cores that have AVX2. `rlhf-ray profile` replaces these rates with measured ones."""
    return Hardware(
        name="cpu",
        kind="cpu",
        origin="assumed",
        memory_gib=memory_bytes / GIB,
        host_memory_gib=memory_bytes / GIB,
        reserved_gib=0.4,
        tflops=0.09,
        memory_gb_per_s=12.0,
        matmul_efficiency=0.9,
        attention_efficiency=0.45,
        decode_attention_efficiency=0.1,
        bandwidth_efficiency=1.0,
        kernel_seconds=0.0,
        launch_seconds=1e-3,
        sample_seconds=1e-5,
        link_gb_per_s=2.0,
        link_seconds=3e-4,
        network_gb_per_s=1.0,
        network_seconds=4e-4,
        host_gb_per_s=6.0,
        cores=cores,
        thread_scaling=0.85,
        cache_speedup=2.0,
        pass_seconds=5e-3,
    )


# Efficiencies, the device's fixed costs and links come from kernels that were measured alone, through
# `python -m jobs.benchmarks.fit`; docs/benchmarks.md credits them. The host's times are round units, which
# software's overheads multiply. The network is one InfiniBand port per GPU, at 80% of its line rate.
H100 = Hardware(
    name="h100",
    kind="gpu",
    origin="fitted",
    memory_gib=79.2,
    host_memory_gib=1900.0,
    reserved_gib=3.0,
    tflops=989.4,
    memory_gb_per_s=3350.0,
    matmul_efficiency=0.772,
    attention_efficiency=0.559,
    decode_attention_efficiency=0.25,  # assumed: it binds at no measured ratio of queries to KV heads
    bandwidth_efficiency=0.861,
    kernel_seconds=2.32e-5,
    launch_seconds=5e-4,
    sample_seconds=1e-5,
    link_gb_per_s=317.0,
    link_seconds=9.68e-6,
    network_gb_per_s=40.0,
    network_seconds=2e-5,
    host_gb_per_s=40.0,
    bare_kernels=True,
    product_seconds=3.87e-6,
    attention_seconds=1.3e-5,
    cache_read_speed=1.03,
    portable_attention_share=0.6,  # it reaches 35% of this card's peak, by FlashAttention-3's abstract
)
A100 = replace(
    H100,
    name="a100",
    host_memory_gib=950.0,
    tflops=312.0,
    memory_gb_per_s=2039.0,
    matmul_efficiency=0.799,
    attention_efficiency=0.571,
    bandwidth_efficiency=0.748,
    kernel_seconds=3.82e-5,
    link_gb_per_s=165.0,
    link_seconds=1.26e-5,
    network_gb_per_s=20.0,
    host_gb_per_s=20.0,
    lacks=("grouped_experts",),
    product_seconds=6.37e-6,
    attention_seconds=1.86e-5,
    cache_read_speed=1.01,
    portable_attention_share=1.0,
)
# No kernel was measured on this card's memory. Its published runs are too fast for the larger A100's share.
A100_40GB = replace(
    A100,
    name="a100-40gb",
    memory_gib=39.4,
    memory_gb_per_s=1555.0,
    bandwidth_efficiency=H100.bandwidth_efficiency,
)
# These take the makers' peak figures, and the efficiencies of the nearest fitted device. The sources:
# - NVIDIA's aiconfigurator: the peaks and memory of the B300, GB300, H20-3e and RTX PRO 6000, and the RTX 5090's
#   bandwidth and memory.
# - The table in issue 60 of karpathy/nanochat: the TFLOP/s of the RTX 5090 and A6000.
# - NVIDIA's datasheets, as public comparison tables quote them: the A40's peaks, and the B200's and A6000's bandwidth.
# - One run of torch 2.8, in a public table of GPU rates: the H20's products, at 96% of its peak.
# - Alibaba's InferSim: the H20's attention, at 86%. That FlashAttention-2 has 0.6 of that, as on an H100, is assumed.
# The links, network and host memory of these cards are assumed, as is what the driver keeps of their memory.
H200 = replace(H100, name="h200", origin="datasheet", memory_gib=139.8, memory_gb_per_s=4800.0)
B200 = replace(
    H200, name="b200", memory_gib=178.3, tflops=2250.0, memory_gb_per_s=7700.0, link_gb_per_s=630.0
)
B300 = replace(B200, name="b300", memory_gib=267.7, memory_gb_per_s=7750.0, network_gb_per_s=80.0)
# Its few tensor cores are never short of data or of power, so measured kernels come near their peak.
H20 = replace(
    H200,
    name="h20",
    memory_gib=95.0,
    tflops=148.0,
    memory_gb_per_s=4000.0,
    matmul_efficiency=0.958,
    attention_efficiency=0.86,
)
H20_3E = replace(H20, name="h20-3e", memory_gib=139.8, memory_gb_per_s=4917.0)
# A node is one tray of four. The trays of an NVL72 rack share NVLink, so that is its network, within one rack.
GB200 = replace(
    B200,
    name="gb200",
    memory_gib=184.0,
    host_memory_gib=890.0,
    tflops=2500.0,
    memory_gb_per_s=8000.0,
    network_gb_per_s=630.0,
    host_gb_per_s=160.0,
)
GB300 = replace(GB200, name="gb300", memory_gib=276.6)
L40S = replace(
    H100,
    name="l40s",
    origin="datasheet",
    memory_gib=44.4,
    host_memory_gib=700.0,
    tflops=362.0,
    memory_gb_per_s=864.0,
    link_gb_per_s=20.0,
    link_seconds=1.2e-5,
    network_gb_per_s=5.0,
    host_gb_per_s=20.0,
    lacks=("grouped_experts", "tp_overlap"),
)
# Other cards on PCIe. TFLOP/s are those of dense 16-bit products that accumulate in 32 bits.
_PCIE_CARDS = {
    name: replace(
        L40S,
        name=name,
        memory_gib=gib,
        host_memory_gib=host,
        tflops=tflops,
        memory_gb_per_s=speed,
        link_gb_per_s=12.0,
        portable_attention_share=1.0,
    )
    for name, gib, host, tflops, speed in [
        ("rtx3090", 23.5, 120.0, 71.0, 936.0),
        ("rtx4090", 23.5, 120.0, 165.2, 1008.0),
        ("rtx5090", 31.3, 120.0, 209.5, 1792.0),
        ("rtx-pro-6000", 95.0, 700.0, 467.8, 1792.0),
        ("a6000", 47.4, 350.0, 154.8, 768.0),
        ("a40", 44.4, 350.0, 149.7, 696.0),
        ("a5000", 23.5, 120.0, 111.1, 768.0),
        ("a10", 22.0, 180.0, 125.0, 600.0),
        ("a10g", 22.0, 180.0, 70.0, 600.0),
        ("l4", 22.0, 180.0, 121.0, 300.0),
    ]
}
GPUS = {
    "a100": A100,
    "a100-80gb": A100,
    "a100-40gb": A100_40GB,
    "h100": H100,
    "h200": H200,
    "h20": H20,
    "h20-3e": H20_3E,
    "b200": B200,
    "b300": B300,
    "gb200": GB200,
    "gb300": GB300,
    "l40s": L40S,
    **_PCIE_CARDS,
}


def named_hardware(name: str) -> Hardware:
    """A shipped profile. `cpu` has the cores and memory of this host."""
    key = re.sub(r"^(rtx[ _-]?)?(?=[345]090$)", "rtx", str(name).lower())
    if key == "cpu":
        process = psutil.Process()
        cores = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count()
        return cpu_hardware(cores or 1, psutil.virtual_memory().total)
    if key not in GPUS:
        raise unknown_name_error("device", name, ["cpu", *GPUS])
    return GPUS[key]


def recognise_gpu(gpu: str) -> Hardware | None:
    """The profile for a name that Ray or NVML reports, such as `A100-40G` or `NVIDIA H100 80GB HBM3`."""
    text = gpu.lower()
    if re.search(r"rtx[ _-]?pro[ _-]?6000(?![0-9])", text):
        return GPUS["rtx-pro-6000"]
    card = re.search(r"(?<![0-9])([345]090)(?![0-9])|(?<![a-z0-9])(a[56]000|a40|a10g?|l4)(?![a-z0-9])", text)
    if card:
        return named_hardware(card[1] or card[2])
    found = re.search(r"(?:([ah])[ _-]?[18]00|(h20-3e|h200?|g?b[23]00)|(l40s))(?![0-9])", text)
    if found is None:
        return None
    # The A800 and H800 are the A100 and H100 with NVLink cut to 200 GB/s a direction, before losses.
    name = found[2] or found[3] or f"{found[1]}100"
    hardware = GPUS["a100-40gb" if name == "a100" and re.search(r"40 ?g", text) else name]
    changes: dict[str, Any] = {"link_gb_per_s": 130.0} if "800" in found[0] else {}
    if "pcie" in text or re.search(r"nvl\b", text):
        changes |= _CARDS.get((hardware.name, "nvl" if "nvl" in text else "pcie"), {})
        changes["link_gb_per_s"] = hardware.host_gb_per_s
    return replace(hardware, name=text, origin="datasheet", **changes) if changes else hardware


_CARDS = {
    ("a100", "pcie"): {"memory_gb_per_s": 1935.0},
    ("h100", "pcie"): {"tflops": 756.0, "memory_gb_per_s": 2000.0},
    ("h100", "nvl"): {"tflops": 835.0, "memory_gb_per_s": 3900.0, "memory_gib": 93.1},
    ("h200", "nvl"): {"tflops": 835.0},
}
