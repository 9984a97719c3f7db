"""The driver's side of a profile: it deals probes to a pool of workers, within a time limit."""

import json
import logging
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
import ray

from planner.geometry.layout import Placement
from planner.hardware.cluster import Cluster
from planner.hardware.profiles import GIB
from planner.shapes.model import ModelShape

from ..cluster.discovery import MAX_CPU_DEVICES
from ..cluster.ray_internals import call_in_actor
from ..driver.pool import WorkerPool
from ..errors import JobError
from ..experiment.setup import ExperimentSetup
from ..graph.columns import from_tables, to_table
from ..models.spec import ModelSpec
from . import host_load, timing
from .fit import Measurements
from .probes import CallProbe, Probe, call_probes, limits_for, message_probes, plain_shape

log = logging.getLogger(__name__)

SECONDS = 60.0
MOST_SWEEPS = 6


def sample_of(cluster: Cluster) -> Cluster:
    """Two nodes show all that more would. A CPU profile serves any number of devices, so it takes its own."""
    hardware = cluster.hardware
    width = cluster.devices_per_node
    if hardware.kind == "cpu":
        width = MAX_CPU_DEVICES if hardware.cores >= MAX_CPU_DEVICES else 2
    return replace(cluster, nodes=min(cluster.nodes, 2), devices_per_node=width)


def models_of(setup: ExperimentSetup) -> list[ModelSpec]:
    """One for each kind of layer, the lead's first. It reads no weights, and for a well-known model no file.

    The estimator prices a stock model as a Llama of its size, so that is measured if there is no other.
    """
    resolved, found = setup.resolved, dict[ModelShape, ModelSpec]()
    for role in sorted(resolved.models, key=lambda role: role != resolved.lead):
        spec = resolved.outline(role)
        shape = spec.shape
        layer = replace(plain_shape(shape), layers=1, vocab=0, tied=False)
        if layer not in found and (shape.splittable or not found):
            config = spec.config if shape.splittable else _llama(shape)
            found[layer] = ModelSpec(spec.path, plain_shape(shape), json.dumps(config))
    return list(found.values())


def measure(
    models: Sequence[ModelSpec],
    cluster: Cluster,
    pool: WorkerPool,
    dtype: str = "auto",
    seconds: float = SECONDS,
) -> Measurements:
    """Sweeps over all probes for about `seconds`, so that a passing disturbance spoils few runs of each.

    `cluster` is a `sample_of` one. The pool is grown to it, and must hold no model.
    """
    pool.grow({"profile": Placement(range(cluster.size))}, cluster)
    if cluster.hardware.kind == "gpu" and pool.device_type != "cuda":
        raise JobError(f"cluster: {cluster} cannot be measured, since torch finds no CUDA in the workers.")
    dtype = pool.dtype(dtype)
    times: dict[Probe, list[float]] = defaultdict(list)
    shares, start, before = list[float](), time.monotonic(), _counters(pool)
    for sweep in range(MOST_SWEEPS):
        if sweep and (time.monotonic() - start) * (sweep + 1) / sweep > seconds:
            break
        for probe, spent in _sweep(models, cluster, pool, dtype, sweep, start + max(seconds, SECONDS)):
            times[probe].append(spent)
        shares += _everywhere(pool, timing.stock_share).values()
    busy = host_load.others_share(before, _counters(pool), {reading.host for reading in before[1:]})
    constants = {
        "stock_matmul_share": statistics.median(shares),
        "dispatch_seconds": _dispatch_seconds(pool),
        "reserved_gib": max(_everywhere(pool, timing.base_bytes).values()) / GIB,
    }
    # The first sweep touches fresh memory and compiles kernels.
    typical = {probe: statistics.median_low(runs[1:] or runs) for probe, runs in times.items()}
    return Measurements(cluster, 4 if dtype == "float32" else 2, typical, constants, busy)


def _sweep(
    models: Sequence[ModelSpec], cluster: Cluster, pool: WorkerPool, dtype: str, seed: int, deadline: float
) -> Iterator[tuple[Probe, float]]:
    def threads(probe: Probe) -> int:
        return pool.threads({"profile": Placement(probe.devices)})[0]

    limits = limits_for(cluster)
    for message in message_probes(cluster, limits):
        yield message, _everywhere(pool, timing.time_message, message, threads(message))[0]
    for model in models:
        for (shape, *_), group in groupby(call_probes(model.shape, cluster, limits), _replica):
            if time.monotonic() > deadline:
                log.warning(
                    "Time ran out at %s, so the profile rests on what was measured before.", model.path
                )
                return
            probes, spec = list(group), replace(model, shape=shape)
            _ = spec.numerics  # cached, so that the workers need not import transformers
            found = _everywhere(pool, timing.time_calls, spec, dtype, probes, threads(probes[0]), seed)
            yield from zip(probes, found[0], strict=True)


def _llama(shape: ModelShape) -> dict[str, Any]:
    return {"model_type": "llama", "head_dim": shape.head_dim, "num_hidden_layers": shape.layers}


def _replica(probe: CallProbe) -> tuple[ModelShape, object, int]:
    return probe.shape, probe.at.layout, probe.copies


def _everywhere(pool: WorkerPool, function: Callable[..., Any], *arguments: Any) -> dict[int, Any]:
    def call(worker: Any) -> Any:
        return function(worker.meshes, *arguments)

    return pool.run("profiling", lambda _, worker: call_in_actor(worker, call))


def _counters(pool: WorkerPool) -> list[host_load.Reading]:
    """The driver's, and then each worker's."""
    found = _everywhere(pool, lambda _: host_load.read_counters())
    return [host_load.read_counters(), *(found[device] for device in sorted(found))]


def _dispatch_seconds(pool: WorkerPool) -> float:
    """A task that only reads a small batch from the object store, and puts it back."""
    columns = {f"column {n}": {(row, 0): np.zeros(64, np.int32) for row in range(16)} for n in range(4)}

    def echo(_: Any, table: Any) -> Any:
        return to_table(from_tables([table]))

    times = []
    for _ in range(timing.MOST_RUNS):
        start = time.perf_counter()
        table = ray.put(to_table(columns))
        pool.run("profiling", lambda _, worker: call_in_actor(worker, echo, table), [0])  # noqa: B023
        times.append(time.perf_counter() - start)
    return statistics.median(times)
