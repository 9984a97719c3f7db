"""verl's actor and critic, with their optimizers, as the keys under `models`."""

import re

from pydantic import NonNegativeFloat

from ..common_keys import guess_model_config, may_have_tower, read_model_config, train_any_tower
from ..draft import JobDraft
from .arguments import find_engine
from .table import ACTOR, ENGINE_DEFAULTS, MODEL, ROLLOUT

# What PEFT's `exclude_modules` must match to keep adapters off a tower, and what it must not.
_TOWER_MODULE = "model.visual.blocks.0.attn.qkv"
_ATTENTION_MODULES = [f"model.language_model.layers.0.self_attn.{letter}_proj" for letter in "qkvo"]
_FFN_MODULES = [f"model.language_model.layers.0.mlp.{name}_proj" for name in ("gate", "up", "down")]


def import_models(draft: JobDraft) -> None:
    settings = draft.settings
    engine = find_engine(settings.given)
    if engine not in ENGINE_DEFAULTS:
        name = "model_engine" if "model_engine" in settings.given else f"{ACTOR}.strategy"
        settings.refuse(name, f"We know the defaults of {', '.join(ENGINE_DEFAULTS)}.")
    _import_model(draft, "actor", MODEL, ACTOR, engine)
    if draft.entries["algorithm.name"].value == "ppo":
        _import_model(draft, "critic", "critic.model", "critic", engine)
    else:
        settings.require("critic.enable", [None, False], "Only the estimator gae has a critic here.")
        settings.ignore_section("critic")
    _import_own_head(draft)


def _import_model(draft: JobDraft, role: str, model: str, trainer: str, engine: str) -> None:
    settings = draft.settings
    path = settings.read_required(f"{model}.path")
    draft.set(f"models.{role}.path", draft.locate_model(path), f"{model}.path")
    draft.carry(f"models.{role}.trust_remote_code", f"{model}.trust_remote_code", bool)
    for name in ("tokenizer_path", "hf_config_path"):
        settings.require(f"{model}.{name}", [None, path], "We read that from the model's own folder.")
    if settings.read(f"{model}.lora_rank", int) > 0:
        _import_adapters(draft, role, model, path)
    elif not settings.read(f"{ACTOR}.freeze_vision_tower", bool):
        train_any_tower(draft, role, path, f"{ACTOR}.freeze_vision_tower")
    if (read_model_config(path) or {}).get("output_router_logits"):
        draft.set(f"models.{role}.balance_coef", 0.0, remark="verl adds no load-balancing loss")
    z_loss = f"{trainer}.megatron.override_transformer_config.moe_z_loss_coeff"
    if settings.read(z_loss):
        draft.carry(f"models.{role}.router_z_coef", z_loss, float)
    if settings.peek(f"{trainer}.megatron.use_dist_checkpointing", bool | None):
        draft.note(
            f"The {role} starts from the weights in its model's path, and not from Megatron's dist_checkpointing_path. "
            "If those differ, convert them to transformers' format, and give that folder."
        )
    _check_positions(draft, model, path)
    _import_optimizer(draft, role, trainer)
    _import_schedule(draft, role, f"{trainer}.optim", engine)


def _check_positions(draft: JobDraft, model: str, path: str) -> None:
    """Another number of positions changes nothing, if sequences fit the model's own and its RoPE is not scaled."""
    settings = draft.settings
    for section in ("override_config", "override_config.model_config"):
        source = f"{model}.{section}.max_position_embeddings"
        if settings.read(source) is None:
            continue
        config = guess_model_config(path)
        config = config.get("text_config") or config
        rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
        is_scaled = rope.get("rope_type", rope.get("type")) in ("dynamic", "longrope", "yarn")
        longest = sum(settings.peek(f"{ROLLOUT}.{part}_length", int) for part in ("prompt", "response"))
        if is_scaled or longest > config.get("max_position_embeddings", 0):
            settings.refuse(
                source, "We read the model's own config.json. Change it in a copy of the model's folder."
            )


