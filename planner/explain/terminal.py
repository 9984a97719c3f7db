"""Plans, explained in the terminal."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from rich import box
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.table import Table
from rich.text import Text

from ..dataflow.graph import Dataflow
from ..geometry.layout import Placement
from ..hardware.cluster import Cluster, format_devices
from ..plan import Plan, TimelineSpan
from .drafts import describe_schedule
from .figures import PlanFigures, plan_figures

WIDTH = 100
COLOURS = ("cyan", "green", "yellow", "magenta", "blue", "red")
BOUNDS = {
    "cache size": "the size of the KV cache",
    "cache bandwidth": "the bandwidth that reads the KV cache",
    "longest sample": "its longest sample",
    "weights": "the fixed cost of each token, such as reading the weights",
    "arithmetic": "arithmetic",
    "tools": "waiting for tools or the environment",
}
BASIS = {
    "fitted": "constants fitted to published measurements",
    "datasheet": "datasheet figures, not checked against any run",
    "measured": "constants measured on this cluster",
    "assumed": "assumed constants; `rlhf-ray profile` measures them",
}


def explain(plan: Plan, flow: Dataflow, steps: int | None = None) -> RenderableType:
    parts: list[RenderableType] = [
        Text(line, style="" if n else "bold") for n, line in enumerate(summary_lines(plan))
    ]
    parts += ["", *map(Text, figure_lines(plan_figures(plan, flow, steps)))]
    rows = [
        (
            name,
            format_devices(at.devices),
            str(at.layout),
            format_options(at),
            format_seconds(plan.call_seconds[name]),
        )
        for name, at in plan.calls.items()
    ]
    parts += [
        "",
        text_table(("Call", "Devices", "Layout", "Options", ">Time"), rows),
        "",
        _Timeline(plan, flow),
    ]
    parts += ["", *map(Text, critical_path(plan))]
    if plan.transfers:
        moves = [
            (t.model, t.source, t.target, format_gib(t.bytes / 2**30), format_seconds(t.seconds))
            for t in plan.transfers
        ]
        parts += ["", text_table(("Transfer of", "From", "To", ">Moved", ">Time"), moves)]
    parts += ["", text_table((memory_title(plan), ">Memory"), memory_rows(plan))]
    return Group(*parts)


def explain_sweep(rows: Sequence[tuple[Cluster, Plan | None]], steps: int = 1000) -> RenderableType:
    """The rows of `search.sweep`, priced for a run of `steps`."""
    cells: list[tuple[str, ...]] = []
    fitting = [(cluster.size * plan.step_seconds, cluster) for cluster, plan in rows if plan]
    cheapest = min(fitting, key=lambda row: row[0])[1] if fitting else None
    for cluster, plan in rows:
        if plan is None:
            cells.append((str(cluster.size), "", "", "", "", "nothing fits"))
            continue
        hours = plan.step_seconds * steps / 3600
        note = "cheapest" if cluster == cheapest else ""
        figures = format_seconds(plan.step_seconds), f"{hours:,.1f}", f"{hours * cluster.size:,.1f}"
        cells.append((str(cluster.size), str(len(plan.devices)), *figures, note))
    unit = "GPU" if rows and rows[0][0].hardware.kind == "gpu" else "Device"
    return text_table(
        (f">{unit}s", ">Used", ">Step", f">Hours, {steps:,} steps", f">{unit}-hours", ""), cells
    )


def explain_options(plan: Plan, options: Sequence[tuple[str, float]]) -> RenderableType:
    """Each is the lines to add to the job, and the seconds of a step with them."""
    gains = [plan.step_seconds / seconds for _, seconds in options]
    rows = [
        (lines, format_seconds(seconds), f"{gain:.2f}x" if gain > 1.01 else "none")
        for (lines, seconds), gain in zip(options, gains, strict=True)
    ]
    return Group("", text_table(("Add to the job (may change the result)", ">Step", ">Gain"), rows))


def summary_lines(plan: Plan) -> list[str]:
    seconds, cluster = plan.step_seconds, plan.cluster
    idle = cluster.size - len(plan.devices)
    left_idle = f", {idle} left idle" if idle else ""
    lines = [f"{format_seconds(seconds)} a step on {cluster}{left_idle}"]
    if symmetric := plan.symmetric_step_seconds:
        lines.append(
            f"{symmetric / seconds:.2f}x as fast as the symmetric plan ({format_seconds(symmetric)})."
        )
    elif plan.lower_bound_seconds:
        lines.append("No symmetric plan fits.")
    if colocated := plan.colocated_step_seconds:
        line = f"{colocated / seconds:.2f}x as fast as the colocated plan ({format_seconds(colocated)})"
        drafted = plan.colocated_drafted_step_seconds
        if drafted and drafted < 0.995 * colocated:
            line += f", or {drafted / seconds:.2f}x if that had this drafter too ({format_seconds(drafted)})"
        lines.append(f"{line}.")
    for name, schedule in plan.draft_schedules.items():
        if schedule:
            lines.append(f"{name} has {describe_schedule(schedule)}.")
        else:
            lines.append(f"{name} has no drafts: they would not pay in this layout, or are pinned off.")
    for name, limit in plan.generation_bounds.items():
        lines.append(f"{name} is bound by {BOUNDS[limit.name]}: {limit.share:.0%} of its decoding.")
    tails = {name: at for name, at in plan.calls.items() if at.tail_replicas}
    for name, at in tails.items():
        kept = ", ".join(map(format_devices, at.replica_devices(range(at.tail_replicas))))
        lines.append(
            f"The last {100 * at.tail_share:g}% of {name}'s samples move to devices {kept}, which frees the others."
        )
    if plan.chunks > 1 and not tails:
        lines.append(f"Responses stream to the calls after generation, in {plan.chunks} chunks.")
    if bound := plan.lower_bound_seconds:
        lines.append(
            f"Lower bound {format_seconds(bound)}: no plan can save more than {1 - bound / seconds:.0%}."
        )
    if plan.fits and not plan.keeps_headroom:
        free = 1 - max(plan.peak_memory_gib) / cluster.hardware.memory_gib
        lines.append(f"It may run out of memory: it leaves {free:.1%} of a GPU free, under cluster.headroom.")
    if lacks := cluster.hardware.lacks:
        lines.append(f"Priced without these fast paths, which the device lacks: {', '.join(lacks)}.")
    return [*lines, f"Simulated, with {BASIS[cluster.hardware.origin]}."]


def figure_lines(figures: PlanFigures) -> list[str]:
    work, (fast, slow) = figures.workload, figures.step_seconds_range
    responses = f"{work.response_tokens:,.0f}"
    if work.response_tokens < work.max_response_tokens - 0.5:
        responses += f" on average, and at most {work.max_response_tokens:,}"
    lines = [
        f"Assumed (see `workload`): {work.rows:,} rows x {work.samples_per_row}, prompts of {work.prompt_tokens:,.0f} "
        f"tokens, responses of {responses}."
    ]
    if work.drawn_rows > work.rows:
        lines.append(f"Dynamic sampling draws {work.drawn_rows:,} rows to find them.")
    if work.turns:
        waits = format_seconds(work.longest_wait_seconds or 0)
        lines.append(f"An episode has {work.turns:.3g} turns, and the slowest waits {waits} for its tools.")
    hours = (
        f"{figures.hours:,.{2 if figures.hours < 10 else 0}f} hours for {figures.steps:,} steps"
        if figures.hours
        else ""
    )
    if not hours:
        hours = f"{(fast * slow) ** 0.5 / 3.6:,.1f} hours for each 1,000 steps"
    lines.append(
        f"{figures.tokens_per_second:,.0f} tokens a second, {figures.mfu:.0%} of peak FLOPs, {hours}."
    )
    saved = f" A checkpoint takes {format_gib(figures.checkpoint_gib)}." if figures.checkpoint_gib else ""
    return [*lines, f"A real step may take from {format_seconds(fast)} to {format_seconds(slow)}.{saved}"]


def lane_name(devices: range, tasks: Sequence[TimelineSpan], width: int) -> str:
    """A map runs in the driver, so its lane has its own name."""
    name = format_devices(devices) if devices else tasks[0].name
    return name if len(name) <= width else f"{name[: width - 1]}…"


def critical_path(plan: Plan) -> list[str]:
    """Without the tasks that take under a hundredth of the step."""
    seconds: dict[str, float] = {}
    for task in plan.timeline:
        seconds[task.name] = seconds.get(task.name, 0.0) + task.end - task.start
    path = [name for name in plan.critical_path if name in seconds]
    if not path:
        return []
    limit = max(path, key=seconds.__getitem__)
    shown = [name for name in path if name == limit or seconds[name] >= plan.step_seconds / 100]
    share = seconds[limit] / plan.step_seconds
    return [
        f"Critical path: {' → '.join(shown)}.",
        f"Limited by {limit}: {format_seconds(seconds[limit])}, {share:.0%} of a step.",
    ]


def format_options(at: Placement) -> str:
    words = {
        f"{_count(at.micro_batch_tokens)} tokens/pass": True,
        f"KV cache {_count(at.kv_cache_tokens or 0)}": at.kv_cache_tokens,
        f"zero {at.zero}": at.zero,
        "deferred reduction": at.defer_reduction,
        "recompute": at.recompute,
        "seq. parallel": at.sequence_parallel,
        "offload": at.offload,
        "dealt in advance": not at.queue and at.layout.dp > 1,
    }
    return ", ".join(word for word, shown in words.items() if shown)


def memory_title(plan: Plan) -> str:
    return f"Fullest device ({plan.peak_memory_gib.index(max(plan.peak_memory_gib))}) at its peak"


def memory_rows(plan: Plan) -> list[tuple[str, str]]:
    hardware = plan.cluster.hardware
    rows = [
        (name, format_gib(gib))
        for name, gib in sorted(plan.fullest_device_gib.items(), key=lambda row: -row[1])
    ]
    total = f"total, of {format_gib(hardware.memory_gib)}" if hardware.kind == "gpu" else "total"
    rows.append((total, format_gib(max(plan.peak_memory_gib))))
    if host := max(plan.host_memory_gib):
        rows.append(
            (f"host memory of the fullest node, of {format_gib(hardware.host_memory_gib)}", format_gib(host))
        )
    return rows


def timeline_lanes(timeline: Sequence[TimelineSpan]) -> list[tuple[range, list[TimelineSpan]]]:
    """Runs of devices that do the same, each with its tasks. Then each map, in a lane with no devices."""
    tasks: dict[int, list[TimelineSpan]] = {}
    for task in timeline:
        for device in task.devices:
            tasks.setdefault(device, []).append(task)
    found = []
    for _, run in groupby(sorted(tasks), key=lambda device: [id(task) for task in tasks[device]]):
        devices = list(run)
        found.append((range(devices[0], devices[-1] + 1), tasks[devices[0]]))
    end = max((task.end for task in timeline), default=0.0)
    maps = [task for task in timeline if not task.devices and task.end - task.start > end / 100]
    return found + [(range(0), [task]) for task in maps]


def format_seconds(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 0.9995 else f"{seconds:.{2 if seconds < 10 else 1}f} s"


def format_gib(gib: float) -> str:
    return f"{gib:,.1f} GiB" if gib >= 1 else f"{gib * 1024:.1f} MiB"


@dataclass(frozen=True)
class _Timeline:
    """Drawn as wide as the terminal, up to WIDTH."""

    plan: Plan
    flow: Dataflow

    def __rich_console__(self, console: Console, given: ConsoleOptions) -> RenderResult:
        yield _timeline(self.plan, self.flow, max(20, min(WIDTH, given.max_width) - 10))


def _timeline(plan: Plan, flow: Dataflow, columns: int) -> RenderableType:
    """A bar bears its call's name where that fits, and otherwise a letter from the key."""
    end = max(task.end for task in plan.timeline)
    letters = {call.name: chr(ord("A") + index % 26) for index, call in enumerate(flow.placed)}
    colours = {name: COLOURS[index % len(COLOURS)] for index, name in enumerate(letters)}
    rows, keyed = [Text(f"{'Devices':<10}0{format_seconds(end):>{columns - 1}}", style="bold")], {}
    for devices, tasks in timeline_lanes(plan.timeline):
        row, column = Text(f"{lane_name(devices, tasks, 9):<10}"), 0
        for task in tasks:
            start, stop = max(column, round(task.start / end * columns)), round(task.end / end * columns)
            width = stop - start
            if width <= 0:
                continue
            if task.devices and task.name not in letters:
                bar = "~" * width
                keyed["~"] = "transfer"
            elif width >= len(task.name) + 2:
                bar = f"[{task.name:=^{width - 2}}]"
            else:
                letter = letters.get(task.name, "*")
                bar, keyed[letter] = letter * width, task.name if task.devices else "map"
            row.append("·" * (start - column), style="dim").append(bar, style=colours.get(task.name, ""))
            column = stop
        rows.append(row.append("·" * (columns - column), style="dim"))
    key = "  ".join(f"{letter} {name}" for letter, name in [*sorted(keyed.items()), ("·", "idle")])
    if end > 1.01 * plan.step_seconds:
        key += f"\n{'':10}The next step starts at {format_seconds(plan.step_seconds)}, while this one ends."
    return Group(*rows, Text(f"{'':10}{key}", style="dim"))


def _count(tokens: int) -> str:
    """In units of 1,024, where that loses little."""
    return f"{tokens / 1024:.0f}k" if tokens % 1024 == 0 or tokens > 1e5 else str(tokens)


def text_table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> Table:
    """A header that starts with > is that of a right-aligned column."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        right = header.startswith(">")
        table.add_column(
            Text(header.lstrip(">")), justify="right" if right else "left", no_wrap=header != "Options"
        )
    for row in rows:
        table.add_row(*map(Text, row))
    return table
