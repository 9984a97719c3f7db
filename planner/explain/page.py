"""A plan as one self-contained HTML page, and the timeline drawing that run reports use too."""

from collections.abc import Sequence
from math import floor, log10
from typing import Any

import networkx as nx
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from ..dataflow.graph import Dataflow
from ..hardware.cluster import format_devices
from ..plan import Plan, TimelineSpan
from .description import describe_plan
from .durations import format_duration
from .lanes import lane_name, timeline_lanes
from .options import PlanOption

PALETTE = ("#8ec5f0", "#9fd8a8", "#f5d27f", "#d3b3ec", "#f4a98c", "#8fdad5", "#f2b0cf", "#c9d687")
GREY = "#c3c8d0"
WIDTH = 1000  # of every drawing, in its own units
_CLOCK_TICKS = (15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200, 86400)  # in seconds


def template_environment(package: str, **names: object) -> Environment:
    """Those of a package. They escape what they print, and may use `names`."""
    found = Environment(
        loader=PackageLoader(package),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    found.globals |= {"span": format_devices, "duration": format_duration, **names}
    return found


_templates = template_environment("planner.explain")


def plan_page(
    plan: Plan, flow: Dataflow, steps: int | None = None, options: Sequence[PlanOption] = ()
) -> str:
    """All that `describe_plan` says, with its drawings."""
    return _templates.get_template("plan.html").render(
        cluster=plan.cluster,
        sections=describe_plan(plan, flow, steps, options),
        colours=_colours(list(plan.calls)),
        graph=_graph(plan, flow),
        timeline=timeline_svg(plan.timeline, list(plan.calls), bold=plan.critical_path),
    )


def timeline_svg(
    timeline: Sequence[TimelineSpan],
    calls: Sequence[str],
    *,
    seconds: float | None = None,
    bold: Sequence[str] = (),
) -> Markup:
    """An inline drawing with a lane per run of like devices, which needs no style sheet.

    Two drawings with the same `calls` and `seconds` have the same colours and scale.
    """
    end = seconds or max((task.end for task in timeline), default=0.0) or 1.0
    left, scale, colours = 80, (WIDTH - 110) / end, _colours(calls)
    lanes = timeline_lanes(timeline)
    devices = sum(len(lane) for lane, _ in lanes) or 1
    labels, bars, top = [], [], 6.0
    for lane, tasks in lanes:
        height = 24 + 100 * len(lane) / devices
        labels.append((top + height / 2, lane_name(lane, tasks, 12)))
        for task in tasks:
            width = (task.end - task.start) * scale
            box = {"x": left + task.start * scale, "y": top, "width": max(width, 1), "height": height - 3}
            look = {"colour": colours.get(task.name, GREY), "bold": task.name in bold}
            bars.append({"task": task, "labelled": width > 6.8 * len(task.name) + 4, **box, **look})
        top += height
    ticks = [(left + seconds * scale, text) for seconds, text in _choose_ticks(end)]
    template = _templates.get_template("timeline.svg")
    return Markup(template.render(width=WIDTH, bottom=top, labels=labels, bars=bars, ticks=ticks))


def _choose_ticks(end: float) -> list[tuple[float, str]]:
    """At most 11 round times from 0 to `end`, each in seconds and as text."""
    unit = 10.0 ** floor(log10(end / 4))
    distances: Sequence[float] = [unit * times for times in (1, 2, 5, 10)]
    if 100 < end <= 10 * _CLOCK_TICKS[-1]:
        distances = _CLOCK_TICKS
    distance = next(each for each in distances if end / each <= 10)
    ticks = []
    for index in range(int(end / distance) + 1):
        seconds = index * distance
        ticks.append((seconds, f"{seconds:g} s" if seconds < 60 else format_duration(seconds)))
    return ticks


def _colours(calls: Sequence[str]) -> dict[str, str]:
    return {name: PALETTE[index % len(PALETTE)] for index, name in enumerate(calls)}


def _graph(plan: Plan, flow: Dataflow) -> dict[str, Any]:
    """Calls in columns by depth, without the edges that a longer path implies.

    Most maps are bookkeeping, so only those that take time or lead straight to training are drawn.
    """
    direct = nx.transitive_reduction(flow.graph)
    feeders = {name for call in flow.placed if call.kind == "train" for name in direct.pred[call.name]}
    shown = [call.name for call in flow.calls if call.model or call.work.seconds or call.name in feeders]
    graph = nx.transitive_reduction(nx.transitive_closure_dag(flow.graph).subgraph(shown))
    columns = [sorted(names, key=shown.index) for names in nx.topological_generations(graph)]
    pitch, height = WIDTH / len(columns), 62 * max(map(len, columns))
    width = min(170, 0.8 * pitch)
    centres = {
        name: ((column + 0.5) * pitch, height / 2 + (row - (len(names) - 1) / 2) * 62)
        for column, names in enumerate(columns)
        for row, name in enumerate(names)
    }
    edges = []
    for source, target in sorted(graph.edges):
        (x0, y0), (x1, y1) = centres[source], centres[target]
        x0, x1, bend = x0 + width / 2, x1 - width / 2, (pitch - width) / 2
        path = f"M{x0:.0f},{y0:.0f} C{x0 + bend:.0f},{y0:.0f} {x1 - bend:.0f},{y1:.0f} {x1:.0f},{y1:.0f}"
        edges.append(path)
    nodes = [(name, x, y, plan.calls.get(name)) for name, (x, y) in centres.items()]
    return {"height": height, "node_width": width, "nodes": nodes, "edges": edges}
