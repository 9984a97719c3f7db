"""All that is said of a plan. The terminal and the page each render this, and add no words but their drawings' keys."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal

from ..dataflow.graph import Dataflow
from ..hardware.cluster import format_devices
from ..plan import Plan
from . import sentences
from .durations import format_duration
from .figures import plan_figures
from .formats import format_gib, format_options
from .options import PlanOption, describe_change, describe_no_gain, find_reasons, shortens_step


@dataclass(frozen=True)
class PlanTable:
    """Rows of text. A header that starts with > is that of a right-aligned column."""

    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    shares: Sequence[float] = ()  # of each row, from 0 to 1, for a gauge


@dataclass(frozen=True)
class PlanSection:
    """Its parts are shown in this order."""

    title: str
    drawing: Literal["graph", "timeline"] | None = None
    sentences: Sequence[str] = ()
    tables: Sequence[PlanTable] = ()
    notes: Sequence[str] = ()  # on its tables


def describe_plan(
    plan: Plan, flow: Dataflow, steps: int | None = None, options: Sequence[PlanOption] = ()
) -> list[PlanSection]:
    """The first section's title is the headline. `steps` are those of the run, if they are known."""
    figures = plan_figures(plan, flow, steps)
    headline = f"A step takes {format_duration(plan.step_seconds)} on {plan.cluster}."
    sections = [
        PlanSection(headline, sentences=sentences.describe_outlook(plan, figures)),
        PlanSection("What it assumes", sentences=sentences.describe_workload(figures)),
    ]
    comparisons = sentences.compare_with_other_plans(plan)
    if comparisons:
        sections.append(PlanSection("Against other plans", sentences=comparisons))
    sections.append(_describe_calls(plan))
    sections.append(PlanSection("One step, by device", "timeline", sentences.describe_limits(plan)))
    if plan.transfers:
        sections.append(_describe_transfers(plan))
    if options:
        sections += _describe_options(plan, flow, options)
    sections.append(_describe_memory(plan))
    return sections


def _describe_calls(plan: Plan) -> PlanSection:
    rows = []
    for name, placement in plan.calls.items():
        devices = format_devices(placement.devices)
        duration = format_duration(plan.call_seconds[name])
        rows.append((name, devices, str(placement.layout), format_options(placement), duration))
    return PlanSection(
        title="Where each call runs",
        drawing="graph",
        tables=[PlanTable(("Call", "Devices", "Layout", "Options", ">Time"), rows)],
        notes=[sentences.explain_degrees(plan), *sentences.describe_generation(plan)],
    )


def _describe_transfers(plan: Plan) -> PlanSection:
    rows = []
    for transfer in plan.transfers:
        size = format_gib(transfer.bytes / 2**30)
        rows.append(
            (transfer.model, transfer.source, transfer.target, size, format_duration(transfer.seconds))
        )
    table = PlanTable(("Model", "From", "To", ">Moved", ">Time"), rows)
    return PlanSection("Transfers of weights in each step", tables=[table])


def _describe_options(plan: Plan, flow: Dataflow, options: Sequence[PlanOption]) -> list[PlanSection]:
    faster = [option for option in options if shortens_step(plan, option)]
    others = [option for option in options if not shortens_step(plan, option)]
    sections = []
    if faster:
        sections.append(_describe_faster_options(plan, faster))
    if others:
        sections.append(_describe_other_options(plan, flow, others))
    caveat = "Every option was planned by a shorter search, which may miss a few percent."
    sections[-1] = replace(sections[-1], notes=[*sections[-1].notes, caveat])
    return sections


def _describe_faster_options(plan: Plan, options: Sequence[PlanOption]) -> PlanSection:
    """The fastest comes first."""
    rows = []
    for option in sorted(options, key=lambda option: option.seconds):
        lines = "\n  and ".join(option.lines)
        rows.append((lines, format_duration(option.seconds), describe_change(plan, option)))
    return PlanSection(
        title="Options that would shorten the step",
        sentences=["These may change the result of training, so the planner never turns them on."],
        tables=[PlanTable(("Add to the job", ">Step", ">Change"), rows)],
    )


def _describe_other_options(plan: Plan, flow: Dataflow, options: Sequence[PlanOption]) -> PlanSection:
    """Options often share a reason, so each reason is a numbered note."""
    effects = []
    numbers: dict[str, int] = {}  # by reason, of its note
    for option in options:
        marks = []
        for reason in find_reasons(plan, flow, option):
            marks.append(numbers.setdefault(reason, len(numbers) + 1))
        effect = describe_no_gain(plan, option)
        if marks:
            effect += f" ({', '.join(map(str, sorted(marks)))})"
        effects.append(f"{effect}.")
    return PlanSection(
        title="Options that would not shorten the step",
        sentences=effects,
        notes=[f"({number}) {reason}" for reason, number in numbers.items()],
    )


def _describe_memory(plan: Plan) -> PlanSection:
    rows = []
    for name, gib in sorted(plan.fullest_device_gib.items(), key=lambda item: -item[1]):
        rows.append((name, format_gib(gib)))
    tables = [PlanTable(("On the fullest device", ">Memory"), rows)]
    peaks = _tabulate_peaks(plan)
    if len(peaks.rows) > 1:
        tables.append(peaks)
    return PlanSection("Memory", sentences=sentences.describe_memory(plan), tables=tables)


def _tabulate_peaks(plan: Plan) -> PlanTable:
    """One row for each run of devices that hold about as much."""
    rows = []
    shares = []
    for _, run in groupby(enumerate(plan.peak_memory_gib), key=lambda device: f"{device[1]:.2g}"):
        peaks = dict(run)
        gib = max(peaks.values())
        rows.append((format_devices(range(min(peaks), max(peaks) + 1)), format_gib(gib)))
        shares.append(gib / plan.cluster.hardware.memory_gib)
    return PlanTable(("Devices", ">Peak"), rows, shares)
