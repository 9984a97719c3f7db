"""The checkpoint format: independent of the plan, written in parallel, and complete or absent.

manifest.json              the version, the step, each map's state, and each file's size and checksum
<role>-<rank>.safetensors  boxes of weights and Adam's moments, in float32 (see worker/state_files.py)
ahead-<step>-<call>.arrow  responses that lagging generation had drawn for a step not yet trained
carried.arrow              with partial rollouts, the samples of rows that have begun and are not yet trained

Version 1 is version 2 without partial rollouts. No file holds a pickle (see episode_replay.py).
"""

import json
import logging
from pathlib import Path
from typing import Any

import pyarrow as pa
import ray

from ..errors import JobError, RunError
from ..graph.columns import from_tables, to_table
from ..graph.nodes import BATCH, GROUP_FILTER, GenerateNode, MapNode
from ..util.files import atomic_folder
from ..worker import state_files
from .backlog import Backlog
from .deployed import DeployedModels
from .dispatch import Dispatcher
from .drafts import Drafts, shifted
from .episode_replay import EpisodeReplayer, without_copies
from .manifest import (
    VERSION,
    DamagedCheckpointError,
    holds_models,
    listed_files,
    manifest_checksum,
    trained_tensors,
)
from .record import CarriedRows, StepRecord

log = logging.getLogger(__name__)

_BACKLOG_KEYS = ("next_row", "longest", "reserve")


def save_checkpoint(
    path: Path,
    deployed: DeployedModels,
    dispatcher: Dispatcher,
    step: int,
    states: dict[str, Any],
    carried: CarriedRows | None,
) -> None:
    pool, resolved = deployed.pool, dispatcher.resolved
    with atomic_folder(path) as folder:
        models: dict[str, dict[str, Any]] = {}
        for role, home in deployed.deployment.homes.items():
            saving = pool.run(f"saving {role}", lambda _, w: w.save.remote(role, str(folder)), home.devices)  # noqa: B023
            spec = resolved.specs[role]
            models[role] = {"tensors": trained_tensors(spec.shape), "files": list(saving.values())}
            models[role] |= {
                "head": spec.head,
                "stop_ids": resolved.stop_ids(role),
                "dtype": deployed.deployment.dtype,
                "lora_scale": spec.lora.scale if spec.lora else None,
            }
            if unseen := [file["name"] for file in saving.values() if not (folder / file["name"]).exists()]:
                raise RunError(
                    f"A worker wrote {unseen[0]} to {folder}, but it is not there. Use a shared folder."
                )
        lagging = [node for node in resolved.samplers if node.staleness]
        ahead = []
        for number, record in sorted(dispatcher.records.items()):
            files = {}
            for node in lagging:
                if number - step <= node.staleness:
                    table = pa.concat_tables(ray.get(record.tables[node.outputs[0].key], timeout=600))
                    files[node.name] = _write_table(folder / f"ahead-{number}-{node.name}.arrow", table)
            if files:
                ahead.append(
                    {
                        "step": number,
                        "position": record.position,
                        "rows": len(record.examples),
                        "files": files,
                        "metrics": {name: record.metrics.get(name, {}) for name in (*files, GROUP_FILTER)},
                        "positions": record.positions,
                        "states": {name: record.states.get(name) for name in (BATCH, GROUP_FILTER)}
                        if record.positions
                        else {},
                    }
                )
        manifest = {
            "version": VERSION,
            "step": step,
            "states": states,
            "updates": deployed.updates(),
            "models": models,
            "ahead": ahead,
            "carried": carried
            and _save_carried(folder, carried, dispatcher.rollouts.sizes(carried.drafts.node)),
        }
        try:
            manifest["crc32"] = manifest_checksum(json.loads(json.dumps(manifest)))
        except TypeError as error:
            raise RunError(f"A map's state must be plain JSON to be saved: {error}.") from None
        (folder / "manifest.json").write_text(json.dumps(manifest, indent=1), encoding="utf-8")
        state_files.seal_file(folder / "manifest.json")


