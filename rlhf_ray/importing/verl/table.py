"""verl's defaults, and what each of its other settings is to us. The tests hold this to verl's own config files."""

from typing import Any

from ..peer_settings import PeerTable, Unsupported, match_any

ACTOR = "actor_rollout_ref.actor"
MODEL = "actor_rollout_ref.model"
ROLLOUT = "actor_rollout_ref.rollout"
CORRECTION = "algorithm.rollout_correction"


def _under(prefix: str, **values: Any) -> dict[str, Any]:
    return {f"{prefix}.{name}": value for name, value in values.items()}


def _optimizer_defaults(prefix: str, lr: float) -> dict[str, Any]:
    return _under(
        prefix,
        lr=lr,
        betas=[0.9, 0.999],
        weight_decay=0.01,
        clip_grad=1.0,
        lr_warmup_steps=-1,
        lr_warmup_steps_ratio=0.0,
        # FSDP's.
        lr_scheduler_type="constant",
        warmup_style=None,
        min_lr_ratio=0.0,
        # Megatron's.
        lr_decay_style="constant",
        lr_decay_steps=None,
        min_lr=0.0,
        # VeOmni's.
        lr_min=0.0,
    )


def _model_defaults(prefix: str) -> dict[str, Any]:
    return _under(
        prefix,
        path="~/models/deepseek-llm-7b-chat",
        trust_remote_code=False,
        tokenizer_path=None,
        hf_config_path=None,
        lora_rank=0,
        lora_alpha=16,
        target_modules="all-linear",
        exclude_modules=None,
    )


DEFAULTS = {
    "model_engine": "dp",
    **_under(
        "algorithm",
        adv_estimator="gae",
        gamma=1.0,
        lam=1.0,
        norm_adv_by_std_in_grpo=True,
        use_kl_in_reward=False,
        kl_penalty="kl",
    ),
    **_under("algorithm.kl_ctrl", type="fixed", kl_coef=0.001, horizon=10000, target_kl=0.1),
    **_under("algorithm.filter_groups", enable=False, metric="reward", max_num_gen_batches=0),
    **_under(CORRECTION, rollout_is=None, rollout_is_threshold=2.0),
    **_under(
        "data",
        train_files="~/data/rlhf/gsm8k/train.parquet",
        val_files="~/data/rlhf/gsm8k/test.parquet",
        train_max_samples=-1,
        val_max_samples=-1,
        prompt_key="prompt",
        reward_fn_key="data_source",
        image_key="images",
        max_prompt_length=512,
        max_response_length=512,
        train_batch_size=1024,
        shuffle=True,
        seed=None,
        filter_overlong_prompts=False,
        truncation="error",
    ),
    **_model_defaults(MODEL),
    **_under(MODEL, custom_chat_template=None, enable_gradient_checkpointing=True),
    **_under(f"{MODEL}.mtp", enable=False, enable_train=False, enable_rollout=False),
    **_optimizer_defaults(f"{ACTOR}.optim", lr=1e-6),
    **_under(
        ACTOR,
        strategy="fsdp",
        ppo_mini_batch_size=256,
        ppo_epochs=1,
        shuffle=False,
        clip_ratio=0.2,
        clip_ratio_low=0.2,
        clip_ratio_high=0.2,
        clip_ratio_c=3.0,
        tau_pos=1.0,
        tau_neg=1.05,
        loss_agg_mode="token-mean",
        loss_scale_factor=None,
        entropy_coeff=0,
        use_kl_loss=False,
        kl_loss_coef=0.001,
        kl_loss_type="low_var_kl",
        grad_clip=1.0,
        freeze_vision_tower=False,
        use_dynamic_bsz=False,
        use_prefix_grouper=False,
        ppo_max_token_len_per_gpu=16384,
        ppo_micro_batch_size_per_gpu=None,
        ulysses_sequence_parallel_size=1,
    ),
    f"{ACTOR}.policy_loss.loss_mode": "vanilla",
    **_under(
        f"{ACTOR}.fsdp_config", param_offload=False, optimizer_offload=False, ulysses_sequence_parallel_size=1
    ),
    **_under(
        f"{ACTOR}.veomni",
        param_offload=False,
        optimizer_offload=False,
        ulysses_parallel_size=1,
        expert_parallel_size=1,
    ),
    **_under(
        f"{ACTOR}.megatron",
        param_offload=False,
        optimizer_offload=False,
        tensor_model_parallel_size=1,
        pipeline_model_parallel_size=1,
        virtual_pipeline_model_parallel_size=None,
        context_parallel_size=1,
        expert_model_parallel_size=1,
    ),
    f"{ACTOR}.megatron.override_transformer_config.recompute_granularity": None,
    f"{ACTOR}.megatron.router_replay.mode": "disabled",
    f"{ACTOR}.veomni.router_replay.mode": "disabled",
    **_under(
        ROLLOUT,
        n=1,
        temperature=1.0,
        top_p=1,
        top_k=-1,
        prompt_length="${data.max_prompt_length}",
        response_length="${data.max_response_length}",
        ignore_eos=False,
        quantization=None,
        gpu_memory_utilization=0.5,
        free_cache_engine=True,
        tensor_model_parallel_size=2,
        pipeline_model_parallel_size=1,
        expert_parallel_size=1,
    ),
    **_under(f"{ROLLOUT}.val_kwargs", n=1, temperature=0, top_p=1.0, top_k=-1),
    **_under(
        f"{ROLLOUT}.multi_turn",
        enable=False,
        tool_config_path=None,
        function_tool_path=None,
        max_assistant_turns=None,
        max_user_turns=None,
        max_parallel_calls=1,
        max_tool_response_length=256,
        tool_response_truncate_side="middle",
        format="hermes",
    ),
    f"{ROLLOUT}.agent.default_agent_loop": "single_turn_agent",
    **_model_defaults("critic.model"),
    **_optimizer_defaults("critic.optim", lr=1e-5),
    **_under(
        "critic",
        enable=None,
        ppo_mini_batch_size=f"${{{ACTOR}.ppo_mini_batch_size}}",
        ppo_epochs=f"${{{ACTOR}.ppo_epochs}}",
        loss_agg_mode=f"${{{ACTOR}.loss_agg_mode}}",
        cliprange_value=0.5,
        grad_clip=1.0,
    ),
    **_under("reward.custom_reward_function", path=None, name="compute_score"),
    **_under("reward.reward_model", enable=False, model_path=None),
    **_under("reward.sandbox_fusion", url=None, max_concurrent=64, memory_limit_mb=1024),
    "reward.reward_manager.name": "naive",
    **_under(
        "trainer",
        use_v1=True,
        total_epochs=30,
        total_training_steps=None,
        project_name="verl_examples",
        experiment_name="gsm8k",
        logger=["console", "wandb"],
        nnodes=1,
        n_gpus_per_node=8,
        save_freq=-1,
        test_freq=-1,
        val_before_train=True,
        max_actor_ckpt_to_keep=None,
        default_local_dir="checkpoints/${trainer.project_name}/${trainer.experiment_name}",
    ),
}

