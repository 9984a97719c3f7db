"""TRL's defaults, and what each of its other flags is to us. The tests hold this to TRL's own dataclasses."""

from typing import Any

from ..peer_settings import PeerTable, Unsupported, match_any

DEFAULTS: dict[str, Any] = {
    "model_name_or_path": None,
    "model_revision": None,
    "trust_remote_code": False,
    "dtype": "float32",
    "bf16": None,
    "use_cpu": False,
    "router_aux_loss_coef": None,
    "use_peft": False,
    "lora_r": 16,
    "lora_alpha": 32,
    "lora_dropout": 0.05,
    "lora_target_modules": None,
    "disable_dropout": False,
    "sync_ref_model": False,
    "ref_model_mixup_alpha": 0.6,
    "ref_model_sync_steps": 512,
    "learning_rate": 1e-6,
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "adam_epsilon": 1e-8,
    "weight_decay": 0.0,
    "max_grad_norm": 1.0,
    "lr_scheduler_type": "linear",
    "lr_scheduler_kwargs": None,
    "warmup_steps": 0,
    "dataset_name": None,
    "dataset_config": None,
    "dataset_train_split": "train",
    "dataset_test_split": "test",
    "datasets": [],
    "shuffle_dataset": True,
    "chat_template_kwargs": None,
    "reward_funcs": None,
    "reward_model_name_or_path": None,
    "reward_weights": None,
    "num_generations": 8,
    "num_generations_eval": None,
    "max_completion_length": 512,
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "generation_kwargs": None,
    "per_device_train_batch_size": 8,
    "gradient_accumulation_steps": 1,
    "generation_batch_size": None,
    "steps_per_generation": None,
    "num_iterations": 1,
    "num_train_epochs": 3.0,
    "max_steps": -1,
    "beta": 0.0,
    "use_bias_correction_kl": True,
    "epsilon": 0.2,
    "epsilon_high": None,
    "delta": None,
    "loss_type": "dapo",
    "importance_sampling_level": "token",
    "scale_rewards": "group",
    "mask_truncated_completions": False,
    "entropy_coef": 0.0,
    "sapo_temperature_pos": 1.0,
    "sapo_temperature_neg": 1.05,
    "use_vllm": False,
    "vllm_mode": "colocate",
    "vllm_enable_sleep_mode": False,
    "vllm_tensor_parallel_size": 1,
    "vllm_gpu_memory_utilization": 0.3,
    "vllm_importance_sampling_correction": True,
    "vllm_importance_sampling_mode": "sequence_mask",
    "vllm_importance_sampling_clip_max": 3.0,
    "vllm_importance_sampling_clip_min": None,
    "vllm_importance_sampling_cap": None,
    "gradient_checkpointing": None,
    "deepspeed": None,
    "fsdp": None,
    "seed": 42,
    "output_dir": None,
    "eval_strategy": "no",
    "eval_steps": None,
    "logging_steps": 10,
    "save_strategy": "steps",
    "save_steps": 500,
    "save_total_limit": None,
    "report_to": "none",
    "run_name": None,
    "push_to_hub": False,
}

# Where a command has other defaults, or more settings.
COMMAND_DEFAULTS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "rloo": {"num_generations": 2, "beta": 0.05},
}

_NO_QUANTISATION = Unsupported((False,), "We train no quantised weights.")
_PLAIN_ADAPTERS = "We have only plain LoRA, on linear modules."

