"""The flags of OpenRLHF before 0.10, which had no dots, and what each is called now."""

from typing import Any

from pydantic import PositiveInt

from ...settings import parse_settings
from .table import ADVANTAGE


def _keep_names(section: str, names: str, old_start: str = "") -> dict[str, str]:
    return {old_start + name: f"{section}.{name}" for name in names.split()}


def _for_both_models(name: str) -> str:
    return f"actor.{name} critic.{name}"


# By old name. One that set two things has both.
NEW_NAMES = {
    **_keep_names("actor", "num_nodes num_gpus_per_node", "actor_"),
    **_keep_names("ref", "num_nodes num_gpus_per_node", "ref_"),
    **_keep_names("critic", "num_nodes num_gpus_per_node", "critic_"),
    **_keep_names("reward", "num_nodes num_gpus_per_node clip_range", "reward_"),
    **_keep_names("vllm", "num_engines tensor_parallel_size sync_backend sync_with_ray", "vllm_"),
    **_keep_names("vllm", "enable_sleep gpu_memory_utilization", "vllm_"),
    **_keep_names("vllm", "enable_prefix_caching enforce_eager"),
    **_keep_names("actor", "eps_clip eps_clip_low_high dual_clip policy_loss_type aux_loss_coef"),
    **_keep_names("critic", "value_clip save_value_network"),
    **_keep_names("reward", "overlong_buffer_len overlong_penalty_factor stop_properly_penalty_coef"),
    **_keep_names(ADVANTAGE, "gamma lambd"),
    **_keep_names("algo.kl", "target horizon estimator", "kl_"),
    **_keep_names("data", "max_len max_samples prompt_split input_key label_key input_template"),
    **_keep_names("data", "apply_chat_template disable_fast_tokenizer dataloader_num_workers"),
    **_keep_names(
        "rollout", "max_new_tokens n_samples_per_prompt temperature top_p vllm_generate_batch_size"
    ),
    **_keep_names("rollout", "batch_size max_tokens_per_gpu", "rollout_"),
    **_keep_names("train", "batch_size max_tokens_per_gpu", "train_"),
    **_keep_names("train", "colocate_actor_ref colocate_critic_reward async_queue_size enable_ema ema_beta"),
    **_keep_names("train", "num_episodes max_epochs seed agent_func_path"),
    **_keep_names("eval", "dataset split steps temperature n_samples_per_prompt", "eval_"),
    **_keep_names("ckpt", "save_steps best_metric_key"),
    **_keep_names(
        "ds", "zero_stage deepcompile param_dtype zpg adam_offload attn_implementation use_liger_kernel"
    ),
    **_keep_names(
        "ds", "grad_accum_dtype overlap_comm packing_samples load_in_4bit ring_attn_size value_head_prefix"
    ),
    **_keep_names("ds.lora", "rank alpha dropout", "lora_"),
    **_keep_names("logger.wandb", "org group project run_name", "wandb_"),
    "pretrain": "actor.model_name_or_path",
    "critic_pretrain": "critic.model_name_or_path",
    "reward_pretrain": "reward.model_name_or_path",
    "remote_rm_url": "reward.remote_url",
    "normalize_reward": "reward.normalize_enable",
    "ref_reward_offload": "ref.offload reward.offload",
    "actor_learning_rate": "actor.adam.lr",
    "critic_learning_rate": "critic.adam.lr",
    "adam_betas": _for_both_models("adam.betas"),
    "l2": _for_both_models("adam.weight_decay"),
    "max_norm": _for_both_models("max_norm"),
    "lr_scheduler": _for_both_models("lr_scheduler"),
    "lr_warmup_ratio": _for_both_models("lr_warmup_ratio"),
    "entropy_loss_coef": "actor.entropy_coef",
    "freezing_actor_steps": "critic.freezing_steps",
    "gradient_checkpointing": "actor.gradient_checkpointing_enable",
    "gradient_checkpointing_use_reentrant": "actor.gradient_checkpointing_reentrant",
    "advantage_estimator": f"{ADVANTAGE}.estimator",
    "no_advantage_std_norm": f"{ADVANTAGE}.no_std_norm",
    "enable_vllm_is_correction": f"{ADVANTAGE}.is_correction_enable",
    "vllm_is_correction_type": f"{ADVANTAGE}.is_correction_type",
    "vllm_is_truncated_threshold": f"{ADVANTAGE}.is_correction_threshold",
    "init_kl_coef": "algo.kl.init_coef",
    "use_kl_loss": "algo.kl.use_loss",
    "dynamic_filtering": "algo.dynamic_filtering_enable",
    "dynamic_filtering_reward_range": "algo.dynamic_filtering_range",
    "prompt_data": "data.prompt_dataset",
    "prompt_data_probs": "data.prompt_probs",
    "micro_rollout_batch_size": "rollout.micro_batch_size",
    "micro_train_batch_size": "train.micro_batch_size",
    "colocate_all_models": "train.colocate_all",
    "async_train": "train.async_enable",
    "partial_rollout": "train.partial_rollout_enable",
    "use_dynamic_batch": "train.dynamic_batch_enable",
    "full_determinism": "train.full_determinism_enable",
    "save_path": "ckpt.output_dir",
    "ckpt_path": "ckpt.path",
    "save_hf_ckpt": "ckpt.save_hf",
    "disable_ds_ckpt": "ckpt.disable_ds",
    "max_ckpt_num": "ckpt.max_num",
    "max_ckpt_mem": "ckpt.max_mem",
    "load_checkpoint": "ckpt.load_enable",
    "use_ds_universal_ckpt": "ds.use_universal_ckpt",
    "deepspeed_enable_sleep": "ds.enable_sleep",
    "ds_tensor_parallel_size": "ds.tensor_parallel_size",
    "ring_head_stride": "ds.ring_attn_head_stride",
    "target_modules": "ds.lora.target_modules",
    "logging_steps": "logger.logging_steps",
    "use_wandb": "logger.wandb.key",
    "use_tensorboard": "logger.tensorboard_dir",
}
# Before 0.9, a prompt and a response each had a limit of their own.
OLD_LENGTH_TOKENS = 1024


def rename_flat_flags(flags: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns the flags under today's names and, by those names, how this user spells them."""
    spellings = {}
    if "pretrain" in flags:
        spellings = {new: old for old, names in NEW_NAMES.items() for new in names.split()}
    renamed = {}
    for old, value in flags.items():
        for new in NEW_NAMES.get(old, old).split():
            renamed[new] = value
            spellings[new] = old
    if "prompt_max_len" in flags or "generate_max_len" in flags:
        prompt_tokens = _pop_length(renamed, "prompt_max_len")
        response_tokens = _pop_length(renamed, "generate_max_len")
        if "rollout.max_new_tokens" not in renamed:
            renamed["rollout.max_new_tokens"] = response_tokens
            spellings["rollout.max_new_tokens"] = "generate_max_len"
        if "data.max_len" not in renamed:
            renamed["data.max_len"] = prompt_tokens + response_tokens
            spellings["data.max_len"] = "prompt_max_len"
    return renamed, spellings


def _pop_length(flags: dict[str, Any], name: str) -> int:
    return parse_settings(PositiveInt, flags.pop(name, OLD_LENGTH_TOKENS), f"--{name}")
