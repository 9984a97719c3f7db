"""A checkpoint's manifest.json. Reading it needs neither Ray nor torch."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from planner.geometry import shards
from planner.shapes.model import ModelShape

from ..buffer.policy import StreamState, return_rows
from ..errors import JobError
from ..graph.nodes import BATCH, MapNode, Node
from ..models.spec import ModelSpec
from .migrations import migrate_manifest

VERSION = 3


class DamagedCheckpointError(JobError):
    """A file of it is missing or changed. An earlier checkpoint may still serve."""


@dataclass(frozen=True)
class ForkChanges:
    """How a new run differs from the one whose checkpoint it starts from."""

    rows: bool  # another stream of rows, which then starts at its beginning
    sampling: bool  # samples that were drawn ahead, or are unfinished, are not those that it would draw
    options: frozenset[str]  # of the algorithm. A map's state of such a name starts afresh.

    def applied_to(self, manifest: dict[str, Any]) -> dict[str, Any]:
        states = {}
        for name, state in manifest["states"].items():
            states[name] = {key: value for key, value in state.items() if key not in self.options}
        stored = manifest["buffer"]
        if self.rows:
            states[BATCH] = {"position": 0}
            stored = _empty_buffer(manifest["step"], StreamState())
        elif self.sampling:
            ended, *ahead = stored["steps"]
            # Partial rollouts train rows out of order. Those that they had begun come next.
            begun = [] if ahead else [group["row"] for group in stored["held"]["groups"]]
            stream = return_rows(read_stream(ended["stream"]), begun)
            stored = _empty_buffer(manifest["step"], replace(stream, longest=0.0, reserve=0))
        failures = {} if self.rows or self.sampling else manifest.get("failures")
        return manifest | {"states": states, "buffer": stored, "failures": failures}


def read_stream(stored: Mapping[str, Any]) -> StreamState:
    state = StreamState(**stored)
    return replace(state, returned=tuple(state.returned))


def _empty_buffer(step: int, stream: StreamState) -> dict[str, Any]:
    ended = {"step": step, "stream": asdict(stream), "groups": [], "files": {}}
    return {"sizes": None, "steps": [ended], "held": {"groups": [], "files": {}}}


def foreign_content(path: Path) -> str | None:
    """Why a path must not be deleted or replaced as a checkpoint: it holds more than one, or something else."""
    if not path.exists():
        return None
    if path.is_symlink() or not path.is_dir():
        return "it is not a folder"
    names = {file.name for file in path.iterdir()}
    try:
        listed = listed_files(read_manifest(path)) if names else []
    except JobError:
        return "it has files, and is no checkpoint"
    ours = {"manifest.json", *(file["name"] for file in listed)}
    if names - ours:
        return f"it holds {min(names - ours)}, which is no part of a checkpoint"
    return None


def listed_files(manifest: Mapping[str, Any]) -> list[dict[str, Any]]:
    files = [file for model in manifest["models"].values() for file in model["files"]]
    for entry in [*manifest["buffer"]["steps"], manifest["buffer"]["held"]]:
        files += entry["files"].values()
        if entry.get("scores"):
            files.append(entry["scores"])
    return files


def refuse_lost_states(path: Path, manifest: Mapping[str, Any], nodes: Mapping[str, Node]) -> None:
    """A map that went on from its first state would train as another run does."""
    for name, node in nodes.items():
        if isinstance(node, MapNode) and node.state and manifest["step"] and name not in manifest["states"]:
            others = sorted(manifest["states"].keys() - nodes.keys() - {BATCH})
            advice = f"If it was {others[0]}, give it name={others[0]!r}. " if others else ""
            raise JobError(
                f"The checkpoint {path} has no state for the map {name}. {advice}To start that state afresh, go on "
                "in a new run, with resume_from."
            )


def refuse_rescaled_adapters(path: Path, manifest: Mapping[str, Any], specs: Mapping[str, ModelSpec]) -> None:
    for role, stored in manifest["models"].items():
        lora = specs[role].lora if role in specs else None
        if lora and stored.get("lora_scale") not in (None, lora.scale):
            raise rescaled_adapters(path, role, stored["lora_scale"] * lora.rank)


def rescaled_adapters(path: Path, role: str, alpha: float) -> JobError:
    return JobError(
        f"The adapters of {path} were trained with models.{role}.lora.alpha={alpha:g}. Another alpha would rescale "
        "all that they have learnt. Keep it, or export the checkpoint and train new adapters on that model."
    )


def read_manifest(path: Path) -> dict[str, Any]:
    """A checkpoint's manifest in the current form, whichever version it has. Raises JobError if it is unreadable."""
    try:
        manifest = json.loads((path / "manifest.json").read_bytes())
        version = manifest["version"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DamagedCheckpointError(
            f"The checkpoint {path} has no readable manifest.json: {error}"
        ) from None
    if version not in range(1, VERSION + 1):
        raise JobError(
            f"The checkpoint {path} has version {version}; this release reads 1 to {VERSION}. Upgrade it."
        )
    required = {"step", "states", "updates", "models", "crc32", "buffer" if version == VERSION else "ahead"}
    missing = required - manifest.keys()
    if missing:
        raise DamagedCheckpointError(f"The checkpoint {path} is damaged: its manifest lacks {min(missing)}.")
    if manifest["crc32"] != manifest_checksum(manifest):
        raise DamagedCheckpointError(f"The checkpoint {path} is damaged: its manifest has changed.")
    return manifest if version == VERSION else migrate_manifest(manifest)


def manifest_checksum(manifest: dict[str, Any]) -> int:
    """The checksum of the parts that cannot be checked against the job or the files."""
    keys = ("step", "states", "updates", "ahead", "carried", "buffer")
    return zlib.crc32(json.dumps([manifest[key] for key in keys if key in manifest]).encode())


def holds_models(stored: Mapping[str, Any], specs: Mapping[str, ModelSpec]) -> bool:
    """Whether a manifest's `models` are the state of these, by role."""
    if stored.keys() != specs.keys():
        return False
    return all(_is_state_of(spec, stored[role]["tensors"]) for role, spec in specs.items())


def _is_state_of(spec: ModelSpec, tensors: dict[str, list[int]]) -> bool:
    """A known family also takes the state that it had on the stock path."""
    if tensors == trained_tensors(spec.shape):
        return True
    if spec.shape.trains_tower or any(name.startswith("layers.") for name in tensors):
        return False
    from ..models.stock import stock_shape

    try:
        shape = stock_shape(spec)
    except JobError:
        return False
    # Up to version 0.5 a stock model's tower had a state, though no image ever reached it.
    kept = {name: dims for name, dims in tensors.items() if not name.startswith(shape.stock_tower)}
    return kept == trained_tensors(shape)


def trained_tensors(shape: ModelShape) -> dict[str, list[int]]:
    """The dimensions of each tensor that training changes."""
    tensors = shards.logical_tensors(shape)
    return {name: list(dims) for name, dims in tensors.items() if shards.is_trained(shape, name)}
