"""Writes a checkpoint's model for transformers in this process, one file at a time. It needs no Ray and no GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import yaml

from planner.geometry import shards

from .. import data
from ..data.templates.turns import turn_end
from ..driver.manifest import DamagedCheckpointError, holds_models, read_manifest
from ..errors import JobError, RunError
from ..experiment.resolved_graph import describe_as_given
from ..experiment.tokenizers import tokenizer_of
from ..jobfile import Job
from ..models.checkpoint.identity import identify_model
from ..models.exporting.export import export_files, finish_export, write_shard
from ..models.exporting.export_listing import refuse_to_replace, write_listing
from ..models.loading import load_pieces
from ..models.spec import ModelSpec
from ..settings import parse_settings, unknown_name
from ..util.files import FULL_DISK, atomic_folder
from ..util.trees import flatten, map_texts
from ..util.variables import variable_names, with_variables
from ..worker import state_files
from .run_folder import RunFolder, step_of
from .run_record import RunRecord

_PARTS = 4  # as if so many devices shared the export, which makes each file a sixteenth of the model or less


def stored_job(run: Path) -> Job:
    """To read a run's models, one need not have the variables that its rewards and tools took."""
    try:
        settings = yaml.safe_load((run / "job.yaml").read_bytes())
    except (OSError, yaml.YAMLError):
        raise JobError(
            f"{run} is not a run: it has no readable job.yaml. Give the `output` of `rlhf-ray train`."
        ) from None
    needed = ("models.", "data.chat_template", "data.system_prompt")
    settings = map_texts(lambda key, text: with_variables(text, key, strict=key.startswith(needed)), settings)
    for key, value in flatten(settings):
        if key.endswith("mcp.url") and variable_names(value):
            del settings["generation"]["tools"]
            break
    return parse_settings(Job, settings, "")


def find_checkpoint(path: Path, step: str | None = None) -> Path:
    """From a run, and a step's number, "best" or by default the newest; or from a checkpoint's own folder."""
    if (path / "manifest.json").exists() and step is None:
        return path
    job, folder = stored_job(path), RunFolder(path)
    kept = {step_of(each): each for each in folder.checkpoints()}
    if step == "best":
        if not job.keep_best or (best := folder.best_step(job.keep_best)) is None:
            raise JobError(f"{path} has no best checkpoint, which takes `keep_best` in its job.")
        return kept[best]
    number = max(kept, default=None) if step is None else int(step) if step.isdecimal() else None
    if number not in kept:
        wanted = "no checkpoint" if step is None else f"no checkpoint of step {step}"
        raise JobError(
            f"{path} has {wanted}." + f" It has those of {', '.join(map(str, sorted(kept)))}." * bool(kept)
        )
    return kept[number]


def export_checkpoint(checkpoint: Path, out: Path, role: str | None = None) -> None:
    """By default of the actor, or of the first model that was trained."""
    run, manifest = checkpoint.absolute().parent.parent, read_manifest(checkpoint)
    role = role or ("actor" if "actor" in manifest["models"] else next(iter(manifest["models"]), "actor"))
    if role not in manifest["models"]:
        raise JobError(f"{checkpoint} has an {unknown_name('model', role, manifest['models'])}")
    job, stored = stored_job(run), manifest["models"][role]
    out = out.resolve()
    models = [model.path for model in job.models.values()]
    for rewards in (job.rewards, *(domain.rewards or [] for domain in job.domains.values())):
        models += [reward.model_path for reward in rewards]
    refuse_to_replace(out, filter(None, models))
    spec = _spec_of(job, RunRecord.read(run), role, stored)
    for file in stored["files"]:
        if not state_files.is_intact(checkpoint, file):
            raise DamagedCheckpointError(
                f"The checkpoint {checkpoint} is damaged: {file['name']} is missing or has changed."
            )
    paths, dims = (
        [str(checkpoint / file["name"]) for file in stored["files"]],
        shards.logical_tensors(spec.shape),
    )
    dtype, files = getattr(torch, stored.get("dtype", "float32")), export_files(spec, _PARTS)
    tokenizer = tokenizer_of(spec, job.data.chat_template)
    weight_map: dict[str, str] = {}
    with _explaining_a_full_disk(out), atomic_folder(out) as folder:
        for number, names in enumerate(files):
            tensors = {name: torch.empty(dims[name], dtype=dtype) for name in names}
            pieces = [shards.whole_piece(name, dims[name]) for name in names]
            if frozen := [piece for piece in pieces if not shards.is_trained(spec.shape, piece.tensor)]:
                load_pieces(spec, frozen, tensors)
            state_files.read_state(
                spec, paths, [piece for piece in pieces if piece not in frozen], {"weights": tensors}
            )
            weight_map |= write_shard(spec, tensors, folder, number, len(files))
        # The first release's checkpoints do not say at which tokens the model has learnt to stop.
        stop_ids = stored.get("stop_ids") or data.stop_token_ids(tokenizer, [turn_end(tokenizer, {}).token])
        finish_export(spec, folder, weight_map, tokenizer, stop_ids)
        write_listing(folder)


@contextmanager
def _explaining_a_full_disk(out: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # safetensors and tokenizers have errors of their own
        if full := FULL_DISK.search(str(error)):
            raise RunError(
                f"The export does not fit in {out.parent}: {full[0]}. Nothing has changed."
            ) from None
        raise


def _spec_of(job: Job, record: RunRecord, role: str, stored: dict[str, Any]) -> ModelSpec:
    """The model that the run began with gives the config and the tokenizer, and under LoRA the frozen weights."""
    actor, config = job.models.get("actor"), job.models.get(role)
    if actor and (config is None or config.path is None):
        inherited = actor.model_dump(include={"path", "revision", "trust_remote_code", "stock"})
        if role == "ref":
            inherited |= {"lora": actor.lora, "train_vision": actor.train_vision}
        config = (config or actor.but(lora=None, train_vision=False)).but(**inherited)
    if config is None:
        raise JobError(f"The run's job does not say which model {role} began as.")
    head: Any = stored.get("head") or ("lm" if role in ("actor", "ref") else "value")
    spec = describe_as_given(config, head, job.seed, record.commits, job.data.max_image_pixels)
    replaced = spec.lora and not record.began_with(role, identify_model(spec.path, spec.commit))
    if replaced or not holds_models({role: stored}, {role: spec}):
        raise JobError(f"{spec.path} is no longer the model with which this run began.")
    return spec