# Where a `model_engine` has other defaults.
ENGINE_DEFAULTS: dict[str, dict[str, Any]] = {
    "dp": {},
    "megatron": {"model_engine": "megatron", f"{ACTOR}.strategy": "megatron"},
    "veomni": {
        "model_engine": "veomni",
        f"{ACTOR}.strategy": "veomni",
        f"{ACTOR}.optim.lr_scheduler_type": "cosine",
        "critic.optim.lr_scheduler_type": "cosine",
    },
}

_BFLOAT16 = Unsupported(("bfloat16", "bf16"), "On GPUs we compute in bfloat16, or with `dtype` in float32.")
_NO_QAT = Unsupported((False,), "We have no quantisation-aware training.")
_NO_OWN_CODE = Unsupported((None,), "It names code that runs inside verl.")


def _unsupported_of_role(role: str, model: str) -> dict[str, Unsupported]:
    adamw = "We have only AdamW."
    in_float32 = Unsupported(("fp32",), "Gradients and Adam's moments are in float32 here.")
    return {
        **_under(
            f"{role}.optim",
            optimizer=Unsupported(("AdamW", "adam", "adamw"), adamw),
            optimizer_impl=Unsupported(("torch.optim",), adamw),
            num_cycles=Unsupported((0.5,), "Our cosine schedule falls once."),
            zero_indexed_step=Unsupported((True,), "Our schedules count as verl's default does."),
            lr_warmup_init=Unsupported((0.0,), "Our warm-up starts at 0."),
            lr_start=Unsupported((0.0,), "Our warm-up starts at 0."),
            lr_decay_ratio=Unsupported((1.0,), "Set the job's decay_steps instead."),
            weight_decay_incr_style=Unsupported(("constant",), "Our weight decay is constant."),
            main_grads_dtype=in_float32,
            exp_avg_dtype=in_float32,
            exp_avg_sq_dtype=in_float32,
        ),
        f"{model}.lora_adapter_path": Unsupported((None,), "Adapters start afresh here. Merge yours first."),
        f"{model}.lora.rank": Unsupported(
            (0,),
            "Megatron's adapters sit on fused projections and on experts. We have PEFT's, which is `lora_rank`.",
        ),
        f"{model}.external_lib": _NO_OWN_CODE,
    }


