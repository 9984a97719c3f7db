"""From measured probes to the constants under which the estimator predicts them best."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from planner.estimator.machine import Machine
from planner.hardware.cluster import Cluster
from planner.hardware.profiles import Hardware

from .least_squares import fit_values
from .probes import Probe

_SHARED = (
    *("attention_efficiency", "launch_seconds", "sample_seconds"),
    *("link_gb_per_s", "link_seconds", "network_gb_per_s", "network_seconds", "host_gb_per_s"),
)
# A GPU keeps its datasheet's peaks. A CPU has none, so its peaks are what is measured.
FITTED = {
    "gpu": ("matmul_efficiency", "bandwidth_efficiency", "cache_read_speed", "kernel_seconds", *_SHARED),
    "cpu": (
        *("tflops", "memory_gb_per_s", "decode_attention_efficiency"),
        *("cache_speedup", "pass_seconds", "thread_scaling", *_SHARED),
    ),
}
BOUNDS = {"thread_scaling": (0.0, 1.0)}
PULL = 0.1  # towards the constants as they were


@dataclass(frozen=True)
class Measurements:
    cluster: Cluster  # the part that was measured, with the constants that it had before
    dtype_bytes: int
    seconds: Mapping[Probe, float]
    constants: Mapping[str, float]  # those of the hardware that are read off directly
    busy_share: float = 0.0  # of a host's cores, which other processes took meanwhile


def fit(measured: Measurements) -> Hardware:
    """Probes are priced as plans are, with the engines' overheads, so the constants do not hold those again."""

    def hardware(values: Mapping[str, Any]) -> Hardware:
        return replace(measured.cluster.hardware, origin="measured", **{**measured.constants, **values})

    before = hardware({})
    guesses = {name: getattr(before, name) for name in FITTED[before.kind] if getattr(before, name) > 0}
    return hardware(fit_values(lambda values: log_errors(measured, hardware(values)), guesses, PULL, BOUNDS))


def log_errors(measured: Measurements, hardware: Hardware) -> np.ndarray:
    """Of predicted over measured seconds, for each probe."""
    cluster = replace(measured.cluster, device=hardware)
    counts = [min(len(probe.devices), cluster.devices_per_node) for probe in measured.seconds]
    machines = {count: Machine.of(cluster, measured.dtype_bytes, count) for count in set(counts)}
    predicted = [
        probe.predict(machines[count]) for probe, count in zip(measured.seconds, counts, strict=True)
    ]
    return np.log(predicted) - np.log(list(measured.seconds.values()))
