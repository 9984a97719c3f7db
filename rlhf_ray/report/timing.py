"""What trace.json measured, in the terms of a plan."""

import json
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from planner.explain.durations import format_duration
from planner.explain.page import PALETTE, timeline_svg
from planner.explain.terminal import format_seconds
from planner.plan import Plan, TimelineSpan

from ..driver.events import TaskEvent, task_seconds
from .metrics import Series

RECENT_STEPS = 20
MAX_LANES = 8  # with more devices than this, a task is one bar from its first rank's start to its last's end


def read_trace(path: Path) -> dict[int, list[TimelineSpan]]:
    """By step, a span for each task on each device. A map on the driver has no device."""
    steps = defaultdict(list)
    for event in json.loads(path.read_bytes())["traceEvents"]:
        if event["ph"] == "X" and "step" in event.get("args", ()):
            devices, start = () if event["pid"] else (event["tid"],), event["ts"] / 1e6
            steps[event["args"]["step"]].append(
                TimelineSpan(event["name"], devices, start, start + event["dur"] / 1e6)
            )
    return steps


def recent(
    trace: Mapping[int, list[TimelineSpan]], planned: Collection[int]
) -> dict[int, list[TimelineSpan]]:
    """The latest steps, of those that ran under the plan in force if there are any."""
    steps = [step for step in sorted(trace) if step in planned] or sorted(trace)
    return {step: trace[step] for step in steps[-RECENT_STEPS:]}


def typical_step(trace: Mapping[int, list[TimelineSpan]]) -> int:
    """The one of median length."""
    lengths = {step: max(s.end for s in spans) - min(s.start for s in spans) for step, spans in trace.items()}
    return sorted(lengths, key=lengths.__getitem__)[(len(lengths) - 1) // 2]


def timeline(spans: Sequence[TimelineSpan]) -> list[TimelineSpan]:
    """One step's spans, from its own start."""
    origin = min(span.start for span in spans)
    apart = len({span.devices for span in spans if span.devices}) <= MAX_LANES
    bars = defaultdict(list)
    for number, span in enumerate(sorted(spans, key=lambda span: span.start)):
        bars[span.name, number if apart and span.devices else None].append(span)
    return [
        TimelineSpan(
            name,
            tuple(sorted({device for span in own for device in span.devices})),
            own[0].start - origin,
            max(span.end for span in own) - origin,
        )
        for (name, _), own in bars.items()
    ]


def median_task_seconds(trace: Mapping[int, list[TimelineSpan]]) -> dict[str, float]:
    """For each task on devices, the median over steps of the time that its slowest device took."""
    slowest: dict[str, list[float]] = defaultdict(list)
    for step, spans in trace.items():
        events = [
            TaskEvent(span.name, step, device, span.start, span.end)
            for span in spans
            for device in span.devices
        ]
        for name, seconds in task_seconds(events).items():
            slowest[name].append(seconds)
    return {name: median(seconds) for name, seconds in slowest.items()}


def format_time(seconds: float) -> str:
    """To the millisecond if it is short, since it was measured, and else in hours and minutes."""
    return format_seconds(seconds) if seconds < 60 else format_duration(seconds)


def steps_under_plan(plan: Plan | None, series: Mapping[str, Series]) -> Series:
    """`step_seconds` of the steps that ran under this plan: a resume or a lost node may have changed it."""
    measured = series.get("step_seconds", np.empty((0, 2)))
    if plan is None:
        return measured
    predicted = series.get("predicted_step_seconds", np.empty((0, 2)))
    planned_steps = predicted[np.isclose(predicted[:, 1], plan.step_seconds), 0]
    return measured[np.isin(measured[:, 0], planned_steps)]


def draw_timelines(plan: Plan | None, trace: Mapping[int, list[TimelineSpan]]) -> dict[str, Any]:
    """The predicted step and a typical measured one. Both drawings have one scale, and the same colours."""
    step = typical_step(trace) if trace else None
    seconds = median_task_seconds(trace)
    predicted = plan.timeline if plan else ()
    measured = [] if step is None else timeline(trace[step])
    calls = list(plan.calls if plan else seconds)
    end = max((task.end for task in (*predicted, *measured)), default=0.0)
    return {
        "predicted": timeline_svg(predicted, calls, seconds=end) if predicted else None,
        "measured": timeline_svg(measured, calls, seconds=end) if measured else None,
        "typical_step": step,
        "traced_steps": len(trace),
        "call_seconds": seconds,
        "colours": {name: PALETTE[index % len(PALETTE)] for index, name in enumerate(calls)},
    }
