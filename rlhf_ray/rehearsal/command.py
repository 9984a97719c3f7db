"""`rlhf-ray plan --rehearse`: from a job and its plan to a script, and from a rehearsal to its report."""

import json
from itertools import groupby

from rich.console import Console, Group, RenderableType
from rich.text import Text

from planner.explain import terminal
from planner.hardware.cluster import format_devices
from planner.plan import Plan

from ..errors import JobError, RunError
from ..experiment.setup import ExperimentSetup
from .ranks import Rehearsal, rehearse
from .script import RehearsalScript


def rehearse_and_print(setup: ExperimentSetup, plan: Plan, as_json: bool) -> None:
    """Prints the plan and its rehearsal, and then raises if the plan should not be run."""
    script = script_for(setup, plan)
    if not as_json:
        Console().print(terminal.explain(plan, script.flow), "")
    rehearsal = rehearse(script)
    if as_json:
        print(json.dumps(plan.to_dict() | {"rehearsal": rehearsal.to_dict()}, indent=1))
    else:
        Console().print(_explain(rehearsal, plan))
    peak, card = max(rehearsal.peak_memory_gib), plan.cluster.hardware.memory_gib
    if rehearsal.mismatch:
        raise RunError(f"The plan would hang or mix up its messages. {rehearsal.mismatch}")
    if peak > card:
        device = rehearsal.peak_memory_gib.index(peak)
        raise RunError(
            f"Device {device} would need {peak:.1f} GiB, and has {card:.1f}. Raise cluster.headroom."
        )


def script_for(setup: ExperimentSetup, plan: Plan) -> RehearsalScript:
    if plan.cluster.hardware.kind != "gpu":
        raise JobError(
            f"--rehearse is for a plan on GPUs, and this one is for {plan.cluster}. Name your GPUs, as in "
            "cluster.device=h100 cluster.devices_per_node=8."
        )
    resolved, flow = setup.resolved, setup.dataflow
    flow = flow.on_engines(plan.engines)
    specs = {role: resolved.outline(role) for role in resolved.models}
    for spec in specs.values():
        if spec.shape.splittable:
            _ = spec.numerics  # cached, so that the ranks need not import transformers
    return RehearsalScript(flow, plan, specs, "float32" if setup.dtype == "float32" else "bfloat16")


def _explain(rehearsal: Rehearsal, plan: Plan) -> RenderableType:
    traced, devices = len(rehearsal.traced_devices), len(plan.devices)
    verdict = "do not match" if rehearsal.mismatch else "match"
    lines = [
        f"Rehearsal on meta tensors: collectives {verdict}.",
        f"All {devices} ranks created their {rehearsal.groups} groups, and {traced} of them played a step.",
    ]
    if rehearsal.left_out:
        lines.append(
            f"Left out, with their memory, as they run a stock model: {', '.join(rehearsal.left_out)}."
        )
    memory, pairs = [], zip(rehearsal.peak_memory_gib, plan.peak_memory_gib, strict=True)
    for texts, run in groupby(enumerate(pairs), lambda item: tuple(f"{gib:.1f} GiB" for gib in item[1])):
        numbers = [number for number, _ in run]
        memory.append((format_devices(range(numbers[0], numbers[-1] + 1)), *texts))
    calls = [(name, f"{one.launches:,}", str(one.host_syncs)) for name, one in rehearsal.counts.items()]
    return Group(
        *(Text(line, style="" if number else "bold") for number, line in enumerate(lines)),
        "",
        terminal.text_table(("Devices", ">Traced peak", ">Estimate"), memory),
        "",
        terminal.text_table(("For a micro-batch or token of", ">Launches", ">Host syncs"), calls),
    )
