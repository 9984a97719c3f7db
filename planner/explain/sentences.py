"""The sentences of a plan's description."""

from ..hardware.cluster import format_devices
from ..plan import Plan
from .drafts import describe_schedule
from .durations import format_duration
from .figures import PlanFigures
from .formats import format_count, format_gib

NOTICEABLE = 0.01  # the share of a step below which a difference is not reported
BOUNDS = {
    "cache size": "the size of the KV cache",
    "cache bandwidth": "the bandwidth that reads the KV cache",
    "longest sample": "its longest sample",
    "weights": "the fixed cost of each token, such as reading the weights",
    "arithmetic": "arithmetic",
    "tools": "waiting for tools or the environment",
}
_BASES = {
    "fitted": "constants that are fitted to published measurements",
    "datasheet": "datasheet figures that no run has checked",
    "measured": "constants that were measured on this cluster",
    "assumed": "assumed constants, which `rlhf-ray profile` would measure",
}
_DEGREES = {
    "dp": "the samples",
    "tp": "each layer",
    "pp": "the list of layers",
    "cp": "each sequence",
    "ep": "the experts",
    "vpp": "each stage's layers",
}


def describe_outlook(plan: Plan, figures: PlanFigures) -> list[str]:
    """How long the run takes, how far to trust that, and what to beware of."""
    cluster = plan.cluster
    if figures.steps:
        duration = format_duration(figures.steps * plan.step_seconds)
        sentences = [f"The run of {format_count(figures.steps, 'step')} takes {duration}."]
    else:
        sentences = [f"A run of 1,000 steps would take {format_duration(1000 * plan.step_seconds)}."]
    fastest, slowest = figures.step_seconds_range
    sentences.append(f"All times are simulated, with {_BASES[cluster.hardware.origin]}.")
    sentences.append(f"A real step may take from {format_duration(fastest)} to {format_duration(slowest)}.")
    idle = cluster.size - len(plan.devices)
    if idle:
        sentences.append(f"The plan leaves {format_count(idle, 'device')} idle.")
    if plan.fits and not plan.keeps_headroom:
        free = 1 - max(plan.peak_memory_gib) / cluster.hardware.memory_gib
        sentences.append(
            f"It may run out of memory: it leaves {free:.1%} of a GPU free, which is less than cluster.headroom."
        )
    if cluster.hardware.lacks:
        lacks = ", ".join(cluster.hardware.lacks)
        sentences.append(f"It is priced without these fast paths, which the device lacks: {lacks}.")
    if figures.checkpoint_gib:
        sentences.append(f"A checkpoint takes {format_gib(figures.checkpoint_gib)} of disk space.")
    return sentences


def describe_workload(figures: PlanFigures) -> list[str]:
    work = figures.workload
    rows = format_count(work.rows, "row")
    sentences = [f"A step has {rows}, with {format_count(work.samples_per_row, 'sample')} of each."]
    if work.drawn_rows > work.rows:
        sentences.append(f"Dynamic sampling draws {work.drawn_rows:,} rows to find them.")
    responses = f"{work.response_tokens:,.0f}"
    if work.response_tokens < work.max_response_tokens - 0.5:
        responses += f" on average and at most {work.max_response_tokens:,}"
    sentences.append(f"Prompts have {work.prompt_tokens:,.0f} tokens, and responses have {responses}.")
    if work.turns:
        wait = format_duration(work.longest_wait_seconds or 0)
        sentences.append(
            f"An episode has {work.turns:.3g} turns, and the slowest waits {wait} for its tools."
        )
    share = f"{figures.mfu:.0%}" if figures.mfu >= 0.01 else "under 1%"
    sentences.append(
        f"That makes {figures.tokens_per_second:,.0f} tokens a second, at {share} of peak FLOPs."
    )
    sentences.append("If your lengths differ, give them under `workload` in the job.")
    return sentences


def compare_with_other_plans(plan: Plan) -> list[str]:
    sentences = []
    colocated = plan.colocated_step_seconds
    if colocated:
        sentences.append(
            f"This plan {_compare(plan, colocated)} the colocated plan ({format_duration(colocated)}), "
            "in which each model has one layout to generate and one for its other calls."
        )
        drafted = plan.colocated_drafted_step_seconds
        if drafted and drafted < (1 - NOTICEABLE) * colocated:
            sentences.append(
                f"It {_compare(plan, drafted)} the colocated plan with this job's drafter "
                f"({format_duration(drafted)})."
            )
    symmetric = plan.symmetric_step_seconds
    if symmetric:
        sentences.append(
            f"This plan {_compare(plan, symmetric)} the symmetric plan ({format_duration(symmetric)}), "
            "in which each model has one layout for all its calls."
        )
    elif plan.lower_bound_seconds:
        sentences.append(
            "No symmetric plan fits, in which each model would have one layout for all its calls."
        )
    if plan.lower_bound_seconds:
        sentences.append(_describe_lower_bound(plan))
    return sentences