def restore_checkpoint(
    path: Path, manifest: dict[str, Any], deployed: DeployedModels, dispatcher: Dispatcher
) -> tuple[int, dict[str, Any], dict[str, int]]:
    """Loads the workers and `dispatcher`. Returns the step, its states, and how far each call had run ahead."""
    pool = deployed.pool
    homes = deployed.deployment.homes
    if not holds_models(manifest["models"], {role: deployed.deployment.specs[role] for role in homes}):
        raise JobError(f"The checkpoint {path} holds other models than this job trains ({', '.join(homes)}).")
    carried, sampler = manifest.get("carried"), dispatcher.resolved.partial_sampler
    if carried and carried["sizes"] != (sampler and dispatcher.rollouts.sizes(sampler)):
        raise JobError(
            f"The checkpoint {path} holds partial rollouts, which need the generation.partial_rollouts, batch_size, "
            "samples_per_prompt and max_staleness that it was made with."
        )
    files = listed_files(manifest)
    shares = {device: files[index :: len(pool.workers)] for index, device in enumerate(pool.workers)}
    checked = pool.run("checking a checkpoint", lambda device, w: w.verify.remote(str(path), shares[device]))
    damaged = [name for names in checked.values() for name in names]
    if damaged:
        raise DamagedCheckpointError(
            f"The checkpoint {path} is damaged: {damaged[0]} is missing or has changed."
        )

    for role, home in homes.items():
        paths = [str(path / file["name"]) for file in manifest["models"][role]["files"]]
        pool.run(f"loading {role}", lambda _, w: w.restore.remote(role, paths), home.devices)  # noqa: B023
    deployed.updates(manifest["updates"])
    initial = {name: node.state for name, node in dispatcher.nodes.items() if isinstance(node, MapNode)}
    states = {name: {**initial.get(name, {}), **state} for name, state in manifest["states"].items()}
    dispatcher.states, dispatcher.records, done = dict(states), {}, {}
    if dispatcher.groups:
        dispatcher.groups.forget()
    for entry in manifest["ahead"]:
        tables = _load_ahead(path, entry, dispatcher)
        if tables is None:
            log.warning(
                "The environment does not repeat the episodes that were drawn ahead for step %d, so they are "
                "drawn again.",
                entry["step"],
            )
            break
        record = dispatcher.records[entry["step"]] = StepRecord()
        if dispatcher.groups:
            dispatcher.groups.refill(record, entry["position"], entry["positions"])
            record.states.update(entry["states"])
            dispatcher.states.update(entry["states"])
        else:
            dispatcher.read_batch(record, entry["position"], entry["rows"])
        record.metrics.update(entry["metrics"])
        done[BATCH] = entry["step"]
        for name, table in tables.items():
            stored = ray.put(table)
            record.tables.update({value.key: [stored] for value in dispatcher.nodes[name].outputs})
            done[name] = entry["step"]
    dispatcher.rollouts.carried = None
    if carried and sampler:
        dispatcher.rollouts.carried = _load_carried(path, carried, sampler, dispatcher.rollouts.replayer)
    return manifest["step"], states, done


def _load_ahead(path: Path, entry: dict[str, Any], dispatcher: Dispatcher) -> dict[str, pa.Table] | None:
    """One step's samples, by generate call. None if one of its episodes cannot be played again."""
    places = entry.get("positions") or range(entry["position"], entry["position"] + entry["rows"])
    tables = {}
    for name, file in entry["files"].items():
        node = dispatcher.nodes[name]
        assert isinstance(node, GenerateNode)
        tables[name] = _read_table(path / file["name"])
        if node.generation.environment:
            columns = from_tables([tables[name]])
            if dispatcher.rollouts.replayer.restore_copies(node, columns, dict(enumerate(places))):
                return None
            tables[name] = to_table(columns)
    return tables


def _save_carried(folder: Path, carried: CarriedRows, sizes: list[int]) -> dict[str, Any]:
    """In the file, rows count from the oldest."""
    backlog, drafts = carried
    table = to_table(shifted(drafts.columns, -min(backlog.rows))) if backlog.rows else None
    return {
        "sizes": sizes,
        "rows": list(backlog.rows.items()),
        **{key: getattr(backlog, key) for key in _BACKLOG_KEYS},
        "files": [] if table is None else [_write_table(folder / "carried.arrow", table)],
    }


def _load_carried(
    path: Path, stored: dict[str, Any], node: GenerateNode, replayer: EpisodeReplayer
) -> CarriedRows:
    backlog = Backlog(
        stored["sizes"][0], node.carry, dict(stored["rows"]), *(stored[key] for key in _BACKLOG_KEYS)
    )
    columns = from_tables(_read_table(path / file["name"]) for file in stored["files"])
    columns = shifted(columns, min(backlog.rows, default=0))
    for id in replayer.restore_copies(node, columns, {row: row for row in backlog.rows}):
        columns[node.output("finished").key][id] = False  # it is drawn anew from where it differs
    return CarriedRows(backlog, Drafts(node, columns))


def _write_table(file: Path, table: pa.Table) -> dict[str, Any]:
    table = without_copies(table)
    with pa.ipc.new_file(str(file), table.schema) as writer:
        writer.write_table(table)
    return state_files.seal_file(file)


def _read_table(file: Path) -> pa.Table:
    return without_copies(pa.ipc.open_file(pa.py_buffer(file.read_bytes())).read_all())
