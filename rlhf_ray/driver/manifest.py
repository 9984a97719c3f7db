"""A checkpoint's manifest.json. Reading it needs neither Ray nor torch."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from planner.geometry import shards
from planner.shapes.model import ModelShape

from ..errors import JobError
from ..graph.nodes import BATCH
from ..models.spec import ModelSpec

VERSION = 2


class DamagedCheckpointError(JobError):
    """A file of it is missing or changed. An earlier checkpoint may still serve."""


@dataclass(frozen=True)
class ForkChanges:
    """How a new run differs from the one whose checkpoint it starts from."""

    rows: bool  # another stream of rows, which then starts at its beginning
    sampling: bool  # samples that were drawn ahead, or are unfinished, are not those that it would draw
    options: frozenset[str]  # of the algorithm. A map's state of such a name starts afresh.

    def applied_to(self, manifest: dict[str, Any]) -> dict[str, Any]:
        states = {
            name: {key: value for key, value in state.items() if key not in self.options}
            for name, state in manifest["states"].items()
        }
        if self.rows:
            states[BATCH] = {"position": 0}
        return (
            manifest
            | {"states": states}
            | ({"ahead": [], "carried": None} if self.rows or self.sampling else {})
        )


def read_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((path / "manifest.json").read_bytes())
        version = manifest["version"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DamagedCheckpointError(
            f"The checkpoint {path} has no readable manifest.json: {error}"
        ) from None
    if version not in (1, VERSION):
        raise JobError(
            f"The checkpoint {path} has version {version}; this release reads 1 and {VERSION}. Upgrade it."
        )
    if missing := {"step", "states", "updates", "models", "ahead", "crc32"} - manifest.keys():
        raise DamagedCheckpointError(f"The checkpoint {path} is damaged: its manifest lacks {min(missing)}.")
    if manifest["crc32"] != manifest_checksum(manifest):
        raise DamagedCheckpointError(f"The checkpoint {path} is damaged: its manifest has changed.")
    return manifest


def manifest_checksum(manifest: dict[str, Any]) -> int:
    """Of the parts that cannot be checked against the job or the files."""
    keys = ("step", "states", "updates", "ahead", "carried")
    return zlib.crc32(json.dumps([manifest[key] for key in keys if key in manifest]).encode())


def holds_models(stored: Mapping[str, Any], specs: Mapping[str, ModelSpec]) -> bool:
    """Whether a manifest's `models` are the state of these, by role."""
    return stored.keys() == specs.keys() and all(
        _is_state_of(spec, stored[role]["tensors"]) for role, spec in specs.items()
    )


def _is_state_of(spec: ModelSpec, tensors: dict[str, list[int]]) -> bool:
    """A known family also takes the state that it had on the stock path."""
    if tensors == trained_tensors(spec.shape):
        return True
    if not spec.shape.splittable or any(name.startswith("layers.") for name in tensors):
        return False
    from ..models.stock import list_tensors

    try:
        return tensors == trained_tensors(replace(spec.shape, stock_tensors=list_tensors(spec)))
    except JobError:
        return False


def trained_tensors(shape: ModelShape) -> dict[str, list[int]]:
    return {
        name: list(dims)
        for name, dims in shards.logical_tensors(shape).items()
        if shards.is_trained(shape, name)
    }
