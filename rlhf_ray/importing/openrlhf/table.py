"""OpenRLHF's defaults, and what each of its other flags is to us. The tests hold this to OpenRLHF's own parser."""

from typing import Any

from ..peer_settings import PeerTable, Unsupported, match_any

ADVANTAGE = "algo.advantage"


def _defaults_of_role(role: str, lr: float) -> dict[str, Any]:
    return {
        f"{role}.adam.lr": lr,
        f"{role}.adam.betas": [0.9, 0.95],
        f"{role}.adam.eps": 1e-8,
        f"{role}.adam.weight_decay": 0.0,
        f"{role}.lr_scheduler": "cosine_with_min_lr",
        f"{role}.lr_warmup_ratio": 0.03,
        f"{role}.min_lr_ratio": 0.1,
        f"{role}.max_norm": 1.0,
    }


def _defaults_of_devices(*roles: str) -> dict[str, Any]:
    defaults = {}
    for role in roles:
        defaults[f"{role}.num_nodes"] = 1
        defaults[f"{role}.num_gpus_per_node"] = 8
    return defaults


DEFAULTS = {
    **_defaults_of_role("actor", lr=1e-6),
    **_defaults_of_role("critic", lr=9e-6),
    **_defaults_of_devices("actor", "ref", "critic", "reward"),
    "actor.model_name_or_path": None,
    "actor.eps_clip": 0.2,
    "actor.eps_clip_low_high": None,
    "actor.dual_clip": None,
    "actor.policy_loss_type": "ppo",
    "actor.loss_agg_mode": "token-mean",
    "actor.aux_loss_coef": 0,
    "actor.entropy_coef": None,
    "actor.freeze_visual_encoder": False,
    "actor.gradient_checkpointing_enable": False,
    "critic.model_name_or_path": None,
    "critic.value_clip": 0.5,
    "ref.offload": False,
    "reward.model_name_or_path": None,
    "reward.remote_url": None,
    "reward.normalize_enable": False,
    "reward.clip_range": [-10, 10],
    "reward.overlong_buffer_len": None,
    "reward.overlong_penalty_factor": 1,
    f"{ADVANTAGE}.estimator": "gae",
    f"{ADVANTAGE}.gamma": 1,
    f"{ADVANTAGE}.lambd": 1,
    f"{ADVANTAGE}.no_std_norm": False,
    f"{ADVANTAGE}.is_correction_level": "off",
    f"{ADVANTAGE}.is_correction_mode": "mask",
    f"{ADVANTAGE}.is_correction_threshold": [0.5, 5.0],
    "algo.kl.init_coef": 0.01,
    "algo.kl.target": None,
    "algo.kl.horizon": 10000,
    "algo.kl.estimator": "k1",
    "algo.kl.use_loss": False,
    "algo.dynamic_filtering_enable": False,
    "algo.dynamic_filtering_range": [0, 1],
    "data.prompt_dataset": None,
    "data.prompt_probs": None,
    "data.prompt_split": "train",
    "data.input_key": "input",
    "data.label_key": None,
    "data.image_key": "images",
    "data.apply_chat_template": False,
    "data.max_len": 2048,
    "data.max_samples": 100_000_000,
    "data.max_images_per_prompt": 0,
    "rollout.batch_size": 1024,
    "rollout.n_samples_per_prompt": 1,
    "rollout.max_new_tokens": None,
    "rollout.temperature": 1.0,
    "rollout.top_p": 1.0,
    "train.batch_size": 128,
    "train.max_epochs": 1,
    "train.num_episodes": 1,
    "train.seed": 42,
    "train.agent_func_path": None,
    "train.async_enable": False,
    "train.async_queue_size": 1,
    "train.partial_rollout_enable": False,
    "train.colocate_all": False,
    "train.colocate_actor_ref": False,
    "train.colocate_critic_reward": False,
    "train.dynamic_batch_enable": False,
    "train.max_tokens_per_gpu": 16192,
    "train.micro_batch_size": 1,
    "eval.dataset": None,
    "eval.split": "train",
    "eval.steps": -1,
    "eval.temperature": 0.6,
    "eval.n_samples_per_prompt": 4,
    "ckpt.output_dir": "./ckpt",
    "ckpt.save_steps": -1,
    "ckpt.max_num": 3,
    "ds.lora.rank": 0,
    "ds.lora.alpha": 16,
    "ds.lora.target_modules": "all-linear",
    "ds.lora.dropout": 0,
    "ds.zero_stage": 2,
    "ds.adam_offload": False,
    "ds.enable_sleep": False,
    "ds.tensor_parallel_size": 1,
    "ds.ring_attn_size": 1,
    "vllm.num_engines": None,
    "vllm.enable_sleep": False,
    "vllm.tensor_parallel_size": 1,
    "vllm.gpu_memory_utilization": 0.95,
    "logger.wandb.key": None,
    "logger.wandb.org": None,
    "logger.wandb.group": None,
    "logger.wandb.project": "openrlhf_train_ppo",
    "logger.tensorboard_dir": None,
}

