"""A plan's description in the terminal."""

from collections.abc import Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.table import Table
from rich.text import Text

from ..dataflow.graph import Dataflow
from ..hardware.cluster import Cluster
from ..plan import Plan
from .description import describe_plan
from .durations import format_duration
from .lanes import lane_name, timeline_lanes
from .options import PlanOption

WIDTH = 100
COLOURS = ("cyan", "green", "yellow", "magenta", "blue", "red")
_WRAPPED_COLUMN = "Options"


def explain(
    plan: Plan, flow: Dataflow, steps: int | None = None, options: Sequence[PlanOption] = ()
) -> RenderableType:
    """All that `describe_plan` says. Of its drawings, the terminal has the timeline."""
    parts: list[RenderableType] = []
    for section in describe_plan(plan, flow, steps, options):
        if parts:
            parts.append("")
        parts.append(Text(section.title, style="bold"))
        if section.drawing == "timeline":
            parts.append(_Timeline(plan, flow))
        parts += map(Text, section.sentences)
        for table in section.tables:
            parts += ["", text_table(table.headers, table.rows)]
        if section.notes:
            parts += ["", *map(Text, section.notes)]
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
        run_seconds = plan.step_seconds * steps
        times = format_duration(plan.step_seconds), format_duration(run_seconds)
        device_hours = f"{run_seconds * cluster.size / 3600:,.1f}"
        note = "cheapest" if cluster == cheapest else ""
        cells.append((str(cluster.size), str(len(plan.devices)), *times, device_hours, note))
    unit = "GPU" if rows and rows[0][0].hardware.kind == "gpu" else "Device"
    return text_table((f">{unit}s", ">Used", ">Step", f">{steps:,} steps", f">{unit}-hours", ""), cells)


def format_seconds(seconds: float) -> str:
    """To the millisecond, for times that were measured."""
    return f"{seconds * 1000:.0f} ms" if seconds < 0.9995 else f"{seconds:.{2 if seconds < 10 else 1}f} s"


def text_table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> Table:
    """A header that starts with > is that of a right-aligned column."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        right = header.startswith(">")
        table.add_column(
            Text(header.lstrip(">")), justify="right" if right else "left", no_wrap=header != _WRAPPED_COLUMN
        )
    for row in rows:
        table.add_row(*map(Text, row))
    return table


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
    rows, keyed = [Text(f"{'Devices':<10}0 s{format_duration(end):>{columns - 3}}", style="bold")], {}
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
                bar, keyed[letter] = letter * width, task.name if task.devices else "work on no device"
            row.append("·" * (start - column), style="dim").append(bar, style=colours.get(task.name, ""))
            column = stop
        rows.append(row.append("·" * (columns - column), style="dim"))
    key = "  ".join(f"{letter} {name}" for letter, name in [*sorted(keyed.items()), ("·", "idle")])
    return Group(*rows, Text(f"{'':10}{key}", style="dim"))
