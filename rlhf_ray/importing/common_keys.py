"""The keys of a job that several peers' settings lead to in the same way."""

from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from planner.shapes.catalog import known_config, known_config_of_folder

from ..errors import JobError
from ..models.checkpoint.files import read_config
from .draft import JobDraft

# For `keep_checkpoints`, where the peer deletes none.
ALL_CHECKPOINTS = 1_000_000
# For `generation.max_turns`, where the peer has no such limit.
MOST_TURNS = 4096


def read_model_config(path: str) -> dict[str, Any] | None:
    """A model's config.json, if this machine can get it."""
    with suppress(JobError):
        return read_config(str(Path(path).expanduser()) if path.startswith("~") else path)
    return None


def guess_model_config(path: str) -> dict[str, Any]:
    """That config, or else what the model's name tells of it, which may be nothing."""
    by_name = known_config(path) or known_config_of_folder(path)
    return read_model_config(path) or by_name or {}


def train_any_tower(draft: JobDraft, role: str, path: str, *sources: str, remark: str = "") -> None:
    """Peers train a vision tower unless they are told not to, and need not be told that there is one."""
    config = read_model_config(path)
    if config is None:
        draft.set(f"models.{role}.train_vision", "auto", *sources, remark=remark)
    elif "vision_config" in config:
        draft.set(f"models.{role}.train_vision", True, *sources, remark=remark)


def may_have_tower(path: str) -> bool:
    """False also where nothing is known of the model."""
    config = guess_model_config(path)
    return "vision_config" in config or config.get("model_type", "").startswith(("qwen3_5", "gemma3"))


def set_output(draft: JobDraft, folder: str, *sources: str) -> None:
    path = Path(folder).expanduser()
    if path.is_dir() and any(path.iterdir()) and not (path / "run.json").exists():
        folder = str(Path(folder, "rlhf-ray"))
        draft.note(
            f"{draft.settings.table.name}'s checkpoints cannot be resumed here, so the run starts afresh, in a folder "
            "of its own. To go on from one, give its export as models.actor.path."
        )
    draft.set("output", folder, *sources)


def set_checkpoints(draft: JobDraft, every_steps: int, every_source: str, kept_source: str) -> None:
    """Where the peer saves only at the end, we keep our own defaults, which lose less."""
    kept = draft.settings.read(kept_source, int | None)
    draft.settings.carried.add(every_source)
    if every_steps <= 0:
        if kept and kept > 0 and draft.settings.is_changed(kept_source):
            draft.set("keep_checkpoints", kept, kept_source)
        return
    draft.set("checkpoint_every", every_steps, every_source)
    draft.set("checkpoint_minutes", 0, remark=f"{draft.settings.table.name} saves by steps alone")
    draft.set("keep_checkpoints", kept if kept and kept > 0 else ALL_CHECKPOINTS, kept_source)


def set_trackers(draft: JobDraft, names: list[str], options: dict[str, dict[str, Any]], source: str) -> None:
    """`options` has those of the trackers that we have, by name."""
    trackers = {}
    for name in names:
        if name in options:
            trackers[name] = {key: value for key, value in options[name].items() if value}
        elif name not in ("console", "file", "none"):
            draft.note(f"Nothing is sent to {name}. The trackers here are tensorboard, wandb and mlflow.")
    draft.set("trackers", trackers, source)


def set_sampling(draft: JobDraft, section: str, **sources: str) -> None:
    """`temperature`, `top_p` and `top_k`, from the peer's settings of those names."""
    draft.carry(f"{section}.temperature", sources["temperature"], float)
    top_p = draft.settings.read(sources["top_p"], float)
    top_k = max(0, draft.settings.read(sources["top_k"], int | None) or 0) if "top_k" in sources else 0
    is_truncated = top_p < 1 or top_k > 0
    training_truncates = "generation.top_p" in draft.entries or "generation.top_k" in draft.entries
    if is_truncated or (section == "evaluation" and training_truncates):
        draft.set(f"{section}.top_p", top_p, sources["top_p"])
        if "top_k" in sources:
            draft.set(f"{section}.top_k", top_k, sources["top_k"])
    if is_truncated and section == "generation":
        draft.note(
            "With top-p or top-k, training scores each token among those that could be drawn, and not in the whole "
            "vocabulary."
        )


def count_minibatches(draft: JobDraft, total: int, size_source: str, unit: str) -> int:
    """The updates of a step that trains `total` prompts or samples."""
    size = draft.settings.read(size_source, PositiveInt)
    if total % size:
        draft.settings.refuse(size_source, f"It must divide the {total:,} {unit} of a step.")
    return max(1, total // size)


def count_whole_batches(draft: JobDraft) -> None:
    draft.set("whole_batches", True, remark=f"{draft.settings.table.name} counts an epoch's whole batches")


def note_package(draft: JobDraft, package: str, install: str) -> None:
    if find_spec(package) is None:
        draft.note(
            f"The reward needs {draft.settings.table.name}'s own code. Before you train, run `pip install {install}`."
        )


def note_schedule_by_steps(draft: JobDraft) -> None:
    draft.note(
        f"{draft.settings.table.name} moves the learning rate after every update. Here it follows the same curve, and "
        "moves after every step."
    )