UNSUPPORTED = {
    **_unsupported_of_role(ACTOR, MODEL),
    **_unsupported_of_role("critic", "critic.model"),
    "algorithm.use_pf_ppo": Unsupported((False,), "We do not resample by reward."),
    f"{CORRECTION}.rollout_rs": Unsupported(
        (None,), "We have importance weights, but no rejection sampling."
    ),
    f"{CORRECTION}.bypass_mode": Unsupported(
        (False,), "In bfloat16 our ratio is to the trainer's own log-probs."
    ),
    f"{CORRECTION}.rollout_is_batch_normalize": Unsupported(
        (False,), "We do not normalise importance weights."
    ),
    "distillation.enabled": Unsupported((False,), "Write the job by hand, with the algorithm `distill`."),
    "data.custom_cls.path": Unsupported(
        (None,), "It runs inside verl. Save the rows that it makes to a file."
    ),
    "data.tokenizer": Unsupported((None,), "We use the model's own. If this is the same, leave it out."),
    "data.video_key": Unsupported(("videos",), "We do not read video."),
    "data.audio_key": Unsupported(("audios",), "We do not read sound."),
    "data.sampler.class_path": Unsupported(
        (None,), "It runs inside verl. Sort the file, and set data.shuffle."
    ),
    "data.datagen.path": _NO_OWN_CODE,
    f"{ACTOR}.qat.enable": _NO_QAT,
    f"{ACTOR}.fsdp_config.qat.enable": _NO_QAT,
    f"{ACTOR}.megatron.qat.enable": _NO_QAT,
    f"{ACTOR}.fsdp_config.dtype": _BFLOAT16,
    f"{ACTOR}.fsdp_config.mixed_precision.param_dtype": _BFLOAT16,
    f"{ACTOR}.megatron.dtype": _BFLOAT16,
    f"{ACTOR}.veomni.qat_implementation": Unsupported(("none",), _NO_QAT.reason),
    f"{ACTOR}.veomni.load_checkpoint_path": Unsupported((None,), "Give the weights as the model's path."),
    **_under(
        f"{ACTOR}.megatron.override_transformer_config",
        moe_router_load_balancing_type=Unsupported(
            (None, "none"), "Our balance_coef weighs transformers' loss, not Megatron's."
        ),
        moe_router_bias_update_rate=Unsupported((None, 0), "A router's bias stays as it is here."),
    ),
    f"{ROLLOUT}.dtype": _BFLOAT16,
    f"{ROLLOUT}.do_sample": Unsupported((True,), "Greedy responses to a prompt are all the same."),
    f"{ROLLOUT}.repetition_penalty": Unsupported((None, 1), "We have no such penalty."),
    f"{ROLLOUT}.logprobs_mode": Unsupported(
        ("processed_logprobs",), "We keep the log-probs that were drawn from."
    ),
    f"{ROLLOUT}.quantization_config_file": Unsupported((None,), "We have only fp8."),
    f"{ROLLOUT}.multi_turn.interaction_config_path": Unsupported(
        (None,), "Write it as a generation.environment."
    ),
    f"{ROLLOUT}.agent.agent_loop_config_path": Unsupported((None,), "Write that loop as a generation.agent."),
    f"{ROLLOUT}.agent.custom_async_server.path": _NO_OWN_CODE,
    "reward.reward_manager.source": Unsupported(("register",), _NO_OWN_CODE.reason),
    "trainer.critic_warmup": Unsupported((0, 1), "Our actor trains from the first step."),
    "trainer.val_only": Unsupported((False,), "Import it without, and run `rlhf-ray eval`."),
    "trainer.resume_mode": Unsupported(
        ("auto", "disable"), "We cannot resume verl's checkpoints. Give an export of one as the model's path."
    ),
    "trainer.v1.trainer_mode": Unsupported(("sync",), "Import it as sync, and set algorithm.max_staleness."),
    "trainer.v1.sync.parameter_sync_step": Unsupported(
        (1,), "Our mini-batches follow from ppo_mini_batch_size."
    ),
    "trainer.v1.sampler.custom_sampler.path": _NO_OWN_CODE,
    "skip.rollout.enable": Unsupported((False,), "We replay no saved samples."),
    "skip.rollout_tq.enable": Unsupported((False,), "We replay no saved samples."),
    f"{ROLLOUT}.skip_rollout": Unsupported((False,), "We replay no saved samples."),
}

