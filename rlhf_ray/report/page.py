"""Puts the page together. A live or failed run lacks some files, and the page then lacks their parts."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import yaml

from planner.explain.page import PALETTE, template_environment, timeline_svg
from planner.explain.terminal import format_seconds
from planner.plan import Plan, TimelineSpan

from ..settings.secrets import shown_settings
from ..util.trees import flatten
from . import curves, timing
from .curves import Series, number
from .samples import read_samples

Loaded = TypeVar("Loaded")

_templates = template_environment("rlhf_ray.report", number=number, curves=curves)


def report_page(run: Path) -> str:
    problems: list[str] = []

    def read(name: str, reader: Callable[[Path], Loaded]) -> Loaded | None:
        try:
            return reader(run / name) if (run / name).exists() else None
        except (OSError, ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError):
            problems.append(f"{name} cannot be read, so its part is missing.")
            return None

    series = read("metrics.jsonl", curves.read_series) or {}
    job, plan = read("job.yaml", _read_job) or {}, read("plan.json", Plan.load)
    seconds = _steps_under(plan, series)
    trace = timing.recent(read("trace.json", timing.read_trace) or {}, set(seconds[:, 0]))
    samples = {"Samples": read("samples", read_samples), "Held-out samples": read("eval", read_samples)}
    events = read("events.jsonl", curves.read_events) or []
    main, other, constant = curves.charts(series, events)
    return _templates.get_template("report.html").render(
        name=run.resolve().name,
        about=[*job.get("about", []), *([str(plan.cluster)] if plan else [])],
        problems=problems,
        tiles=_tiles(series, job.get("steps"), seconds, plan),
        main=main,
        other=other,
        constant=constant,
        sample_parts=samples,
        events=events,
        plan=plan,
        job_text=job.get("text"),
        **_timelines(plan, trace),
    )


def comparison_page(runs: Sequence[Path]) -> str:
    """Their curves on the same axes, and the keys in which their jobs differ."""
    events = [
        event
        for run in runs
        if (run / "events.jsonl").exists()
        for event in curves.read_events(run / "events.jsonl")
    ]
    main, other = curves.compared_charts([curves.read_series(run / "metrics.jsonl") for run in runs], events)
    names = [run.resolve().name for run in runs]
    return _templates.get_template("compare.html").render(
        names=names if len(set(names)) == len(names) else list(map(str, runs)),
        differences=_differences(runs),
        main=main,
        other=other,
        events=events,
    )


def _differences(runs: Sequence[Path]) -> dict[str, list[Any]]:
    """By key, each run's value as it may be shown."""
    jobs = []
    shown = []
    for run in runs:
        try:
            settings = dict(yaml.safe_load((run / "job.yaml").read_bytes()))
        except (OSError, ValueError, TypeError, yaml.YAMLError):
            settings = {}
        jobs.append(dict(flatten(settings)))
        shown.append(dict(flatten(shown_settings(settings))))
    found = {}
    for key in dict.fromkeys(key for job in jobs for key in job if key != "output"):
        values = [job.get(key, "") for job in jobs]
        if values.count(values[0]) < len(values):
            found[key] = [job.get(key, "") for job in shown]
    return found


def _read_job(path: Path) -> dict[str, Any]:
    """From here on the job's secrets are known, and so are kept out of the samples too."""
    job = shown_settings(yaml.safe_load(path.read_bytes()))
    text = yaml.safe_dump(job, sort_keys=False, allow_unicode=True)
    paths = [model["path"] for model in job["models"].values() if model.get("path")]
    return {"text": text, "steps": job.get("steps"), "about": [job["algorithm"]["name"], *paths[:1]]}


def _steps_under(plan: Plan | None, series: Mapping[str, Series]) -> Series:
    """`step_seconds` of the steps that ran under this plan: a resume or a lost node may have changed it."""
    measured, predicted = (
        series.get(key, np.empty((0, 2))) for key in ("step_seconds", "predicted_step_seconds")
    )
    if plan is None:
        return measured
    return measured[np.isin(measured[:, 0], predicted[np.isclose(predicted[:, 1], plan.step_seconds), 0])]


def _tiles(
    series: Mapping[str, Series], steps: int | None, seconds: Series, plan: Plan | None
) -> list[tuple[str, str, str]]:
    """A title, a figure and a remark each."""
    last = int(max((points[-1, 0] for points in series.values()), default=0))
    spent = series["step_seconds"][:, 1].sum() if "step_seconds" in series else 0.0
    done = f"{last:,} of {steps:,}" if isinstance(steps, int) else f"{last:,}"
    tiles = [("steps", done, f"in {_long_duration(spent)}" if spent else "none has ended")]
    for name in ("reward" if "reward" in series else "loss", "eval_reward", "eval_loss", "eval_accuracy"):
        if name in series:
            (step, first), (_, latest) = series[name][[0, -1]]
            tiles.append((name, number(latest), f"from {number(first)} at step {step:.0f}"))
    if len(seconds):
        predicted = f"predicted {format_seconds(plan.step_seconds)}" if plan else ""
        # Not the median: with a lag on shared devices, long and short steps alternate. The first step warms up.
        steady = seconds[1:] if len(seconds) > 1 else seconds
        tiles.append(("mean step", format_seconds(float(steady[:, 1].mean())), predicted))
    return tiles


def _long_duration(seconds: float) -> str:
    if seconds >= 5400:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 60:.1f} min" if seconds >= 90 else format_seconds(seconds)


def _timelines(plan: Plan | None, trace: Mapping[int, list[TimelineSpan]]) -> dict[str, Any]:
    """Both drawings have one scale, and the same colours."""
    step, seconds = timing.typical_step(trace) if trace else None, timing.median_task_seconds(trace)
    predicted, measured = plan.timeline if plan else (), [] if step is None else timing.timeline(trace[step])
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
