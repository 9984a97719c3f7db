"""TRL's model and optimizer, as the keys under `models.actor`."""

import math
from typing import Any

from pydantic import Json, NonNegativeFloat

from ...util.trees import as_list
from ..common_keys import (
    guess_model_config,
    may_have_tower,
    note_schedule_by_steps,
    read_model_config,
    train_any_tower,
)
from ..draft import JobDraft
from .batches import Batches

KEY = "models.actor"
# The model types on which PEFT puts adapters on q_proj and v_proj, unless it is told where.
QUERY_AND_VALUE_TYPES = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text")

_SCHEDULES = {
    "linear": "linear",
    "cosine": "cosine",
    "cosine_with_min_lr": "cosine",
    "constant": "constant",
    "constant_with_warmup": "constant",
}


def import_models(draft: JobDraft, batches: Batches) -> None:
    settings = draft.settings
    path = settings.read_required("model_name_or_path")
    draft.set(f"{KEY}.path", draft.locate_model(path), "model_name_or_path")
    if settings.read("model_revision") not in (None, "main"):
        draft.carry(f"{KEY}.revision", "model_revision", str)
    draft.carry(f"{KEY}.trust_remote_code", "trust_remote_code", bool)
    if settings.read("use_peft", bool):
        _import_adapters(draft, path)
    else:
        train_any_tower(draft, "actor", path, remark="TRL trains a vision tower too")
    _import_balance_loss(draft, path)
    config = read_model_config(path) or {}
    if any(value for name, value in config.items() if name.endswith(("dropout", "pdrop"))):
        draft.note("This model's config has dropout, which TRL applies as it trains. Here it is always off.")
    dtype = settings.read_choice("dtype", {name: name for name in ("float32", "bfloat16", "auto", None)})
    if settings.read("bf16", bool | None) is False and dtype == "float32":
        draft.set("dtype", "float32", "bf16", "dtype")

    draft.carry(f"{KEY}.lr", "learning_rate", NonNegativeFloat)
    betas = ["adam_beta1", "adam_beta2"]
    draft.set(f"{KEY}.betas", [settings.read(name, float) for name in betas], *betas)
    draft.carry(f"{KEY}.eps", "adam_epsilon", float)
    draft.carry(f"{KEY}.weight_decay", "weight_decay", NonNegativeFloat)
    draft.set(f"{KEY}.max_grad_norm", settings.read("max_grad_norm", float | None) or None, "max_grad_norm")
    _import_schedule(draft, batches)


def _import_adapters(draft: JobDraft, path: str) -> None:
    settings = draft.settings
    draft.carry(f"{KEY}.lora.rank", "lora_r", int)
    draft.carry(f"{KEY}.lora.alpha", "lora_alpha", float)
    if not settings.read("disable_dropout", bool):
        settings.require("lora_dropout", [0], "Dropout is always off here. Add --lora_dropout 0.")
    source = "lora_target_modules"
    if settings.read(source) is None:
        if guess_model_config(path).get("model_type") not in QUERY_AND_VALUE_TYPES:
            settings.refuse(source, "We do not know PEFT's choice for this model. Name the modules.")
        draft.set(f"{KEY}.lora.targets", ["q_proj", "v_proj"], remark="as PEFT chooses for this model")
        return
    # TRL's own examples write `"q_proj", "v_proj"` in the shell.
    targets = [name.removesuffix(",") for name in as_list(settings.read(source, str | list[str]))]
    if targets != ["all-linear"]:
        draft.set(f"{KEY}.lora.targets", targets, source)
    elif may_have_tower(path):
        settings.refuse(source, "We put no adapters on a vision tower. List the other modules.")


def _import_balance_loss(draft: JobDraft, path: str) -> None:
    """TRL adds it to any model with experts, with the weight in its config."""
    settings = draft.settings
    source = "router_aux_loss_coef"
    if settings.read(source) is not None:
        draft.carry(f"{KEY}.balance_coef", source, NonNegativeFloat)
        return
    config = read_model_config(path)
    if config is not None:
        draft.set(f"{KEY}.balance_coef", (config.get("text_config") or config).get(source), source)
    elif guess_model_config(path).get("model_type") not in set(QUERY_AND_VALUE_TYPES) - {"mixtral"}:
        draft.note(
            f"The model's config.json is not here. If it has a {source}, set that as {KEY}.balance_coef."
        )


def _import_schedule(draft: JobDraft, batches: Batches) -> None:
    settings = draft.settings
    schedule = settings.read_choice("lr_scheduler_type", _SCHEDULES)
    draft.set(f"{KEY}.schedule", schedule, "lr_scheduler_type")
    options = dict(
        settings.read("lr_scheduler_kwargs", dict[str, float] | Json[dict[str, float]] | None) or {}
    )
    lowest = options.pop("min_lr_rate", 0.0)
    if "min_lr" in options:
        lowest = options.pop("min_lr") / (settings.read("learning_rate", float) or 1)
    if options:
        settings.refuse("lr_scheduler_kwargs", "We take only min_lr and min_lr_rate.")
    draft.set(f"{KEY}.min_lr_ratio", lowest, "lr_scheduler_kwargs")
    if settings.read("lr_scheduler_type") == "constant":
        return
    has_warmup = _import_warmup(draft, batches)
    if batches.updates > 1:
        note_schedule_by_steps(draft)
    elif has_warmup:
        draft.set(f"{KEY}.warmup_from_zero", True, remark="TRL's first update has a learning rate of 0")


def _import_warmup(draft: JobDraft, batches: Batches) -> bool:
    settings = draft.settings
    # Before transformers 5, a share of the run had a name of its own.
    source = "warmup_ratio" if settings.given.get("warmup_ratio") else "warmup_steps"
    length: Any = settings.read(source, NonNegativeFloat)
    run_updates = settings.read("max_steps", int)
    if length < 1 and run_updates <= 0:
        draft.set(f"{KEY}.warmup_ratio", length, source)
    else:
        updates = length if length >= 1 else math.ceil(length * run_updates)
        draft.set(f"{KEY}.warmup_steps", batches.count_steps(updates), source)
    return length > 0
