"""Reads the manifest of a checkpoint of version 1 or 2 as one of today's.

Those had `ahead`, with a file for each step that was drawn ahead, and version 2 had `carried` for partial rollouts.
Their files number the rows from 0. Dynamic sampling kept its state among those of the maps.
"""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from planner.dataflow.graph import SELECT

from ..buffer.metrics import MetricTotals
from ..buffer.policy import StreamState
from ..graph.nodes import BATCH

PARTIAL_CALL = ""  # stands for the name of the call with partial rollouts, which was not stored

_FILTER = "dynamic_sampling"
_MOVED_ROWS = "moved rows"  # by position, the places of rows that a run took over unfinished from another


def migrate_manifest(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """Its checksum has been checked."""
    states = manifest["states"]
    carried = manifest.get("carried")
    stream = _stream_after(states)
    held: dict[str, Any] = {"groups": [], "files": {}}
    if carried:
        stream = replace(
            stream, next_row=carried["next_row"], longest=carried["longest"], reserve=carried["reserve"]
        )
        held = _migrate_carried(carried)
    ahead = [_migrate_ahead(entry) for entry in manifest["ahead"]]

    moved = dict(states.get(_MOVED_ROWS, {}).get("places", []))
    untrained = [group["row"] for group in held["groups"]] + [row for row in moved if row >= stream.next_row]
    if moved.keys() & untrained:  # their samples were drawn for other places, so the rows begin again
        returned = sorted(moved.get(position, position) for position in untrained)
        stream = replace(stream, next_row=max(stream.next_row, max(moved) + 1), returned=tuple(returned))
        held = {"groups": [], "files": {}}
        ahead = []

    ended = {"step": manifest["step"], "stream": asdict(stream), "groups": [], "files": {}}
    return {
        **{key: value for key, value in manifest.items() if key not in ("ahead", "carried")},
        "states": {name: state for name, state in states.items() if name not in (_FILTER, _MOVED_ROWS)},
        "buffer": {"sizes": carried and [*carried["sizes"], 0], "steps": [ended, *ahead], "held": held},
    }


def _stream_after(states: Mapping[str, Any]) -> StreamState:
    position = states[BATCH]["position"]
    kept_share = (states.get(_FILTER) or {}).get("_kept_share", 1.0)
    return StreamState(consumed=position, next_row=position, kept_share=kept_share)


def _migrate_carried(carried: Mapping[str, Any]) -> dict[str, Any]:
    groups = [{"row": row, "began": began} for row, began in carried["rows"]]
    files = {}
    for file in carried["files"]:
        places = range(min(group["row"] for group in groups), carried["next_row"])
        files[PARTIAL_CALL] = {**file, "rows": list(places)}
    for group in groups:
        group["weight_versions"] = {PARTIAL_CALL: group["began"] - 1}
    return {"groups": groups, "files": files}


def _migrate_ahead(entry: Mapping[str, Any]) -> dict[str, Any]:
    end = entry["position"] + entry["rows"]
    rows = entry.get("positions") or list(range(entry["position"], end))
    stream = _stream_after(entry.get("states") or {BATCH: {"position": end}})
    versions = {}
    metrics = {}
    for name, values in entry["metrics"].items():
        if "weight_version" in values:
            versions[name] = values["weight_version"]
        sums = MetricTotals()
        sums.add_all({key: value for key, value in values.items() if key != "weight_version"})
        metrics[SELECT if name == _FILTER else name] = asdict(sums)
    return {
        "step": entry["step"],
        "stream": asdict(stream),
        "groups": [{"row": row, "began": entry["step"], "weight_versions": dict(versions)} for row in rows],
        "files": {name: {**file, "rows": rows} for name, file in entry["files"].items()},
        "metrics": metrics,
    }