UNSUPPORTED = {
    "optim": Unsupported(("adamw_torch_fused", "adamw_torch", "adamw_apex_fused"), "We have only AdamW."),
    "optim_args": Unsupported((None,), "We have only AdamW."),
    "fp16": Unsupported((False,), "On GPUs we compute in bfloat16, or with `dtype` in float32."),
    "mixed_precision": Unsupported(
        (None, "bf16", "no"), "On GPUs we compute in bfloat16, or with `dtype` in float32."
    ),
    "load_in_4bit": _NO_QUANTISATION,
    "load_in_8bit": _NO_QUANTISATION,
    "use_rslora": Unsupported(
        (False,), "Set --lora_alpha to its own value times the root of the rank instead."
    ),
    "use_dora": Unsupported((False,), _PLAIN_ADAPTERS),
    "lora_target_parameters": Unsupported((None,), _PLAIN_ADAPTERS),
    "lora_modules_to_save": Unsupported((None,), _PLAIN_ADAPTERS),
    "model_init_kwargs": Unsupported(
        (None,), "Give --dtype, --model_revision and --trust_remote_code instead."
    ),
    "neftune_noise_alpha": Unsupported((None,), "We add no noise to embeddings."),
    "min_p": Unsupported((None, 0), "We sample with a temperature, top-k and top-p."),
    "repetition_penalty": Unsupported((1.0,), "We have no such penalty."),
    "vllm_structured_outputs_regex": Unsupported((None,), "We train on unconstrained samples."),
    "multi_objective_aggregation": Unsupported(("sum_then_normalize",), "We sum the rewards first."),
    "top_entropy_quantile": Unsupported((1.0,), "We train on every sampled token."),
    "use_adaptive_entropy": Unsupported((False,), "Our entropy bonus has a fixed weight."),
    "off_policy_mask_threshold": Unsupported((None,), "We have no such mask."),
    "normalize_advantages": Unsupported((False,), "Ours standardises over tokens, and TRL's over samples."),
    "reward_clip_range": Unsupported((None,), "Clip the reward in its function."),
    "test_split_size": Unsupported((None,), "We split no data. Give held-out rows as data.eval."),
    "resume_from_checkpoint": Unsupported(
        (None, False), "We cannot resume TRL's checkpoints. Give one as the model's path."
    ),
    "load_best_model_at_end": Unsupported((False,), "Set keep_best in the job instead."),
}

PLANNED = match_any(
    "per_device_eval_batch_size gradient_checkpointing* activation_checkpointing* torch_compile* use_liger_kernel",
    "liger_kernel_config use_cache torch_empty_cache_steps auto_find_batch_size attn_implementation tf32",
    "accelerator_config parallelism_config dataloader_* ddp_* fsdp* deepspeed* local_rank",
    "average_tokens_across_devices",
    "ds3_gather_for_generation pad_to_multiple_of cache_implementation cast_lm_head_to_fp32 ignore_bias_buffers",
    "vllm_(mode|model_impl|enable_sleep_mode|server_*|group_port|gpu_memory_utilization|max_model_length)",
    "vllm_tensor_parallel_size use_transformers_* transformers_continuous_batching_config (dataset_|)streaming",
    # Those of torchrun and accelerate.
    "standalone node_rank master_(addr|port) rdzv_* machine_rank main_process_(ip|port) multi_gpu use_(deepspeed|fsdp)",
    "zero_stage dynamo_backend",
)

IDLE = match_any(
    "logging_* log_* include_* disable_tqdm project trackio_* hub_* num_completions_to_print debug skip_memory_metrics",
    "eval_(delay|on_start|do_concat_batches|use_gather_object|accumulation_steps) (bf16|fp16)_full_eval",
    "prediction_loss_only batch_eval_metrics metric_for_best_model greater_is_better do_(train|eval|predict)",
    "save_(only_model|on_each_node) enable_jit_checkpoint ignore_data_skip restore_callback_states_from_checkpoint",
    "full_determinism data_seed remove_unused_columns label_(names|smoothing_factor) train_sampling_strategy",
    "length_column_name optim_target_modules lora_task_type *bnb_* vespo_* entropy_(coef_*|target) env",
    "max_tool_calling_iterations overwrite_output_dir",
)

TABLE = PeerTable(
    name="TRL",
    release="1.20",
    flag_prefix="--",
    defaults=DEFAULTS,
    unsupported=UNSUPPORTED,
    planned=PLANNED,
    idle=IDLE,
)