def explain_degrees(plan: Plan) -> str:
    """What the words of the plan's layouts mean."""
    layouts = " ".join(str(placement.layout) for placement in plan.calls.values())
    used = {word.rstrip("0123456789") for word in layouts.split()}
    *others, last = [f"{split} ({degree})" for degree, split in _DEGREES.items() if degree in used]
    return f"A layout says into how many parts it splits {', '.join(others)} and {last}."


def describe_generation(plan: Plan) -> list[str]:
    """Drafts, tails and streaming."""
    sentences = []
    for name, schedule in plan.draft_schedules.items():
        if schedule:
            sentences.append(
                f"{name} guesses tokens ahead, by how many samples a replica is decoding: "
                f"{describe_schedule(schedule)}."
            )
        else:
            sentences.append(f"{name} has no drafts: they would not pay in this layout, or are pinned off.")
    tails = {name: placement for name, placement in plan.calls.items() if placement.tail_replicas}
    for name, placement in tails.items():
        kept = ", ".join(map(format_devices, placement.replica_devices(range(placement.tail_replicas))))
        sentences.append(
            f"The last {100 * placement.tail_share:g}% of {name}'s samples move to devices {kept}, "
            "which frees the others."
        )
    if plan.chunks > 1 and not tails:
        sentences.append(f"Responses stream to the calls after generation, in {plan.chunks} chunks.")
    return sentences


def describe_limits(plan: Plan) -> list[str]:
    """What a step waits for."""
    sentences = _describe_critical_path(plan)
    for name, bound in plan.generation_bounds.items():
        sentences.append(f"For {bound.share:.0%} of its decoding, {name} is bound by {BOUNDS[bound.name]}.")
    if max(task.end for task in plan.timeline) > (1 + NOTICEABLE) * plan.step_seconds:
        sentences.append(
            f"Steps overlap: the next starts at {format_duration(plan.step_seconds)}, so other steps may fill the gaps."
        )
    return sentences


def describe_memory(plan: Plan) -> list[str]:
    hardware = plan.cluster.hardware
    peak = max(plan.peak_memory_gib)
    held = format_gib(peak)
    if hardware.kind == "gpu":
        held += f" of its {format_gib(hardware.memory_gib)}"
    sentences = [f"Device {plan.peak_memory_gib.index(peak)} is the fullest, and holds {held} at its peak."]
    host = max(plan.host_memory_gib)
    if host:
        capacity = format_gib(hardware.host_memory_gib)
        sentences.append(f"The fullest node uses {format_gib(host)} of its {capacity} of host memory.")
    return sentences


def _compare(plan: Plan, other_seconds: float) -> str:
    """The words between "This plan" and the other's name."""
    speedup = other_seconds / plan.step_seconds
    if abs(speedup - 1) < NOTICEABLE:
        return "is as fast as"
    if speedup > 1:
        return f"is {speedup:.2f} times as fast as"
    return f"takes {1 / speedup:.2f} times as long as"


def _describe_lower_bound(plan: Plan) -> str:
    saving = 1 - plan.lower_bound_seconds / plan.step_seconds
    if saving < NOTICEABLE:
        return "No plan that the planner can choose is noticeably faster."
    bound = format_duration(plan.lower_bound_seconds)
    return f"No plan that the planner can choose takes under {bound}, so a better one would save at most {saving:.0%}."


def _describe_critical_path(plan: Plan) -> list[str]:
    """Without the tasks that are too short to notice."""
    seconds: dict[str, float] = {}
    for task in plan.timeline:
        seconds[task.name] = seconds.get(task.name, 0.0) + task.end - task.start
    path = [name for name in plan.critical_path if name in seconds]
    if not path:
        return []
    longest = max(path, key=seconds.__getitem__)
    shown = []
    for name in path:
        if name == longest or seconds[name] >= NOTICEABLE * plan.step_seconds:
            shown.append(_name_task(name))
    duration = format_duration(seconds[longest])
    share = seconds[longest] / plan.step_seconds
    return [
        f"The critical path is {' → '.join(shown)}.",
        f"Its longest task is {_name_task(longest)}, which takes {duration}, or {share:.0%} of a step.",
    ]


def _name_task(name: str) -> str:
    """A transfer's own name is its source and its target, with > between them."""
    _, arrow, target = name.partition(">")
    return f"the transfer to {target}" if arrow else name
