"""`rlhf-ray plan --rehearse`: from a job and its plan to a script, and from a rehearsal to its report."""

import json
from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby

from rich.console import Console, Group, RenderableType
from rich.text import Text

from planner.explain import terminal
from planner.hardware.cluster import format_devices
from planner.hardware.profiles import FAST_PATHS
from planner.plan import Plan

from ..engines.messages import SamplingParams
from ..errors import JobError, RunError
from ..experiment.resolved_graph import ResolvedGraph
from ..experiment.setup import ExperimentSetup
from ..experiment.towers import tower_roles
from ..graph.nodes import InferNode, TrainNode
from ..images.processors import ImageProcessor
from .gpu_rank import STEPS
from .on_gpu import Card, GpuRehearsal, predicted_without_links, rehearse_on_gpu
from .ranks import Rehearsal, rehearse
from .script import RehearsalScript


def rehearse_and_print(setup: ExperimentSetup, plan: Plan, as_json: bool, card: Card | None = None) -> None:
    """Prints the plan and its rehearsal, and then raises if the plan should not be run.

    With a `card`, the rehearsal on meta tensors is followed by one on that GPU.
    """
    script = script_for(setup, plan)
    console = Console(quiet=as_json)
    console.print(terminal.explain(plan, script.flow), "")
    rehearsal = rehearse(script)
    console.print(_explain(rehearsal, plan))
    report = rehearsal.to_dict()
    problem = _traced_problem(rehearsal, plan)
    if card:
        played = rehearse_on_gpu(script, card)
        console.print("", _explain_on_gpu(played, script))
        report |= played.to_dict()
        problem = _played_problem(played, plan) or problem
    if as_json:
        print(json.dumps(plan.to_dict() | {"rehearsal": report}, indent=1))
    if problem:
        raise RunError(problem)


def script_for(setup: ExperimentSetup, plan: Plan) -> RehearsalScript:
    if plan.cluster.hardware.kind != "gpu":
        raise JobError(
            f"--rehearse is for a plan on GPUs, and this one is for {plan.cluster}. Name your GPUs, as in "
            "cluster.device=h100 cluster.devices_per_node=8."
        )
    resolved, flow = setup.resolved, setup.dataflow
    flow = flow.on_engines(plan.engines)
    specs = {role: resolved.outline(role) for role in resolved.models}
    for role, spec in specs.items():
        if spec.shape.tower and spec.processor is None:
            # A plan needs only the model's config.
            specs[role] = replace(spec, processor=ImageProcessor("{}"))
    specs |= {tower: specs[role].tower_alone() for role, tower in tower_roles(resolved).items()}
    for spec in specs.values():
        if spec.shape.splittable:
            _ = spec.numerics  # cached, so that the ranks need not import transformers
    dtype = "float32" if setup.dtype == "float32" else "bfloat16"
    return RehearsalScript(flow, plan, specs, dtype, _samplings(resolved))


def _samplings(resolved: ResolvedGraph) -> dict[str, SamplingParams]:
    """Without a tokenizer, which a plan does not need."""
    found = {}
    for node in resolved.generators:
        given = node.generation
        found[node.name] = SamplingParams(
            min_new_tokens=given.min_new_tokens,
            temperature=given.temperature,
            top_k=given.top_k,
            top_p=given.top_p,
            records_routes=given.routing_replay and bool(resolved.outline(node.role).shape.experts),
        )
    for scorer in resolved.nodes.values():
        if isinstance(scorer, InferNode | TrainNode) and scorer.sequences.sampler:
            drawn = found[scorer.sequences.sampler]
            replays = drawn.records_routes and scorer.sequences.routes is not None
            found[scorer.name] = replace(drawn, records_routes=replays)
    return found


def _traced_problem(rehearsal: Rehearsal, plan: Plan) -> str | None:
    if rehearsal.mismatch:
        return f"The plan would hang or mix up its messages. {rehearsal.mismatch}"
    return _memory_problem(dict(enumerate(rehearsal.peak_memory_gib)), plan)


def _played_problem(played: GpuRehearsal, plan: Plan) -> str | None:
    hardware = plan.cluster.hardware
    if not played.out_of_memory:
        return _memory_problem(played.reserved_gib, plan)
    if played.card.memory_gib < 0.99 * hardware.memory_gib:
        return (
            f"{played.out_of_memory} This {played.card.name} has {played.card.memory_gib:.1f} GiB, and the plan is "
            f"for the {hardware.memory_gib:.1f} of {hardware.name}. Rehearse on such a GPU, or correct cluster.device."
        )
    return f"{played.out_of_memory} If no other program is using the GPU, raise cluster.headroom."


def _memory_problem(gib_by_device: Mapping[int, float], plan: Plan) -> str | None:
    device = max(gib_by_device, key=gib_by_device.__getitem__)
    needs = gib_by_device[device]
    has = plan.cluster.hardware.memory_gib
    if needs <= has:
        return None
    return f"Device {device} would need {needs:.1f} GiB, and has {has:.1f}. Raise cluster.headroom."


def _explain_on_gpu(played: GpuRehearsal, script: RehearsalScript) -> RenderableType:
    plan = script.plan
    memory = [
        (str(device), f"{gib:.1f} GiB", f"{plan.peak_memory_gib[device]:.1f} GiB")
        for device, gib in played.reserved_gib.items()
    ]
    parts: list[RenderableType] = [
        Text(f"Rehearsal on the {played.card.name}: {STEPS} steps of each device below.", style="bold"),
        "",
        terminal.text_table(("Device", ">Reserved", ">Estimate"), memory),
    ]
    if played.call_seconds:
        columns = played.call_seconds, predicted_without_links(script), plan.call_seconds
        calls = [
            (name, *(terminal.format_seconds(column[name]) for column in columns))
            for name in played.call_seconds
        ]
        headings = ("Call", ">Measured", ">Predicted without links", ">Predicted")
        parts += ["", terminal.text_table(headings, calls), ""]
        parts.append(Text("Some passes of each call were timed, and scaled to all. Messages took no time."))
    for name in played.timed_on_builtin:
        parts.append(
            Text(f"vLLM did not run. {name} held its planned memory, and was timed on the built-in engine.")
        )
    if any(call.work.images for call in script.flow.placed):
        parts.append(
            Text("No image was resized, and plain layers with a tower's weights stood in for that tower.")
        )
    for name in played.lacks:
        if plan.cluster.hardware.counts_on(name):
            parts.append(Text(f"{name} was not used, so {FAST_PATHS[name]}."))
    return Group(*parts)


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