_ROLES = "(actor_rollout_ref.actor|actor_rollout_ref.ref|critic)"
_MODELS = "(actor_rollout_ref.model|critic.model)"
_TRANSFORMER = f"{_ROLES}.megatron.override_transformer_config"
_ENGINE = f"{ROLLOUT}.engine_kwargs.(vllm|sglang|trtllm)"

PLANNED = match_any(
    "model_engine actor_rollout_ref.hybrid_engine trainer.(balance_batch|device|use_legacy_worker_impl|use_v1)",
    f"{_ROLES}.(strategy|model_engine|use_torch_compile|use_fused_kernels|use_remove_padding|pad_to_length)",
    f"{_ROLES}.(*micro_batch_size*|*use_dynamic_bsz|*max_token_len_per_gpu|ulysses_sequence_parallel_size)",
    f"{_ROLES}.(entropy_from_logits_*|entropy_checkpointing|use_prefix_grouper)",
    f"{_ROLES}.(fsdp_config|fsdp|veomni|model.fsdp_config).*",
    f"{_ROLES}.megatron.(?!override_transformer_config.|override_mcore_model_config.)*",
    f"{_TRANSFORMER}.(recompute_*|attention_backend|*_fusion|use_fused_*|use_flash_attn|persist_layer_norm)",
    f"{_TRANSFORMER}.(account_for_*|num_layers_in_*|pipeline_model_parallel_layout|deallocate_pipeline_outputs)",
    f"{_TRANSFORMER}.(context_parallel_*|sequence_parallel|use_distributed_optimizer|*overlap*|use_naive_l2norm)",
    f"{_TRANSFORMER}.(moe_enable_deepep|moe_grouped_gemm|moe_token_dispatcher_type|moe_router_dtype)",
    f"{_ROLES}.optim.(use_precision_aware_optimizer|use_layer_wise_distributed_optimizer)",
    f"{_ROLES}.optim.override_optimizer_config.(*offload*|overlap_*|use_precision_aware_optimizer|foreach|fused)",
    f"{_MODELS}.(use_shm|enable_gradient_checkpointing|enable_activation_offload|use_remove_padding|use_liger)",
    f"{_MODELS}.(use_fused_kernels|fused_kernel_options.*|tiled_mlp.*|lora.merge|torch_dtype)",
    f"{_MODELS}.override_config.(attn_implementation|_attn_implementation)",
    f"{MODEL}.mtp.(speculative_*|num_speculative_tokens)",
    f"{ROLLOUT}.(name|mode|nnodes|n_gpus_per_node|gpu_memory_utilization|*_parallel_size|enforce_eager)",
    f"{ROLLOUT}.(cudagraph_capture_sizes|free_cache_engine|max_num_batched_tokens|max_model_len|max_num_seqs)",
    f"{ROLLOUT}.(enable_chunked_prefill|enable_prefix_caching|scheduling_policy|load_format|layered_summon)",
    f"{ROLLOUT}.(log_prob_*|multi_stage_wake_up|checkpoint_engine.*|update_weights_bucket_megabytes)",
    f"{ROLLOUT}.(disaggregation.*|router_config_path|agent.num_workers|limit_images|enable_sleep_mode)",
    f"{ROLLOUT}.(sglang_rollout_mode|server.*)",
    f"{_ENGINE}.(attention_backend|chunked_prefill_size|enable_dp_attention|batch_wait_*|async_scheduling)",
    f"{_ENGINE}.(compilation_config.*|additional_config.enable_cpu_binding|*mm_preprocessor_cache|mm_processor_cache_gb)",
    f"{_ENGINE}.(max_model_len|max_num_*|swap_space|block_size|disable_cascade_attn|disable_custom_all_reduce)",
    f"{_ENGINE}.(enable_expert_parallel|mm_encoder_tp_mode|*_backend|cuda_graph_*|disable_cuda_graph)",
    "reward.num_workers reward.reward_model.(enable_resource_pool|n_gpus_per_node|nnodes|rollout.*)",
    "reward_model.(*micro_batch_size*|use_dynamic_bsz|forward_max_token_len_per_gpu|use_reward_loop|strategy)",
    "reward_model.(megatron.*|ulysses_sequence_parallel_size|launch_reward_fn_async)",
    "reward_model.model.(fsdp_config.*|use_remove_padding|use_fused_kernels|use_shm)",
    "data.(use_shm|dataloader_num_workers|filter_overlong_prompts_workers|val_batch_size|gen_batch_size)",
    "algorithm.filter_groups.max_inflight_gen_batches transfer_queue.* ray_kwargs.*",
)

