"""Charts of metrics.jsonl, as geometry for the template."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

WIDTH, HEIGHT = 330, 170
LEFT, RIGHT, TOP, BOTTOM = 46, 318, 8, 148  # of the plotting area
MAX_POINTS = 270  # about one for each pixel; more are averaged in runs

_MAIN_RL = ("reward", "kl", "response_tokens", "entropy", "grad_norm", "step_seconds")
_MAIN_SUPERVISED = ("loss", "accuracy", "grad_norm", "step_seconds")
_COMPANIONS = ("eval", "predicted")  # eval_reward is drawn with reward

Series = np.ndarray  # [points, 2]: step and value, by rising step
CurveMarks = Sequence[tuple[int, str]]  # a step, and one of EVENTS
EVENTS = {"restart": "A restart", "plan": "A change of plan", "edit": "An edit of the job's code"}


@dataclass(frozen=True)
class Line:
    kind: str  # "train", one of _COMPANIONS, or where runs are compared "run0" and so on
    last: float
    points: str  # as SVG lists them
    band: str  # the outline of the lowest and highest values, where points are averages
    dots: list[tuple[float, float, str]]  # x, y and a tooltip


@dataclass(frozen=True)
class Chart:
    name: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    marks: list[tuple[float, str, str]]  # x, the kind of event, and a tooltip


def read_series(path: Path) -> dict[str, Series]:
    """By metric. A line that a crash cut short is left out, and so is a null."""
    steps: dict[int, dict] = {}
    stored = path.read_bytes() if path.exists() else b""
    for text in stored.splitlines():
        try:
            line = json.loads(text)
            steps[int(line.pop("step"))] = line
        except (ValueError, TypeError, KeyError, AttributeError):
            continue
    points = defaultdict(list)
    for step in sorted(steps):
        for name, value in steps[step].items():
            if isinstance(value, int | float) and math.isfinite(value):
                points[name].append((step, value))
    return {name: np.array(own, np.float64) for name, own in points.items()}


def read_events(path: Path) -> list[tuple[int, str]]:
    """Restarts and changes of plan, each after a step."""
    events = []
    for text in path.read_bytes().splitlines():
        with suppress(ValueError, TypeError, KeyError):
            if (line := json.loads(text))["event"] in EVENTS:
                events.append((int(line["step"]), line["event"]))
    return list(dict.fromkeys(events))


def compared_charts(
    runs: Sequence[Mapping[str, Series]], events: CurveMarks = ()
) -> tuple[list[Chart], list[Chart]]:
    """The main charts and the other ones, each with a line for each run that has its metric."""
    groups: dict[str, dict[str, Series]] = defaultdict(dict)
    for number, series in enumerate(runs):
        for name, points in series.items():
            groups[name][f"run{number}"] = points
    last = max((points[-1, 0] for series in runs for points in series.values()), default=0.0)
    usual = _MAIN_RL if "reward" in groups else _MAIN_SUPERVISED
    main = [
        name for name in (*usual[:1], *sorted(filter(_is_headline, groups)), *usual[1:]) if name in groups
    ]
    return [_chart(name, groups[name], last, events) for name in main], [
        _chart(name, groups[name], last, events) for name in sorted(groups.keys() - main)
    ]


def charts(
    series: Mapping[str, Series], events: CurveMarks = ()
) -> tuple[list[Chart], list[Chart], dict[str, float]]:
    """The main charts, the other ones, and the value of each other metric that never changes."""
    groups: dict[str, dict[str, Series]] = defaultdict(dict)
    for name, points in series.items():
        kind, _, rest = name.partition("_")
        if kind in _COMPANIONS and rest:
            groups[rest][kind] = points
        else:
            groups[name] = {"train": points, **groups[name]}
    last = max((points[-1, 0] for points in series.values()), default=0.0)
    names = _MAIN_RL if "reward" in groups else _MAIN_SUPERVISED
    evaluated = sorted(name for name in groups if "eval" in groups[name] and _is_headline(f"eval_{name}"))
    main = [
        _chart(name, groups.pop(name), last, events)
        for name in dict.fromkeys([*names[:1], *evaluated, *names])
        if name in groups
    ]
    constant = {
        name: float(group["train"][0, 1])
        for name, group in groups.items()
        if group.keys() == {"train"} and not np.ptp(group["train"][:, 1])
    }
    return (
        main,
        [_chart(name, groups[name], last, events) for name in sorted(groups.keys() - constant)],
        constant,
    )


def number(value: float, digits: int = 3) -> str:
    for size, suffix in ((1e15, None), (1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:.{digits}g}{suffix}" if suffix else f"{value:.{digits}g}"
    return f"{value + 0.0:.{digits}g}".replace("e-0", "e-")


def _is_headline(name: str) -> bool:
    """An evaluation's result over all its rows or one set."""
    return name.startswith(("eval_reward", "eval_pass@", "eval_loss")) and name.count("/") <= 1


def _chart(name: str, group: Mapping[str, Series], last_step: float, events: CurveMarks) -> Chart:
    values = np.concatenate([points[:, 1] for points in group.values()])
    low, high = 0.0 if name == "step_seconds" else values.min(), values.max()
    flat = high - low <= 1e-4 * abs(high) + 1e-30  # then a scale would magnify rounding
    margin = (0.1 * abs(high) or 1.0) if flat else 0.04 * (high - low)
    x_range, y_range = (0.0, max(last_step, 1.0)), (low - margin, high + margin)

    def x(steps: Iterable[float]) -> np.ndarray:
        return np.interp(list(steps), x_range, (LEFT, RIGHT)).round(1)

    def y(amounts: Iterable[float]) -> np.ndarray:
        return np.interp(list(amounts), y_range, (BOTTOM, TOP)).round(1)

    lines = []
    for kind, points in group.items():
        starts = np.arange(0, len(points), -(-len(points) // MAX_POINTS))
        means = np.add.reduceat(points, starts) / np.diff(starts, append=len(points))[:, None]
        xs, ys, band = x(means[:, 0]), y(means[:, 1]), ""
        if len(means) < len(points):
            lows, highs = (y(edge.reduceat(points[:, 1], starts)) for edge in (np.minimum, np.maximum))
            band = f"{_listed(xs, highs)} {_listed(xs[::-1], lows[::-1])}"
        dotted = (
            points if len(points) <= (40 if kind == "eval" or name.startswith("eval_") else 1) else points[:0]
        )
        dots = [(xs[n], ys[n], f"step {step:.0f}: {number(value)}") for n, (step, value) in enumerate(dotted)]
        lines.append(Line(kind, points[-1, 1], _listed(xs, ys), band, dots))
    steps, amounts = [step for step in _ticks(*x_range) if step % 1 == 0], _ticks(*y_range)
    x_ticks, y_ticks = (
        [(at, number(tick, 6)) for at, tick in zip(scale(ticks), ticks, strict=True)]
        for scale, ticks in ((x, steps), (y, amounts))
    )
    marks = [
        (x([step])[0], kind, f"{EVENTS[kind]} after step {step}")
        for step, kind in events
        if step <= last_step
    ]
    return Chart(name, lines, x_ticks, y_ticks, marks)


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers between the two, at most six."""
    unit = 10.0 ** math.floor(math.log10(high / 5 - low / 5))
    gap = next(unit * times for times in (1, 2, 5, 10, 20) if high / 5 - low / 5 <= unit * times)
    return [index * gap for index in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def _listed(xs: np.ndarray, ys: np.ndarray) -> str:
    return " ".join(f"{x:g},{y:g}" for x, y in zip(xs.tolist(), ys.tolist(), strict=True))
