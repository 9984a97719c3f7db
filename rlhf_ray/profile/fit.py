"""From measured probes to the constants under which the estimator predicts them best."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from planner.estimator.machine import Machine
from planner.hardware.cluster import Cluster
from planner.hardware.profiles import Hardware

from .probes import Probe

_SHARED = (
    *("attention_efficiency", "decode_attention_efficiency", "launch_seconds", "sample_seconds"),
    *("link_gb_per_s", "link_seconds", "network_gb_per_s", "network_seconds", "host_gb_per_s"),
)
# A GPU keeps its datasheet's peaks. A CPU has none, so its peaks are what is measured.
FITTED = {
    "gpu": ("matmul_efficiency", "bandwidth_efficiency", "kernel_seconds", *_SHARED),
    "cpu": ("tflops", "memory_gb_per_s", "cache_speedup", "pass_seconds", "thread_scaling", *_SHARED),
}
CEILINGS = {"thread_scaling": 1.0}
NOISE = 0.05  # a larger log error counts in proportion, not by its square, so no disturbed probe decides
PULL = 0.1  # towards the constants as they were, so that what no probe pins down stays put
ITERATIONS = 40


@dataclass(frozen=True)
class Measurements:
    cluster: Cluster  # the part that was measured, with the constants that it had before
    dtype_bytes: int
    seconds: Mapping[Probe, float]
    constants: Mapping[str, float]  # those of the hardware that are read off directly


def fit(measured: Measurements) -> Hardware:
    """Gauss-Newton on the logarithms of constants and times, with reweighting for a robust loss."""
    direct: dict[str, Any] = {"origin": "measured", **measured.constants}
    before = replace(measured.cluster.hardware, **direct)
    names = [name for name in FITTED[before.kind] if getattr(before, name) > 0]
    start = np.log([getattr(before, name) for name in names])
    ceiling = np.log([CEILINGS.get(name, np.inf) for name in names])

    def hardware(logs: np.ndarray) -> Hardware:
        values: dict[str, Any] = dict(zip(names, np.exp(logs).tolist(), strict=True))
        return replace(before, **values)

    logs, pull = start, PULL * np.eye(len(names))
    for _ in range(ITERATIONS):
        errors = log_errors(measured, hardware(logs))
        nudged = [log_errors(measured, hardware(logs + 1e-4 * axis)) for axis in np.eye(len(names))]
        slopes = (np.array(nudged) - errors).T / 1e-4
        weights = (1 + (errors / NOISE) ** 2) ** -0.25
        wanted = np.concatenate([-weights * errors, PULL * (start - logs)])
        step = np.linalg.lstsq(np.vstack([weights[:, None] * slopes, pull]), wanted, rcond=None)[0]
        logs, last = np.minimum(logs + step / max(1.0, 2 * np.abs(step).max()), ceiling), logs
        if np.abs(logs - last).max() < 2e-3:
            break
    return hardware(logs)


def log_errors(measured: Measurements, hardware: Hardware) -> np.ndarray:
    """Of predicted over measured seconds, for each probe."""
    cluster = replace(measured.cluster, device=hardware)
    counts = [min(len(probe.devices), cluster.devices_per_node) for probe in measured.seconds]
    machines = {count: Machine.of(cluster, measured.dtype_bytes, count) for count in set(counts)}
    predicted = [
        probe.predict(machines[count]) for probe, count in zip(measured.seconds, counts, strict=True)
    ]
    return np.log(predicted) - np.log(list(measured.seconds.values()))
