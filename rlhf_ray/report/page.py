"""Puts a page together: the template, the scripts and styles, and for a written page its data."""

import base64
import hashlib
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from markupsafe import Markup

from planner.explain.page import template_environment

from ..settings.secrets import shown_settings
from ..util.trees import flatten
from .curves import group_compared_charts, order_charts, thin_all_charts
from .excerpt import dump_json, read_excerpt
from .metrics import last_step, read_events, read_series
from .run_reader import RunReader
from .step_file import KINDS
from .timing import format_time

_STYLES = ("uplot/uPlot.min.css", "page.css", "curves.css", "samples.css")
# Plain scripts, since a page that is one file cannot import modules. Each uses those before it.
_SCRIPTS = (
    *("uplot/uPlot.iife.min.js", "elements.js", "written_source.js", "served_source.js"),
    *("chart.js", "curves.js", "group.js", "following.js", "filters.js", "table.js", "samples.js", "main.js"),
)

_templates = template_environment("rlhf_ray.report", duration=format_time)


def written_page(run: Path) -> str:
    """One file, with the run's curves and as many of its samples as fit."""
    reader = RunReader(run)
    reader.refresh()
    data = {
        "overview": reader.read_overview(),
        "charts": thin_all_charts(reader.charts, reader.order),
        "tables": {kind: read_excerpt(run, kind) for kind in KINDS},
    }
    return _render("report.html", data, **reader.read_fixed_parts())


def served_page(reader: RunReader) -> str:
    """The same page without data, which its scripts ask the server for."""
    return _render("report.html", None, **reader.read_fixed_parts())


def comparison_page(runs: Sequence[Path]) -> str:
    """Their curves on the same axes, and the keys in which their jobs differ."""
    names = [run.resolve().name for run in runs]
    if len(set(names)) < len(names):
        names = [str(run) for run in runs]
    series = [read_series(run / "metrics.jsonl") for run in runs]
    charts = group_compared_charts(series)
    order = order_charts(charts)
    events = []
    for name, run in zip(names, runs, strict=True):
        events += [
            event | {"text": f"{event['text']} of {name}"} for event in read_events(run / "events.jsonl")
        ]
    overview = {
        "sections": list(order.sections.items()),
        "unchanged": order.unchanged,
        "events": events,
        "lastStep": max(map(last_step, series)),
    }
    data = {"overview": overview, "charts": thin_all_charts(charts, order), "tables": {}}
    return _render("compare.html", data, names=names, differences=_find_differences(runs))


def content_policy(served: bool) -> str:
    """Lets only our own scripts run, and lets a page reach nothing but its server."""
    rules = [
        "default-src 'none'",
        f"script-src {' '.join(map(_hash_file, _SCRIPTS))}",
        f"style-src {' '.join(map(_hash_file, _STYLES))}",
        "img-src data:",
        "base-uri 'none'",
        "form-action 'none'",
    ]
    if served:
        rules.append("connect-src 'self'")
    return "; ".join(rules)


def _render(template: str, data: dict[str, Any] | None, **parts: Any) -> str:
    return _templates.get_template(template).render(
        policy=content_policy(served=data is None),
        styles=[Markup(_read_static(name)) for name in _STYLES],
        scripts=[Markup(_read_static(name)) for name in _SCRIPTS],
        licence=_read_static("uplot/LICENSE"),
        data=data and Markup(dump_json(data)),
        **parts,
    )


@cache
def _read_static(name: str) -> str:
    return files("rlhf_ray.report").joinpath(f"static/{name}").read_text(encoding="utf-8")


def _hash_file(name: str) -> str:
    digest = hashlib.sha256(_read_static(name).encode()).digest()
    return f"'sha256-{base64.b64encode(digest).decode()}'"


def _find_differences(runs: Sequence[Path]) -> dict[str, list[Any]]:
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
