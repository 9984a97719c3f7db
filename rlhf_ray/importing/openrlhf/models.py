"""OpenRLHF's models and optimizers, as the job's `models` and `rewards`."""

import re
from contextlib import suppress
from pathlib import Path

from pydantic import NonNegativeFloat

from ...util.trees import as_list
from ..common_keys import (
    may_have_tower,
    note_package,
    note_schedule_by_steps,
    read_model_config,
    train_any_tower,
)
from ..draft import JobDraft

_SCHEDULES = {
    "cosine_with_min_lr": "cosine",
    "cosine": "cosine",
    "linear": "linear",
    "constant": "constant",
    "constant_with_warmup": "constant",
}


def import_models(draft: JobDraft) -> None:
    settings = draft.settings
    path = settings.read_required("actor.model_name_or_path")
    draft.set("models.actor.path", draft.locate_model(path), "actor.model_name_or_path")
    balance_coef = settings.read("actor.aux_loss_coef", NonNegativeFloat)
    if balance_coef or (read_model_config(path) or {}).get("output_router_logits"):
        draft.set("models.actor.balance_coef", balance_coef, "actor.aux_loss_coef")
    has_images = settings.read("data.max_images_per_prompt", int) > 0
    if settings.read("ds.lora.rank", int) > 0:
        _import_adapters(draft, "actor", path)
    elif has_images and not settings.read("actor.freeze_visual_encoder", bool):
        train_any_tower(draft, "actor", path, "actor.freeze_visual_encoder")
    _import_optimizer(draft, "actor")

    if draft.entries["algorithm.name"].value != "ppo":
        settings.ignore_section("critic")
        return
    # By default the critic starts from the reward model, if there is one.
    sources = ["critic.model_name_or_path", "reward.model_name_or_path", "actor.model_name_or_path"]
    if has_own_rewards(draft):
        sources.remove("reward.model_name_or_path")
    source = next(source for source in sources if settings.read(source, str | None))
    critic_path = settings.read(source, str).split(",")[0]
    draft.set("models.critic.path", draft.locate_model(critic_path), source)
    if settings.read("ds.lora.rank", int) > 0:
        _import_adapters(draft, "critic", critic_path)
    _import_optimizer(draft, "critic")


def has_own_rewards(draft: JobDraft) -> bool:
    """Whether a function, a server or an agent takes the place of the reward model."""
    return bool(draft.settings.read("reward.remote_url") or draft.settings.read("train.agent_func_path"))


def import_rewards(draft: JobDraft) -> None:
    settings = draft.settings
    if settings.read("train.agent_func_path"):
        agent = draft.locate_file(settings.read("train.agent_func_path", str))
        draft.set("generation.environment", f"{agent}:AgentExecutor", "train.agent_func_path")
        _note_own_imports(draft, settings.read("train.agent_func_path", str))
        draft.note(
            "The episodes of a group start from one seed here, and an agent's `extra_logs` are not kept."
        )
    elif settings.read("reward.remote_url"):
        first, *others = settings.read("reward.remote_url", str).split(",")
        reward = (
            {"function": f"{draft.locate_file(first)}:reward_func"}
            if first.endswith(".py")
            else {"url": first}
        )
        draft.set("rewards", [reward], "reward.remote_url")
        _note_own_imports(draft, first)
        if others:
            draft.note(
                "OpenRLHF shares its samples among several reward servers. Here the first gets them all."
            )
    else:
        path = settings.read_required("reward.model_name_or_path")
        if "," in path:
            settings.refuse(
                "reward.model_name_or_path", "Give one model, and add any others to the job's rewards."
            )
        draft.set("rewards", [{"model": draft.locate_model(path)}], "reward.model_name_or_path")
    if settings.read("reward.normalize_enable", bool):
        _check_normalisation(draft)


def _note_own_imports(draft: JobDraft, path: str) -> None:
    """OpenRLHF pins other releases of transformers and Ray than we need."""
    with suppress(OSError):
        if re.search(rb"^\s*(from|import) openrlhf", Path(path).read_bytes(), re.MULTILINE):
            note_package(draft, "openrlhf", "--no-deps openrlhf pylatexenc")


def _check_normalisation(draft: JobDraft) -> None:
    """It takes a mean and a deviation from a classifier's config, and so does nothing where that has none."""
    settings = draft.settings
    paths = [settings.peek("critic.model_name_or_path")]
    if not has_own_rewards(draft):
        paths.append(settings.peek("reward.model_name_or_path"))
    for path in filter(None, paths):
        config = read_model_config(path)
        if config is None or "mean" in config:
            settings.refuse(
                "reward.normalize_enable",
                "We do not rescale a critic's values. To rescale the reward, take `mean` and `std` from its "
                "config.json, and set algorithm.reward_bias to the first and reward_scale to 1 over the second.",
            )


def _import_adapters(draft: JobDraft, role: str, path: str) -> None:
    settings = draft.settings
    draft.carry(f"models.{role}.lora.rank", "ds.lora.rank", int)
    draft.carry(f"models.{role}.lora.alpha", "ds.lora.alpha", float)
    targets = as_list(settings.read("ds.lora.target_modules", str | list[str]))
    if targets != ["all-linear"]:
        draft.set(f"models.{role}.lora.targets", targets, "ds.lora.target_modules")
    elif may_have_tower(path):
        settings.refuse(
            "ds.lora.target_modules", "We put no adapters on a vision tower. List the other modules."
        )
    settings.require("ds.lora.dropout", [0], "Dropout is always off here.")


def _import_optimizer(draft: JobDraft, role: str) -> None:
    settings = draft.settings
    key = f"models.{role}"
    draft.carry(f"{key}.lr", f"{role}.adam.lr", NonNegativeFloat)
    draft.carry(f"{key}.betas", f"{role}.adam.betas", list[float])
    draft.carry(f"{key}.eps", f"{role}.adam.eps", float)
    draft.carry(f"{key}.weight_decay", f"{role}.adam.weight_decay", NonNegativeFloat)
    draft.set(f"{key}.max_grad_norm", settings.read(f"{role}.max_norm", float) or None, f"{role}.max_norm")

    source = f"{role}.lr_scheduler"
    draft.set(f"{key}.schedule", settings.read_choice(source, _SCHEDULES), source)
    if settings.read(source) == "constant":
        return
    if settings.read(source) == "cosine_with_min_lr":
        draft.carry(f"{key}.min_lr_ratio", f"{role}.min_lr_ratio", float)
    draft.carry(f"{key}.warmup_ratio", f"{role}.lr_warmup_ratio", float)
    updates = [draft.entries.get(f"algorithm.{name}") for name in ("minibatches", "update_epochs")]
    if any(entry and entry.value > 1 for entry in updates):
        note_schedule_by_steps(draft)
    elif settings.read(f"{role}.lr_warmup_ratio", float):
        draft.set(f"{key}.warmup_from_zero", True, remark="OpenRLHF's first update has a learning rate of 0")