def _import_adapters(draft: JobDraft, role: str, model: str, path: str) -> None:
    settings = draft.settings
    draft.carry(f"models.{role}.lora.rank", f"{model}.lora_rank", int)
    draft.carry(f"models.{role}.lora.alpha", f"{model}.lora_alpha", float)
    targets = settings.read(f"{model}.target_modules", str | list[str])
    if isinstance(targets, list):
        draft.set(f"models.{role}.lora.targets", targets, f"{model}.target_modules")
    else:
        settings.require(f"{model}.target_modules", ["all-linear"], "Give all-linear, or a list of names.")
    source = f"{model}.exclude_modules"
    excluded = settings.read(source)
    if excluded and not _excludes_only_tower(excluded):
        settings.refuse(source, "We can leave out only the vision tower. List the others in target_modules.")
    elif not excluded and targets == "all-linear" and may_have_tower(path):
        settings.refuse(source, "We put no adapters on a vision tower. Set it to '.*visual.*'.")


def _excludes_only_tower(pattern: object) -> bool:
    try:
        excluded = re.compile(pattern)  # type: ignore[call-overload]
    except (re.error, TypeError):
        return False
    return bool(excluded.fullmatch(_TOWER_MODULE)) and not any(
        map(excluded.fullmatch, _ATTENTION_MODULES + _FFN_MODULES)
    )


def _import_optimizer(draft: JobDraft, role: str, trainer: str) -> None:
    settings = draft.settings
    optimizer = f"{trainer}.optim"
    draft.carry(f"models.{role}.lr", f"{optimizer}.lr", NonNegativeFloat)
    draft.carry(f"models.{role}.betas", f"{optimizer}.betas", list[float])
    draft.carry(f"models.{role}.weight_decay", f"{optimizer}.weight_decay", NonNegativeFloat)
    for name in ("eps", "adam_eps"):
        if f"{optimizer}.override_optimizer_config.{name}" in settings.given:
            draft.carry(f"models.{role}.eps", f"{optimizer}.override_optimizer_config.{name}", float)
    # Earlier releases read the first under FSDP.
    clip_source = f"{trainer}.grad_clip"
    if settings.is_changed(f"{optimizer}.clip_grad") or not settings.is_changed(clip_source):
        clip_source = f"{optimizer}.clip_grad"
    draft.set(f"models.{role}.max_grad_norm", settings.read(clip_source, float) or None, clip_source)


def _import_schedule(draft: JobDraft, role: str, optimizer: str, engine: str) -> None:
    settings = draft.settings
    key = f"models.{role}"
    schedules = {"constant": "constant", "cosine": "cosine", "linear": "linear"}
    source = f"{optimizer}.lr_scheduler_type"
    if engine == "megatron":
        source = f"{optimizer}.lr_decay_style"
    elif settings.read(f"{optimizer}.warmup_style"):
        source = f"{optimizer}.warmup_style"
    schedule = settings.read_choice(source, schedules)
    draft.set(f"{key}.schedule", schedule, source)

    has_ratio = False
    if (settings.read(f"{optimizer}.lr_warmup_steps", int | None) or 0) > 0:
        draft.carry(f"{key}.warmup_steps", f"{optimizer}.lr_warmup_steps", int)
    else:
        draft.carry(f"{key}.warmup_ratio", f"{optimizer}.lr_warmup_steps_ratio", float)
        has_ratio = settings.read(f"{optimizer}.lr_warmup_steps_ratio", float) > 0
    if has_ratio or f"{key}.warmup_steps" in draft.entries:
        draft.set(f"{key}.warmup_from_zero", True, remark="verl's first step has a learning rate of 0")
    if has_ratio or schedule != "constant":
        has_own_end = engine == "megatron" and settings.read(f"{optimizer}.lr_decay_steps")
        end = f"{optimizer}.lr_decay_steps" if has_own_end else "trainer.total_training_steps"
        draft.carry(f"{key}.decay_steps", end, int | None)
    if schedule == "constant":
        return
    if engine == "dp":
        lowest = f"{optimizer}.min_lr_ratio"
        draft.set(f"{key}.min_lr_ratio", settings.read(lowest, float | None) or 0.0, lowest)
    elif lr := settings.read(f"{optimizer}.lr", float):
        lowest = f"{optimizer}.min_lr" if engine == "megatron" else f"{optimizer}.lr_min"
        draft.set(f"{key}.min_lr_ratio", settings.read(lowest, float) / lr, lowest)


def _import_own_head(draft: JobDraft) -> None:
    settings = draft.settings
    if not settings.read(f"{MODEL}.mtp.enable", bool):
        return
    settings.require(
        f"{MODEL}.mtp.enable_train", [False], "A model's own head drafts here, but is not trained."
    )
    if settings.read(f"{MODEL}.mtp.enable_rollout", bool):
        draft.set("generation.drafter", "mtp", f"{MODEL}.mtp.enable_rollout")
