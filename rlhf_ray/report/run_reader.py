"""What the page says of a run as a whole. Where a live or failed run lacks a file, the page lacks its part."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import yaml

from planner.plan import Plan

from ..settings.secrets import shown_settings
from . import timing
from .curves import Chart, ChartOrder, format_number, group_charts, order_charts
from .excerpt import spread_evenly
from .flags import ScoredLengths, find_flags
from .metrics import MetricsReader, Series, last_step, read_events
from .step_file import KEY_COLUMNS, KINDS, UNREADABLE, StepFile, list_steps, prompt_key

Loaded = TypeVar("Loaded")

# From which the flags learn what length earns
LENGTH_STEPS = 9
LENGTH_SAMPLES = 1024


class RunReader:
    """Reads a run folder, and never writes to it. `refresh` comes before any other call."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.charts: dict[str, Chart] = {}
        self.order = ChartOrder({}, {})
        self._metrics = MetricsReader(path / "metrics.jsonl")
        self._flags: list[dict[str, Any]] = []
        self._job: dict[str, Any] = {}
        self._plan: Plan | None = None
        self._unreadable: set[str] = set()

    def refresh(self) -> None:
        """Takes in what the run has written since, and learns the secrets to keep out of its samples."""
        self._job = self._read_file("job.yaml", _read_job) or {}
        self._plan = self._read_file("plan.json", Plan.load)
        if not self._read_file("metrics.jsonl", lambda _: self._metrics.read_new_lines()):
            return
        flags = find_flags(self._metrics.series, self._read_lengths)
        self._flags = [asdict(flag) for flag in flags]
        self.charts = group_charts(self._metrics.series)
        self.order = order_charts(self.charts, [name for flag in flags for name in flag.metrics])

    def read_overview(self) -> dict[str, Any]:
        """The parts that the page's scripts draw, and draw again as a live run goes on."""
        series = self._metrics.series
        return {
            "tiles": _make_tiles(series, self._job.get("steps"), self._plan),
            "flags": self._flags,
            "sections": list(self.order.sections.items()),
            "unchanged": self.order.unchanged,
            "events": self._read_file("events.jsonl", read_events) or [],
            "lastStep": last_step(series),
            "steps": {kind: list(list_steps(self.path / kind)) for kind in KINDS},
        }

    def read_fixed_parts(self) -> dict[str, Any]:
        """The parts that the template draws."""
        seconds = timing.steps_under_plan(self._plan, self._metrics.series)
        trace = timing.recent(self._read_file("trace.json", timing.read_trace) or {}, set(seconds[:, 0]))
        about = list(self._job.get("about", []))
        if self._plan:
            about.append(str(self._plan.cluster))
        return {
            "name": self.path.resolve().name,
            "about": about,
            "unreadable": sorted(self._unreadable),
            "plan": self._plan,
            "job_text": self._job.get("text"),
            **timing.draw_timelines(self._plan, trace),
        }

    def _read_file(self, name: str, reader: Callable[[Path], Loaded]) -> Loaded | None:
        self._unreadable.discard(name)
        if not (self.path / name).exists():
            return None
        try:
            return reader(self.path / name)
        except (OSError, ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError):
            self._unreadable.add(name)
            return None

    def _read_lengths(self) -> list[ScoredLengths]:
        names = list_steps(self.path / "samples")
        steps = []
        for step in islice(spread_evenly(list(names)), LENGTH_STEPS):
            with suppress(*UNREADABLE), StepFile(self.path / "samples" / names[step]) as file:
                steps.append(_read_scored_lengths(file, step))
        return steps


def _read_scored_lengths(file: StepFile, step: int) -> ScoredLengths:
    prompts = []
    lengths = []
    rewards = []
    for _, sample in file.read_samples([*KEY_COLUMNS, "response", "reward"], range(LENGTH_SAMPLES)):
        if "reward" in sample:
            prompts.append(prompt_key(sample))
            lengths.append(len(sample.get("response", "")))
            rewards.append(sample["reward"])
    return ScoredLengths(step, np.array(prompts), np.array(lengths), np.array(rewards))


def _read_job(path: Path) -> dict[str, Any]:
    job = shown_settings(yaml.safe_load(path.read_bytes()))
    text = yaml.safe_dump(job, sort_keys=False, allow_unicode=True)
    paths = [model["path"] for model in job["models"].values() if model.get("path")]
    return {"text": text, "steps": job.get("steps"), "about": [job["algorithm"]["name"], *paths[:1]]}


def _make_tiles(
    series: dict[str, Series], steps: int | None, plan: Plan | None
) -> list[tuple[str, str, str]]:
    """A title, a figure and a remark each."""
    tiles = [_make_steps_tile(series, last_step(series), steps)]
    for name in ("reward" if "reward" in series else "loss", "eval_reward", "eval_loss", "eval_accuracy"):
        if name in series:
            step, first = series[name][0]
            latest = series[name][-1, 1]
            tiles.append((name, format_number(latest), f"from {format_number(first)} at step {step:.0f}"))
    seconds = timing.steps_under_plan(plan, series)
    if len(seconds):
        predicted = f"predicted {timing.format_time(plan.step_seconds)}" if plan else ""
        # Not the median: with a lag on shared devices, long and short steps alternate. The first step warms up.
        steady = seconds[1:] if len(seconds) > 1 else seconds
        title = _name_mean_step(steady[:, 0], series["step_seconds"][:, 0])
        tiles.append((title, timing.format_time(float(steady[:, 1].mean())), predicted))
    return tiles


def _name_mean_step(counted_steps: np.ndarray, all_steps: np.ndarray) -> str:
    """A title that says which steps the mean leaves out."""
    title = "mean step"
    earlier_steps = all_steps[all_steps < counted_steps[0]]
    if len(earlier_steps):
        title += f" after step {earlier_steps[-1]:,.0f}"
    if len(earlier_steps) + len(counted_steps) < len(all_steps):
        title += ", under this plan"
    return title


def _make_steps_tile(series: Mapping[str, Series], last: int, steps: int | None) -> tuple[str, str, str]:
    done = f"{last:,} of {steps:,}" if isinstance(steps, int) else f"{last:,}"
    if "step_seconds" not in series:
        return "steps", done, "" if last else "none has ended"
    return "steps", done, f"in {timing.format_time(series['step_seconds'][:, 1].sum())}"
