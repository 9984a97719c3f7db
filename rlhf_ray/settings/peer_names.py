"""What verl, OpenRLHF and TRL call our keys and values, so that an error can give ours."""

_PLANNED = "not needed, since the planner chooses it. To fix it yourself, see `plan` and docs/planner.md"

# fmt: off
_OURS = {
    "`algorithm.name`": "adv_estimator advantage_estimator",
    "`algorithm.name: grpo`": "group_norm",
    "`algorithm.name: ppo`": "gae",
    "`algorithm.name: distill`": "gkd opd distillation",
    "not needed, since dynamic sampling finds how many rows to draw": "gen_batch_size",
    "`algorithm.dynamic_sampling`, whose metric is `filter_on`": "filter_groups",
    "`algorithm.dynamic_sampling`": "dynamic_filtering dynamic_filtering_enable",
    "`algorithm.max_sampling_batches`": "max_num_gen_batches",
    "`algorithm.clip`": "clip_ratio clip_ratio_low eps_clip eps_clip_low_high epsilon cliprange",
    "`algorithm.clip_high`": "clip_ratio_high epsilon_high",
    "`algorithm.dual_clip`": "clip_ratio_c",
    "`algorithm.value_clip`": "cliprange_value",
    "`algorithm.mask_truncated`": "mask_truncated_completions overlong_filtering",
    "`algorithm.overlong_tokens`": "overlong_buffer overlong_buffer_cfg overlong_buffer_len",
    "`algorithm.overlong_scale`": "overlong_penalty_factor penalty_factor",
    "`algorithm.entropy_coef`": "entropy_coeff entropy_loss_coef",
    "`algorithm.kl_coef`": "beta kl_loss_coef init_kl_coef init_coef use_kl_loss kl_ctrl use_kl_in_reward",
    "`algorithm.kl_estimator`": "kl_loss_type kl_penalty",
    "`algorithm.kl_estimator: k3`": "low_var_kl",
    "`algorithm.reduction`": "loss_agg_mode",
    "`algorithm.reduction: token`": "token-mean",
    "`algorithm.reduction: sample`": "seq-mean-token-mean",
    "`algorithm.reduction: constant`": "seq-mean-token-sum-norm",
    "`algorithm.surrogate`, beside `reduction`": "loss_type loss_mode policy_loss policy_loss_type",
    "`algorithm: {name: grpo, surrogate: cispo}`": "cispo",
    "`algorithm: {name: grpo, surrogate: sapo, reduction: sample}`": "sapo",
    "`algorithm.sapo_tau`": "tau_pos tau_neg sapo_temperature_pos sapo_temperature_neg",
    "`algorithm.ratio`": "importance_sampling_level",
    "`algorithm.normalize_std`": "norm_adv_by_std_in_grpo scale_rewards",
    "`algorithm.importance_cap`": "rollout_correction rollout_is_threshold tis_imp_ratio_cap "
        "vllm_importance_sampling_cap vllm_importance_sampling_correction",
    "`algorithm.importance_level`, beside `importance_floor`": "rollout_is vllm_importance_sampling_mode",
    "`algorithm.gae_lambda`": "lam lambd",
    "`algorithm.update_epochs`": "ppo_epochs num_iterations num_ppo_epochs max_epochs",
    "`algorithm.minibatches`, a count of updates": "ppo_mini_batch_size steps_per_generation num_mini_batches",
    "`algorithm.max_staleness`": "staleness_threshold async_train async_training",
    "`models`, with `generation` and `algorithm`": "actor_rollout_ref",
    "`models.actor.path`": "pretrain model_name_or_path",
    "`models.teacher`": "teacher_model teacher_model_name_or_path",
    "`models.actor.lr`": "learning_rate actor_learning_rate",
    "`models.actor.schedule`": "lr_scheduler_type lr_scheduler",
    "`models.actor.warmup_steps`": "lr_warmup_steps",
    "`models.actor.max_grad_norm`": "grad_clip max_norm",
    "`models.actor.lora`": "lora_rank lora_r peft_config use_peft",
    "`models.actor.lora.rank`": "r",
    "`models.actor.lora.alpha`": "lora_alpha",
    "`models.actor.lora.targets`": "target_modules lora_target_modules",
    "`rewards`": "reward_funcs custom_reward_function remote_rm_url reward_pretrain",
    "`generation`": "rollout generation_kwargs",
    "`generation.samples_per_prompt`": "n num_generations n_samples_per_prompt",
    "`generation.max_new_tokens`": "max_response_length response_length max_completion_length generate_max_len",
    "`generation.engine: vllm`": "use_vllm",
    "`generation.drafter`": "speculative_config speculative_model draft_model assistant_model mtp",
    "not needed, since the planner chooses it. To fix it yourself, pin `draft_tokens` under `plan`":
        "num_speculative_tokens speculative_num_steps draft_tokens",
    "`generation.weight_dtype: fp8`": "quantization",
    "`generation.stop`": "stop_strings",
    "`generation.tools`": "tool_config_path function_tool_path",
    "`generation.environment`": "environment_factory agent_func_path",
    "`generation.max_turns`": "max_assistant_turns max_tool_calling_iterations multi_turn",
    "`generation.max_observation_tokens`": "max_tool_response_length",
    "`data.train`": "train_files prompt_data prompt_dataset dataset_name train_dataset",
    "`data.eval`": "val_files eval_dataset",
    "`data.weights`": "prompt_data_probs prompt_probs",
    "`data.max_rows`": "train_max_samples max_samples",
    "`data.columns.prompt`": "prompt_key input_key dataset_prompt_column",
    "`data.columns.images`": "image_key",
    "`data.max_image_pixels`": "max_pixels image_max_pixels",
    "not a key: the model's own preprocessor_config.json has the least size": "min_pixels image_min_pixels",
    "not a key: an image's path starts at the data file's folder, or at the working directory":
        "image_dir image_folder media_dir",
    "`models.actor.train_vision`, which is its opposite": "freeze_vision_tower freeze_vit",
    "`data.max_prompt_tokens`": "max_prompt_length prompt_max_len",
    "`data.overlong`": "filter_overlong_prompts truncation",
    "`data.chat`": "apply_chat_template",
    "`evaluation`": "val_kwargs",
    "`evaluation.samples_per_prompt`": "num_generations_eval eval_n_samples_per_prompt",
    "`batch_size`, in prompts": "train_batch_size rollout_batch_size generation_batch_size",
    "`steps`": "total_training_steps max_steps",
    "`epochs`": "total_epochs num_train_epochs num_episodes",
    "`eval_every`": "test_freq eval_steps",
    "`checkpoint_every`": "save_freq save_steps",
    "`keep_checkpoints`": "max_actor_ckpt_to_keep save_total_limit max_ckpt_num",
    "`keep_best`": "metric_for_best_model load_best_model_at_end",
    "`resume_from`": "resume_from_path resume_from_checkpoint",
    "`output`": "default_local_dir output_dir save_path",
    "`trackers`": "logger report_to use_wandb",
    "`cluster.nodes`": "nnodes",
    "`cluster.devices_per_node`": "n_gpus_per_node",
    _PLANNED: "ppo_micro_batch_size_per_gpu per_device_train_batch_size micro_train_batch_size use_dynamic_bsz "
        "gradient_accumulation_steps tensor_model_parallel_size vllm_tensor_parallel_size gpu_memory_utilization "
        "vllm_gpu_memory_utilization gradient_checkpointing enable_gradient_checkpointing zero_stage fsdp_config "
        "virtual_pipeline_model_parallel_size pipeline_model_parallel_size expert_model_parallel_size",
}
# fmt: on
_BY_PEER = {theirs: ours for ours, names in _OURS.items() for theirs in names.split()}


def peer_advice(name: object) -> str:
    """A sentence, or nothing if no peer has that name. It may be a dotted key or a flag."""
    ours = _BY_PEER.get(str(name).lstrip("-").rpartition(".")[2])
    return f"Here that is {ours}." if ours else ""
