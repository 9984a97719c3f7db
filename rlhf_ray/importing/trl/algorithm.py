"""The losses of TRL's GRPOTrainer and RLOOTrainer, as the keys under `algorithm`."""

from pydantic import NonNegativeFloat

from ..draft import JobDraft
from .batches import Batches

_REDUCTIONS = {
    "dapo": "token",
    "grpo": "sample",
    "dr_grpo": "constant",
    "bnpo": "token",
    "cispo": "token",
    "sapo": "sample",
    "luspo": "sum",
}
_SCALES = {"group": True, "none": False, "batch": "batch", True: True, False: False}
CISPO_LARGEST_WEIGHT = 5.0


def import_algorithm(draft: JobDraft, command: str, batches: Batches) -> None:
    settings = draft.settings
    draft.set("algorithm.name", "grpo", remark=f"trl {command}")
    draft.carry("algorithm.kl_coef", "beta", NonNegativeFloat)
    if command == "rloo":
        _import_rloo(draft, batches)
    else:
        _import_grpo(draft, batches)
    draft.carry("algorithm.mask_truncated", "mask_truncated_completions", bool)
    _import_importance_weights(draft, has_correction=command == "grpo")
    draft.set("algorithm.minibatches", batches.minibatches, "steps_per_generation", "generation_batch_size")
    draft.set("algorithm.update_epochs", batches.update_epochs, "num_iterations")
    if batches.minibatches > 1:
        draft.note(
            "A mini-batch takes its samples in order here, and its loss is a mean over its own tokens or samples. "
            "TRL shuffles the samples of a generation before it cuts them up."
        )
    if settings.read("sync_ref_model", bool):
        if settings.read("ref_model_sync_steps", int) != batches.updates:
            settings.refuse(
                "ref_model_sync_steps",
                f"Our reference moves after every step, so it must be {batches.updates}.",
            )
        draft.set(
            "models.ref.ema", 1 - settings.read("ref_model_mixup_alpha", float), "ref_model_mixup_alpha"
        )


def _import_rloo(draft: JobDraft, batches: Batches) -> None:
    remark = "as in trl rloo"
    draft.set("algorithm.baseline", "leave_one_out", remark=remark)
    draft.set("algorithm.normalize_std", False, remark=remark)
    draft.set("algorithm.reduction", "sum", remark=remark)
    if draft.settings.read("beta", float):
        draft.set("algorithm.kl_in", "reward", remark=remark)
        draft.set("algorithm.kl_estimator", "k1", remark=remark)
    if batches.updates > 1:
        source = "num_iterations" if batches.update_epochs > 1 else "steps_per_generation"
        draft.settings.refuse(
            source, "With several updates, TRL clips the product of a response's ratios. We do not."
        )


def _import_grpo(draft: JobDraft, batches: Batches) -> None:
    settings = draft.settings
    reduction = settings.read_choice("loss_type", _REDUCTIONS)
    loss = settings.read("loss_type")
    if loss == "bnpo" and batches.micro_batches > 1:
        settings.refuse("loss_type", "Its mean depends on how samples fall into micro-batches. Take dapo.")
    draft.set("algorithm.reduction", reduction, "loss_type")
    draft.set("algorithm.normalize_std", settings.read_choice("scale_rewards", _SCALES), "scale_rewards")
    level = settings.read_choice("importance_sampling_level", {"token": "token", "sequence": "sequence"})
    draft.set("algorithm.ratio", level, "importance_sampling_level")
    if settings.read("beta", float):
        draft.carry("algorithm.kl_by_ratio", "use_bias_correction_kl", bool)
    draft.carry("algorithm.entropy_coef", "entropy_coef", float)
    if settings.read("entropy_coef", float) and reduction != "token":
        settings.refuse(
            "entropy_coef", "Our entropy bonus takes the loss's own mean, and TRL's that over tokens."
        )

    if loss == "sapo":
        temperatures = ["sapo_temperature_pos", "sapo_temperature_neg"]
        draft.set("algorithm.surrogate", "sapo", "loss_type")
        draft.set("algorithm.sapo_tau", [settings.read(name, float) for name in temperatures], *temperatures)
    elif loss == "cispo":
        # TRL's epsilon_high is here the largest weight itself, and there is no smallest.
        largest = settings.read("epsilon_high", float | None) or CISPO_LARGEST_WEIGHT
        if largest <= 1:
            settings.refuse("epsilon_high", "With cispo it is the largest weight, which must be above 1.")
        draft.set("algorithm.surrogate", "cispo", "loss_type")
        draft.set("algorithm.clip", 1.0, "loss_type")
        draft.set("algorithm.clip_high", largest - 1, "epsilon_high")
    else:
        draft.carry("algorithm.clip", "epsilon", float)
        draft.carry("algorithm.clip_high", "epsilon_high", float | None)
        draft.carry("algorithm.dual_clip", "delta", float | None)


def _import_importance_weights(draft: JobDraft, has_correction: bool) -> None:
    settings = draft.settings
    switch = "vllm_importance_sampling_correction"
    if not (has_correction and settings.read("use_vllm", bool) and settings.read(switch, bool)):
        draft.set("algorithm.importance_cap", 0, remark="with these settings TRL has no importance weights")
        return
    mode = "vllm_importance_sampling_mode"
    modes = {
        f"{level}_{theirs}": (level, ours)
        for level in ("sequence", "token")
        for theirs, ours in (("mask", "mask"), ("truncate", "clamp"))
    }
    level, outside = settings.read_choice(mode, modes)
    cap = "vllm_importance_sampling_cap"
    if settings.read(cap) is None:
        cap = "vllm_importance_sampling_clip_max"
    floor = "vllm_importance_sampling_clip_min"
    draft.set("algorithm.importance_cap", settings.read_required(cap, float), cap)
    draft.set("algorithm.importance_floor", settings.read(floor, float | None) or 0.0, floor)
    draft.set("algorithm.importance_level", level, mode)
    draft.set("algorithm.importance_outside", outside, mode)
