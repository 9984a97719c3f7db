"""Profiles a job's cluster from start to end, and shows what was found."""

import logging
import time
from contextlib import ExitStack, closing

import numpy as np
from rich.console import Console
from rich.table import Table

from planner.estimator.machine import Machine
from planner.hardware.cluster import Cluster
from planner.hardware.profiles import Hardware

from ..cluster import connection, profile_cache
from ..driver.pool import WorkerPool
from ..jobfile import Job
from .fit import Measurements, fit, log_errors
from .measure import measure, models_of, sample_of

log = logging.getLogger(__name__)

DISTURBED = 0.15  # a median error of the fit above this says that something else was running


def profile_job(job: Job, console: Console) -> None:
    start, setup = time.monotonic(), job.experiment().setup
    models = models_of(setup)
    with ExitStack() as stack:
        if external := connection.is_external():
            stack.enter_context(connection.connected())
        cluster = job.cluster.resolve(on_ray=external)
        sample = sample_of(cluster)
        if not external:
            connection.refuse_beyond_this_machine(sample, sample.size - 1)
        log.info("Measuring %s. This takes a minute or two, in which it should be otherwise idle.", sample)
        stack.enter_context(connection.connected())
        pool = stack.enter_context(closing(WorkerPool(job.cluster.wait_seconds, job.cluster.call_timeout)))
        measured = measure(models, sample, pool, job.dtype)
    hardware = fit(measured)
    names = list(dict.fromkeys(spec.path for spec in models))
    path = profile_cache.store_profile(cluster.hardware, hardware, names, measured.busy_share)
    error = float(np.median(np.abs(log_errors(measured, hardware))))
    console.print(rates(measured, hardware))
    console.print(
        f"{len(measured.seconds)} measurements in {time.monotonic() - start:.0f} s, which the estimator now "
        f"predicts with a median error of {error:.0%}.\nSaved for `plan` and `train`: {path}",
        markup=False,
        soft_wrap=True,
    )
    if warning := profile_cache.busy_warning(path, measured.busy_share):
        log.warning(warning)
    elif error > DISTURBED:
        log.warning("That error is high. If other work was running, profile again without it.")


def rates(measured: Measurements, hardware: Hardware) -> Table:
    cluster = measured.cluster
    unit = "core" if hardware.kind == "cpu" else "GPU"
    table = Table(title=f"Profile of {cluster}", title_justify="left", box=None)
    table.add_column("")
    for name in ("Before", "Measured"):
        table.add_column(name, justify="right")
    before, after = (_figures(each, cluster, unit) for each in (cluster.hardware, hardware))
    for name in after:
        table.add_row(name, *(f"{float(f'{figures[name]:.3g}'):g}" for figures in (before, after)))
    return table


def _figures(hardware: Hardware, cluster: Cluster, unit: str) -> dict[str, float]:
    """As the built-in engines sustain them."""
    machine = Machine(hardware, cluster.devices_per_node, dtype_bytes=2)
    found = {
        f"Matrix products, GFLOP/s a {unit}": machine.flops / 1e9,
        f"Attention, GFLOP/s a {unit}": machine.attention_flops / 1e9,
        f"Memory, GB/s a {unit}": machine.bandwidth / 1e9,
        "Issuing a layer, ms": hardware.launch_seconds * machine.overheads.launch * 1e3,
        "Dispatching a task, ms": hardware.dispatch_seconds * 1e3,
        "A worker without models, GiB": hardware.reserved_gib,
        "Offloading, GB/s": hardware.host_gb_per_s,
    }
    if hardware.cores > 1:
        found[f"{hardware.cores} threads against one"] = hardware.cores**hardware.thread_scaling
    if cluster.devices_per_node > 1:
        found |= {"Inside a node, GB/s": hardware.link_gb_per_s, "  latency, ms": hardware.link_seconds * 1e3}
    if cluster.nodes > 1:
        found["Between nodes, GB/s"] = hardware.network_gb_per_s
        found["  their latency, ms"] = hardware.network_seconds * 1e3
    return found
