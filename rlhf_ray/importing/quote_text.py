"""A quote, for the terminal."""

import shlex
from pathlib import Path

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from planner.explain.durations import format_duration
from planner.explain.figures import ERROR_FACTORS, plan_figures
from planner.plan import Plan

from .project import ImportedProject
from .quote import Quote

ASSUMED_STEPS = 100
MEMORY_ERROR = 0.15  # of a peer's peak, either way. It is a guess, since peers hold memory in their own ways.


def describe_quote(quote: Quote, project: ImportedProject, job_file: Path) -> RenderableType:
    peer = project.draft.settings.table.name
    factor = ERROR_FACTORS[quote.job.cluster.hardware.origin]
    parts: list[RenderableType] = [
        Text(f"A quote for {quote.job.cluster}", style="bold"),
        Text(
            f"Every figure is simulated. A real step may be {factor:g} times as fast or as slow, which is the range "
            f"in brackets. {peer}'s rows are priced by our estimator too, without running {peer}."
        ),
        _tabulate(quote, peer, factor),
        *map(Text, _list_findings(quote, project, peer)),
    ]
    if quote.tuned:
        parts += [
            Text(f"\nIf you stay with {peer}, this is the better layout:"),
            *map(_as_line, quote.tuned_keys),
        ]
    parts += [Text(""), *map(Text, _list_assumptions(quote))]
    command = shlex.join(["rlhf-ray", "plan", str(job_file), *quote.job.overrides])
    return Group(*parts, Text("\nThis command explains our plan:"), _as_line(command))


def _as_line(text: str) -> Text:
    """It is never wrapped, so that it can be copied."""
    return Text(f"  {text}", no_wrap=True, overflow="ignore")


def _tabulate(quote: Quote, peer: str, factor: float) -> Table:
    steps = quote.job.steps or ASSUMED_STEPS
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column("Simulated")
    for title in ("GPUs", "Fullest", "A step", f"{steps:,} steps" if steps > 1 else "1 step"):
        table.add_column(title, justify="right")
    rows = {f"Your {peer} layout": quote.own, f"Better {peer} layout": quote.tuned, "Our plan": quote.ours}
    if quote.fewest is not quote.ours:
        rows["Our plan, fewest GPUs"] = quote.fewest
    for name, plan in rows.items():
        if plan is None:
            continue
        times = ["does not fit", ""]
        if _may_fit(plan):
            times = [_format_range(plan.step_seconds * count, factor) for count in (1, steps)]
        table.add_row(name, str(plan.cluster.size), f"{max(plan.peak_memory_gib):.0f} GiB", *times)
    return table


def _format_range(seconds: float, factor: float) -> str:
    return f"{format_duration(seconds)}\n({_round_duration(seconds / factor)} to {_round_duration(seconds * factor)})"


def _round_duration(seconds: float) -> str:
    """The end of a range needs only its largest unit."""
    if seconds >= 2 * 3600:
        return f"{round(seconds / 3600):,} h"
    return f"{round(seconds / 60)} min" if seconds >= 2 * 60 else f"{seconds:.{2 if seconds < 100 else 3}g} s"


def _list_findings(quote: Quote, project: ImportedProject, peer: str) -> list[str]:
    findings = [_judge_own_layout(quote, peer)]
    if project.layout_caveat:
        findings.append(project.layout_caveat)
    if project.layout.optimizer_on_host:
        findings.append(
            "Your optimizer runs on the CPU, whose time and memory are left out. Ours always runs on the GPU."
        )
    if quote.ours is None:
        findings.append(f"No plan of ours fits on {quote.job.cluster}.")
    elif quote.own and _may_fit(quote.own):
        findings.append(_compare_steps(quote.ours, quote.own))
    if quote.ours and quote.tuned and quote.tuned.step_seconds < 0.95 * quote.ours.step_seconds:
        findings.append(f"The better {peer} layout is faster than our plan.")
    if quote.fewest is None:
        findings.append("No cluster of such nodes fits the job.")
    else:
        size = quote.fewest.cluster.size
        findings.append(
            f"The fewest GPUs that fit the job are {size}." if size > 1 else "The job fits on one GPU."
        )
        if not quote.fewest.keeps_headroom:
            findings.append("That leaves almost no memory to spare, so take more if you can.")
    return findings


def _judge_own_layout(quote: Quote, peer: str) -> str:
    own = quote.own
    if own is None:
        return (
            f"Your {peer} layout has no price, since we cannot split the job in that way: {quote.own_problem}"
        )
    hardware = own.cluster.hardware
    host_gib = max(own.host_memory_gib)
    if host_gib > hardware.host_memory_gib:
        return (
            f"Your layout does not fit: a node needs about {host_gib:,.0f} GiB of host memory, and we take it to "
            f"have {hardware.host_memory_gib:,.0f}."
        )
    peak_gib = max(own.peak_memory_gib)
    verdict = "does not fit"
    if peak_gib * (1 + MEMORY_ERROR) <= hardware.memory_gib:
        verdict = "fits"
    elif _may_fit(own):
        verdict = "fits, but narrowly" if own.fits else "is at the limit, and may not fit"
    return (
        f"Your layout {verdict}: at these lengths its fullest GPU needs about {peak_gib:.0f} GiB "
        f"({peak_gib * (1 - MEMORY_ERROR):.0f} to {peak_gib * (1 + MEMORY_ERROR):.0f}), and has "
        f"{hardware.memory_gib:.0f}."
    )


def _may_fit(plan: Plan) -> bool:
    hardware = plan.cluster.hardware
    fits_devices = max(plan.peak_memory_gib) * (1 - MEMORY_ERROR) <= hardware.memory_gib
    return fits_devices and max(plan.host_memory_gib) <= hardware.host_memory_gib


def _compare_steps(ours: Plan, own: Plan) -> str:
    ratio = own.step_seconds / ours.step_seconds
    if ratio >= 1.05:
        return f"Our plan is {ratio:.1f} times as fast as your layout."
    if ratio <= 0.95:
        return f"Your layout is {1 / ratio:.1f} times as fast as our plan."
    return "Our plan is about as fast as your layout."


def _list_assumptions(quote: Quote) -> list[str]:
    plan = quote.ours or quote.fewest or quote.own
    assumptions = []
    if plan:
        workload = plan_figures(plan, quote.job.setup.dataflow, None).workload
        assumptions.append(
            f"It assumes prompts of {workload.prompt_tokens:,.0f} tokens, and responses of "
            f"{workload.response_tokens:,.0f}."
        )
    if not quote.job.setup.workload.new_tokens:
        assumptions.append(
            "Most responses end before that limit. For their mean length, give --response-tokens."
        )
    if quote.job.guesses_prompts:
        assumptions.append(
            "The prompts' length is a guess, since the rows or the tokenizer could not be read here. "
            "`rlhf-ray check` says why."
        )
    if not quote.job.steps:
        assumptions.append(f"The run's length is not known yet, so the time is for {ASSUMED_STEPS} steps.")
    if any(override.startswith("cluster.device") for override in quote.job.overrides):
        assumptions.append("This machine has no GPU, so the kind is a guess. For yours, give --device.")
    return assumptions
