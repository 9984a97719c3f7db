"""Puts metrics into charts, the charts in order, and their points at the size that a page can draw."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .metrics import Series
from .movement import measure_movement

MAX_POINTS = 2000  # of one line; more are averaged
MAX_LEADING = 12  # charts that are shown at first
MAX_RESULTS = 5  # of those, the charts of evaluations, which may be hundreds
# Of a written page. A point that is a mean, with its band, takes up to 40 bytes.
LEADING_POINTS = 40_000
OTHER_POINTS = 40_000

_COMPANIONS = ("eval", "predicted")  # eval_reward is drawn with reward
_RESULTS = ("reward", "pass@", "loss", "accuracy")
_SCHEDULED = ("lr", "weight_version")  # they move by design
_COSTS = ("_seconds", "_bytes", "_per_second")
_LEADING = "Curves"
_BY_SOURCE = "By source"
_TIME = "Time and size"
_OTHER = "Other curves"

Chart = dict[str, Series]  # by the kind of line: "train", one of _COMPANIONS, or "run0" and so on


@dataclass(frozen=True)
class ChartOrder:
    sections: dict[str, list[str]]  # the names of charts by title; only the first section is open
    unchanged: dict[str, float]  # metrics that get no chart


def group_charts(series: Mapping[str, Series]) -> dict[str, Chart]:
    """The charts of one run."""
    charts: dict[str, Chart] = {}
    for name, points in series.items():
        kind, _, rest = name.partition("_")
        if kind in _COMPANIONS and rest:
            charts.setdefault(rest, {})[kind] = points
        else:
            charts[name] = {"train": points, **charts.get(name, {})}
    return charts


def group_compared_charts(runs: Sequence[Mapping[str, Series]]) -> dict[str, Chart]:
    """A chart for each metric, with a line for each run that has it."""
    charts: dict[str, Chart] = {}
    for number, series in enumerate(runs):
        for name, points in series.items():
            charts.setdefault(name, {})[f"run{number}"] = points
    return charts


def order_charts(charts: Mapping[str, Chart], flagged: Collection[str] = ()) -> ChartOrder:
    """First what the run optimises, then what a flag names, then the results and the other curves that moved most."""
    objective = "reward" if "reward" in charts else "loss"
    pinned = [name for name in dict.fromkeys([objective, f"eval_{objective}", *flagged]) if name in charts]
    movements = {}
    unchanged = {}
    for name, chart in charts.items():
        if name in pinned:
            continue
        values = np.concatenate([points[:, 1] for points in chart.values()])
        if np.ptp(values):
            movements[name] = _measure_chart(chart)
        else:
            unchanged.update({_metric_name(name, kind): float(values[0]) for kind in chart})

    sections: dict[str, list[str]] = {_LEADING: pinned, _OTHER: [], _BY_SOURCE: [], _TIME: []}
    by_movement = sorted(movements, key=lambda name: (-movements[name], name))
    results = [name for name in by_movement if _is_result(name, charts[name])]
    surplus = set(results[MAX_RESULTS:])
    for name in dict.fromkeys([*results, *by_movement]):
        may_lead = movements[name] and name not in surplus and name not in _SCHEDULED
        if name.endswith(_COSTS) or name == "tokens":
            title = _TIME
        elif name.startswith(("source/", "domain/")) or (
            name.count("/") > 1 and _is_evaluated(name, charts[name])
        ):
            title = _BY_SOURCE
        elif may_lead and len(sections[_LEADING]) < MAX_LEADING:
            title = _LEADING
        else:
            title = _OTHER
        sections[title].append(name)
    return ChartOrder({title: names for title, names in sections.items() if names}, unchanged)


def thin_chart(
    chart: Chart, first: float = -math.inf, last: float = math.inf, max_points: int = MAX_POINTS
) -> list[dict[str, Any]]:
    """Its lines between two steps, and one point beyond each so that they reach the chart's edges."""
    lines = []
    for kind, points in chart.items():
        start = max(int(np.searchsorted(points[:, 0], first)) - 1, 0)
        stop = int(np.searchsorted(points[:, 0], last, side="right")) + 1
        line = _thin_line(points[start:stop], max_points)
        lines.append({"kind": kind, "latest": float(points[-1, 1]), **line})
    return lines


def thin_all_charts(charts: Mapping[str, Chart], order: ChartOrder) -> dict[str, list[dict[str, Any]]]:
    """For a written page, whose points are limited in all. The leading charts keep the most."""
    leading, *rest = list(order.sections.values()) or [[]]
    others = [name for names in rest for name in names]
    thinned = {}
    for names, points in ((leading, LEADING_POINTS), (others, OTHER_POINTS)):
        lines = sum(len(charts[name]) for name in names)
        for name in names:
            thinned[name] = thin_chart(charts[name], max_points=min(max(points // lines, 2), MAX_POINTS))
    return thinned


def format_number(value: float) -> str:
    for size, suffix in ((1e15, None), (1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:.3g}{suffix}" if suffix else f"{value:.3g}"
    return f"{value + 0.0:.3g}".replace("e-0", "e-")


def _thin_line(points: Series, max_points: int) -> dict[str, Any]:
    """Each point is the mean of `merged` neighbours. `lows` and `highs` keep their extremes, so no spike is lost."""
    merged = math.ceil(len(points) / max_points)
    starts = np.arange(0, len(points), merged)
    means = np.add.reduceat(points, starts) / np.diff(starts, append=len(points))[:, None]
    line = {"merged": merged, "steps": means[:, 0].astype(int).tolist(), "values": _rounded(means[:, 1])}
    if merged > 1:
        line["lows"] = _rounded(np.minimum.reduceat(points[:, 1], starts))
        line["highs"] = _rounded(np.maximum.reduceat(points[:, 1], starts))
    return line


def _rounded(values: np.ndarray) -> list[float]:
    return [float(f"{value:.5g}") for value in values.tolist()]


def _measure_chart(chart: Chart) -> float:
    """That of the line which moved most. Where runs are compared, a gap between them counts as movement too."""
    lines = [points[:, 1] for points in chart.values()]
    if next(iter(chart)).startswith("run"):
        lines.append(np.concatenate(lines))
    return max(map(measure_movement, lines))


def _is_evaluated(name: str, chart: Chart) -> bool:
    """Whether only evaluations have this metric."""
    return chart.keys() == {"eval"} or name.startswith("eval_")


def _is_result(name: str, chart: Chart) -> bool:
    """Whether it tells how an evaluation went, over all of its rows or one set."""
    evaluated = "eval" in chart or _is_evaluated(name, chart)
    return evaluated and name.count("/") <= 1 and name.removeprefix("eval_").startswith(_RESULTS)


def _metric_name(chart_name: str, kind: str) -> str:
    return f"{kind}_{chart_name}" if kind in _COMPANIONS else chart_name