UNSUPPORTED = {
    "actor.optim": Unsupported(("adam",), "We have only AdamW."),
    "critic.optim": Unsupported(("adam",), "We have only AdamW."),
    "critic.freezing_steps": Unsupported((-1, 0), "Our actor trains from the first step."),
    "reward.stop_properly_penalty_coef": Unsupported(
        (None, 1),
        "A truncated response keeps its reward here. See algorithm.mask_truncated and overlong_scale.",
    ),
    f"{ADVANTAGE}.is_correction_gating": Unsupported(("ratio",), "Our bounds are on the ratio."),
    "algo.kl.unbiased_gradient": Unsupported((False,), "On policy, the estimator k2 has the same gradient."),
    "data.input_template": Unsupported(
        (None, "{}"), "Fill it into the file's prompts, or write a data.chat_template."
    ),
    "train.enable_ema": Unsupported((False,), "We export no moving average of the actor."),
    "ds.param_dtype": Unsupported(("bf16",), "On GPUs we compute in bfloat16, or with `dtype` in float32."),
    "ds.load_in_4bit": Unsupported((False,), "We train no quantised weights."),
    "ds.value_head_prefix": Unsupported(("score",), "A classifier's head must have transformers' name."),
    "use_ms": Unsupported((False,), "We do not read ModelScope. Download the files, and give their folders."),
}

PLANNED = match_any(
    "(actor|ref|critic|reward).(num_nodes|num_gpus_per_node|offload|gradient_checkpointing_*) vllm.* local_rank",
    "train.(colocate_*|dynamic_batch_enable|max_tokens_per_gpu|micro_batch_size)",
    "rollout.(max_tokens_per_gpu|micro_batch_size|vllm_generate_batch_size) data.dataloader_num_workers",
    "ds.(zero_stage|zpg|adam_offload|deepcompile|*_implementation|use_liger_kernel|grad_accum_dtype|overlap_comm)",
    "ds.(enable_sleep|tensor_parallel_size|packing_samples|ring_attn_*)",
    # Of earlier releases.
    "bf16 flash_attn actor_init_on_gpu",
)

IDLE = match_any(
    "logger.* ckpt.(path|save_hf|disable_ds|max_mem|load_enable|best_metric_key) ds.use_universal_ckpt",
    "(actor|critic).muon.* train.(ema_beta|full_determinism_enable) critic.save_value_network",
    "data.disable_fast_tokenizer perf ptx_coef",
)

TABLE = PeerTable(
    name="OpenRLHF",
    release="0.11",
    flag_prefix="--",
    defaults=DEFAULTS,
    unsupported=UNSUPPORTED,
    planned=PLANNED,
    idle=IDLE,
)
