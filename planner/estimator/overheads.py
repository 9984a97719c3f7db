"""What software adds to the time of a GPU's bare kernels."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Overheads:
    """Most are multiples of a time that the device's constants give. The defaults add nothing."""

    products: float = 1.0  # the arithmetic of matrix products, sustained through whole passes
    a100_products: float = 1.0  # the same on an A100, where the same software comes nearer to its kernels
    attention: float = 1.0  # a fused kernel over whole sequences
    elementwise: float = 1.0  # passes over memory between products, against fully fused ones
    kernels: float = 1.0  # the fixed cost of those kernels
    launch: float = 1.0  # the host's time to issue a layer over whole sequences
    decode_launch: float = 1.0  # the same in a decode step that is not a CUDA graph
    scheduling: float = 0.0  # the host's time between two decode steps, against that to issue a layer
    sampling: float = 1.0  # the host's time for each generated token
    grouped_queries: float = 1.0  # reading the KV cache for two queries that share it, against one
    latency: float = 1.0  # of a collective inside a node
    contention: float = 1.0  # a collective's traffic among many nodes, against that between two

    # These show only in whole steps of RL, whose sequences are uneven and whose calls take turns on a device.
    passes: float = 1.0  # inference and training, against the same passes in a benchmark of pretraining
    experts: float = 1.0  # a layer with experts in such a pass, beyond that
    vllm_sampling: float = 1.0  # `sampling` in today's vLLM, for samples with their log-probs
    transfers: float = 1.0  # moving weights from one layout to another
    handover_seconds: float = (
        0.0  # for a call to take over devices: its inputs, and memory that is mapped anew
    )
    sleep_seconds: float = (
        0.0  # for an engine in another process to give its memory back, and to take it again
    )


NO_OVERHEADS = Overheads()
# The built-in engines have not run on a GPU, so they bear the overheads that `python -m jobs.benchmarks.fit` finds
# in published runs: the typical ones, and vLLM's where only generation shows them. Products are not put above
# their kernels' speed, and decoding reads the cache once for each KV head, as the measured kernel does.
# `scheduling` and `sampling` are twice what `python -m jobs.benchmarks.host_time` measures on the null GPU.
# Those of whole steps are from `python -m jobs.benchmarks.whole_steps`, but for `handover_seconds`, which is assumed.
BUILTIN_OVERHEADS = Overheads(
    products=1.26,
    attention=1.36,
    elementwise=1.23,
    kernels=1.04,
    launch=1.42,
    decode_launch=1.91,
    scheduling=0.24,
    sampling=0.48,
    latency=1.29,
    contention=1.53,
    passes=1.2,
    experts=1.44,
    vllm_sampling=3.62,
    transfers=1.99,
    handover_seconds=0.3,
    sleep_seconds=3.8,
)
# The host's time for FSDP's hooks around a layer, against that to issue the layer, as `host_time` measures both.
FSDP_FORWARD_LAUNCHES = 2.1
FSDP_BACKWARD_LAUNCHES = 1.5


def vllm_overheads(builtin: Overheads) -> Overheads:
    """Its attention kernels are the measured ones, and its `scheduling` is that of its published runs."""
    return replace(builtin, attention=1.0, scheduling=1.84, sampling=builtin.vllm_sampling)