IDLE = match_any(
    "*_target_ hydra.* *profiler* *nccl_timeout trainer.npu_profile.*",
    "trainer.(log_val_generations|rollout_data_dir|validation_data_dir|esi_redundant_time|default_hdfs_dir)",
    "trainer.(resume_from_path|del_local_ckpt_after_load|max_critic_ckpt_to_keep|ray_wait_register_center_timeout)",
    "trainer.(checkpoint_callback_class|v1.*) skip.* distillation.* algorithm.pf_ppo.*",
    f"{CORRECTION}.(rollout_rs_threshold|loss_type)",
    "data.(return_raw_input_ids|return_raw_chat|return_full_prompt|return_multi_modal_inputs|image_patch_size)",
    "data.(validation_shuffle|trust_remote_code|tool_config_path|function_tool_path)",
    "data.(custom_cls.name|sampler.class_name|datagen.name)",
    f"{_ROLES}.(rollout_n|checkpoint.*|data_loader_seed|qat.*|router_replay.*|load_weight)",
    f"{_ROLES}.optim.(total_training_steps|override_optimizer_config|muon_*|lr_wsd_*|use_checkpoint_opt_param_scheduler)",
    f"{ACTOR}.(calculate_entropy|calculate_sum_pi_squared|sum_pi_squared_checkpointing)",
    f"{ACTOR}.policy_loss.(clip_cov_*|kl_cov_ratio|ppo_kl_coef|dro_beta)",
    # It weighs the loss that moe_router_load_balancing_type names, which verl turns off.
    f"{_TRANSFORMER}.moe_aux_loss_coeff",
    # These restate the model's own config.
    f"{_TRANSFORMER}.(normalization|swiglu|moe_router_enable_expert_bias)",
    f"{_MODELS}.(lora.*|mtp.*) critic.(shuffle|loss_scale_factor|model.custom_chat_template)",
    f"{ROLLOUT}.(seed|full_determinism|disable_log_stats|calculate_log_probs|skip_tokenizer_init|skip_dump_dir)",
    f"{ROLLOUT}.(trace.*|prometheus.*|moe_load_balance_metrics_interval|mtp*|qat*|val_kwargs.do_sample)",
    f"{ROLLOUT}.(enable_rollout_routing_replay|agent.custom_async_server.name)",
    f"{ROLLOUT}.multi_turn.(use_inference_chat_template|tokenization_sanity_check_mode|num_repeat_rollouts)",
    # This release has it, and never reads it.
    f"{ROLLOUT}.over_sample_rate",
    "reward.reward_model.trust_remote_code reward_model.model.input_tokenizer",
    "reward.reward_manager.module.* reward.reward_kwargs.(max_resp_len|overlong_buffer_cfg.*)",
)

TABLE = PeerTable(
    name="verl",
    release="0.9",
    flag_prefix="",
    defaults=DEFAULTS,
    unsupported=UNSUPPORTED,
    planned=PLANNED,
    idle=IDLE,
    has_references=True,
)

# Names of earlier releases, by their start. verl still reads most of them, wherever they are not null.
RENAMED = {
    "custom_reward_function.": "reward.custom_reward_function.",
    "reward_manager.": "reward.reward_manager.",
    "sandbox_fusion.": "reward.sandbox_fusion.",
    "reward_model.sandbox_fusion.": "reward.sandbox_fusion.",
    "reward_model.reward_kwargs.": "reward.reward_kwargs.",
    "reward_model.reward_manager": "reward.reward_manager.name",
    "reward_model.reward_loop_source": "reward.reward_manager.source",
    "reward_model.num_workers": "reward.num_workers",
    "reward_model.model.path": "reward.reward_model.model_path",
    "reward_model.model.trust_remote_code": "reward.reward_model.trust_remote_code",
    "reward_model.enable": "reward.reward_model.enable",
    "reward_model.n_gpus_per_node": "reward.reward_model.n_gpus_per_node",
    "reward_model.nnodes": "reward.reward_model.nnodes",
    "reward_model.rollout.": "reward.reward_model.rollout.",
    f"{ACTOR}.router_replay.mode": f"{ACTOR}.megatron.router_replay.mode",
    f"{ACTOR}.policy_loss.tau_": f"{ACTOR}.tau_",
}
