"""What planning needs from the `config.json` of common models, so that it takes no download."""

import re
from pathlib import PurePath
from typing import Any

_KEYS = (
    *("model_type", "num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads"),
    *("head_dim", "intermediate_size", "vocab_size", "max_position_embeddings", "tie_word_embeddings"),
)
_SHAPES = {
    "meta-llama/llama-2-7b": ("llama", 32, 4096, 32, 32, 128, 11008, 32000, 4096, False),
    "meta-llama/llama-2-13b": ("llama", 40, 5120, 40, 40, 128, 13824, 32000, 4096, False),
    "meta-llama/llama-2-70b": ("llama", 80, 8192, 64, 8, 128, 28672, 32000, 4096, False),
    "meta-llama/llama-3-8b": ("llama", 32, 4096, 32, 8, 128, 14336, 128256, 8192, False),
    "meta-llama/llama-3-70b": ("llama", 80, 8192, 64, 8, 128, 28672, 128256, 8192, False),
    "meta-llama/llama-3.1-8b": ("llama", 32, 4096, 32, 8, 128, 14336, 128256, 131072, False),
    "meta-llama/llama-3.1-70b": ("llama", 80, 8192, 64, 8, 128, 28672, 128256, 131072, False),
    "meta-llama/llama-3.1-405b": ("llama", 126, 16384, 128, 8, 128, 53248, 128256, 131072, False),
    "meta-llama/llama-3.2-1b": ("llama", 16, 2048, 32, 8, 64, 8192, 128256, 131072, True),
    "meta-llama/llama-3.2-3b": ("llama", 28, 3072, 24, 8, 128, 8192, 128256, 131072, True),
    "meta-llama/llama-3.3-70b": ("llama", 80, 8192, 64, 8, 128, 28672, 128256, 131072, False),
    "deepseek-ai/deepseek-llm-7b": ("llama", 30, 4096, 32, 32, 128, 11008, 102400, 4096, False),
    "deepseek-ai/deepseek-r1-distill-qwen-1.5b": ("qwen2", 28, 1536, 12, 2, 128, 8960, 151936, 131072, False),
    "deepseek-ai/deepseek-r1-distill-qwen-7b": ("qwen2", 28, 3584, 28, 4, 128, 18944, 152064, 131072, False),
    "bytedance-seed/seed-oss-36b": ("seed_oss", 64, 5120, 80, 8, 128, 27648, 155136, 524288, False),
    "mistralai/mistral-nemo": ("mistral", 40, 5120, 32, 8, 128, 14336, 131072, 131072, False),
    "qwen/qwen2.5-math-1.5b": ("qwen2", 28, 1536, 12, 2, 128, 8960, 151936, 4096, True),
    "qwen/qwen2.5-math-7b": ("qwen2", 28, 3584, 28, 4, 128, 18944, 152064, 4096, False),
    "qwen/qwen2.5-0.5b": ("qwen2", 24, 896, 14, 2, 64, 4864, 151936, 32768, True),
    "qwen/qwen2.5-1.5b": ("qwen2", 28, 1536, 12, 2, 128, 8960, 151936, 32768, True),
    "qwen/qwen2.5-3b": ("qwen2", 36, 2048, 16, 2, 128, 11008, 151936, 32768, True),
    "qwen/qwen2.5-7b": ("qwen2", 28, 3584, 28, 4, 128, 18944, 152064, 32768, False),
    "qwen/qwen2.5-14b": ("qwen2", 48, 5120, 40, 8, 128, 13824, 152064, 32768, False),
    "qwen/qwen2.5-32b": ("qwen2", 64, 5120, 40, 8, 128, 27648, 152064, 32768, False),
    "qwen/qwen2.5-72b": ("qwen2", 80, 8192, 64, 8, 128, 29568, 152064, 32768, False),
    "qwen/qwen2.5-vl-3b": ("qwen2_5_vl", 36, 2048, 16, 2, 128, 11008, 151936, 128000, True),
    "qwen/qwen2.5-vl-7b": ("qwen2_5_vl", 28, 3584, 28, 4, 128, 18944, 152064, 128000, False),
    "qwen/qwen2.5-vl-32b": ("qwen2_5_vl", 64, 5120, 40, 8, 128, 27648, 152064, 128000, False),
    "qwen/qwen2.5-vl-72b": ("qwen2_5_vl", 80, 8192, 64, 8, 128, 29568, 152064, 128000, False),
    "qwen/qwen3-vl-2b": ("qwen3_vl", 28, 2048, 16, 8, 128, 6144, 151936, 262144, True),
    "qwen/qwen3-vl-4b": ("qwen3_vl", 36, 2560, 32, 8, 128, 9728, 151936, 262144, True),
    "qwen/qwen3-vl-8b": ("qwen3_vl", 36, 4096, 32, 8, 128, 12288, 151936, 262144, False),
    "qwen/qwen3-vl-32b": ("qwen3_vl", 64, 5120, 64, 8, 128, 25600, 151936, 262144, False),
    "qwen/qwen3-vl-30b-a3b": ("qwen3_vl_moe", 48, 2048, 32, 4, 128, 6144, 151936, 262144, False),
    "qwen/qwen3-vl-235b-a22b": ("qwen3_vl_moe", 94, 4096, 64, 4, 128, 12288, 151936, 262144, False),
    "qwen/qwen3-0.6b": ("qwen3", 28, 1024, 16, 8, 128, 3072, 151936, 40960, True),
    "qwen/qwen3-1.7b": ("qwen3", 28, 2048, 16, 8, 128, 6144, 151936, 40960, True),
    "qwen/qwen3-4b": ("qwen3", 36, 2560, 32, 8, 128, 9728, 151936, 40960, True),
    "qwen/qwen3-8b": ("qwen3", 36, 4096, 32, 8, 128, 12288, 151936, 40960, False),
    "qwen/qwen3-14b": ("qwen3", 40, 5120, 40, 8, 128, 17408, 151936, 40960, False),
    "qwen/qwen3-32b": ("qwen3", 64, 5120, 64, 8, 128, 25600, 151936, 40960, False),
    "qwen/qwen3-30b-a3b": ("qwen3_moe", 48, 2048, 32, 4, 128, 6144, 151936, 40960, False),
    "qwen/qwen3-235b-a22b": ("qwen3_moe", 94, 4096, 64, 4, 128, 12288, 151936, 40960, False),
    "qwen/qwen3-next-80b-a3b": ("qwen3_next", 48, 2048, 16, 2, 256, 5120, 151936, 262144, False),
    "qwen/qwen3.5-2b": ("qwen3_5_text", 24, 2048, 8, 2, 256, 6144, 248320, 262144, True),
    "qwen/qwen3.5-4b": ("qwen3_5_text", 32, 2560, 16, 4, 256, 9216, 248320, 262144, True),
    "qwen/qwen3.5-9b": ("qwen3_5_text", 32, 4096, 16, 4, 256, 12288, 248320, 262144, False),
    "qwen/qwen3.5-27b": ("qwen3_5_text", 64, 5120, 24, 4, 256, 17408, 248320, 262144, False),
    "qwen/qwen3.5-35b-a3b": ("qwen3_5_moe_text", 40, 2048, 16, 2, 256, None, 248320, 262144, False),
    "qwen/qwen3.5-122b-a10b": ("qwen3_5_moe_text", 48, 3072, 32, 2, 256, None, 248320, 262144, False),
    "qwen/qwen3.5-397b-a17b": ("qwen3_5_moe_text", 60, 4096, 32, 2, 256, None, 248320, 262144, False),
    "deepseek-ai/deepseek-v3": ("deepseek_v3", 61, 7168, 128, 128, None, 18432, 129280, 163840, False),
    "moonshotai/kimi-k2": ("deepseek_v3", 61, 7168, 64, 64, None, 18432, 163840, 131072, False),
    "moonshotai/moonlight-16b-a3b": ("deepseek_v3", 27, 2048, 16, 16, None, 11264, 163840, 8192, False),
    "zai-org/glm-4.5": ("glm4_moe", 92, 5120, 96, 8, 128, 12288, 151552, 131072, False),
    "zai-org/glm-4.5-air": ("glm4_moe", 46, 4096, 96, 8, 128, 10944, 151552, 131072, False),
    "zai-org/glm-4.7-flash": ("glm4_moe_lite", 47, 2048, 20, 20, None, 10240, 154880, 202752, False),
    "openai/gpt-oss-20b": ("gpt_oss", 24, 2880, 64, 8, 64, 2880, 201088, 131072, False),
    "openai/gpt-oss-120b": ("gpt_oss", 36, 2880, 64, 8, 64, 2880, 201088, 131072, False),
    "nvidia/nemotron-h-8b": ("nemotron_h", 52, 4096, 32, 8, 128, 21504, 131072, 8192, False),
    "nvidia/nvidia-nemotron-3-nano-30b-a3b": (
        "nemotron_h",
        52,
        2688,
        32,
        2,
        128,
        1856,
        131072,
        262144,
        False,
    ),
    "google/gemma-3-4b": ("gemma3_text", 34, 2560, 8, 4, 256, 10240, 262208, 131072, True),
    "google/gemma-3-12b": ("gemma3_text", 48, 3840, 16, 8, 256, 15360, 262208, 131072, True),
    "google/gemma-3-27b": ("gemma3_text", 62, 5376, 32, 16, 128, 21504, 262208, 131072, True),
    "microsoft/phi-4": ("phi3", 40, 5120, 40, 10, 128, 17920, 100352, 16384, False),
}


def _experts(count: int, active: int, width: int, **others: Any) -> dict[str, Any]:
    return {"num_experts": count, "num_experts_per_tok": active, "moe_intermediate_size": width, **others}


def _nemotron(pattern: str, **sizes: Any) -> dict[str, Any]:
    return {"hybrid_override_pattern": pattern, **sizes}


_UNGROUPED = {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "num_nextn_predict_layers": 0}
_MXFP4 = {"quantization_config": {"quant_method": "mxfp4"}}  # it decides the engine under LoRA
# What differs from the family's defaults, beside the sizes above.
_EXTRAS: dict[str, dict[str, Any]] = {
    "qwen/qwen3-30b-a3b": _experts(128, 8, 768),
    "qwen/qwen3-235b-a22b": _experts(128, 8, 1536),
    "qwen/qwen3-vl-30b-a3b": _experts(128, 8, 768),
    "qwen/qwen3-vl-235b-a22b": _experts(128, 8, 1536),
    "mistralai/mistral-nemo": {"sliding_window": None},
    "qwen/qwen3.5-2b": {"linear_num_value_heads": 16},
    "qwen/qwen3.5-27b": {"linear_num_value_heads": 48},
    "qwen/qwen3.5-122b-a10b": _experts(
        256, 8, 1024, shared_expert_intermediate_size=1024, linear_num_value_heads=64
    ),
    "qwen/qwen3.5-397b-a17b": _experts(
        512, 10, 1024, shared_expert_intermediate_size=1024, linear_num_value_heads=64
    ),
    "moonshotai/kimi-k2": {"n_routed_experts": 384, **_UNGROUPED},
    "moonshotai/moonlight-16b-a3b": {
        "n_routed_experts": 64,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1408,
    }
    | {"n_shared_experts": 2, "q_lora_rank": None, **_UNGROUPED},
    "zai-org/glm-4.5": {"n_routed_experts": 160, "moe_intermediate_size": 1536, "first_k_dense_replace": 3}
    | {"use_qk_norm": True, "attention_bias": True},
    "zai-org/glm-4.5-air": {"attention_bias": True},
    "openai/gpt-oss-20b": {"num_local_experts": 32, **_MXFP4},
    "openai/gpt-oss-120b": _MXFP4,
    "nvidia/nemotron-h-8b": _nemotron("M-M-M-M*-" + "M-M-M-M-M*-" * 3 + "M-M-M-M-M-"),
    "nvidia/nvidia-nemotron-3-nano-30b-a3b": _nemotron(
        "MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME",
        **{"n_routed_experts": 128, "num_experts_per_tok": 6, "moe_intermediate_size": 1856},
        **{"moe_shared_expert_intermediate_size": 3712, "mamba_num_heads": 64},
    ),
}
_QWEN2_5_TOWER = {"depth": 32, "hidden_size": 1280, "num_heads": 16, "fullatt_block_indexes": [7, 15, 23, 31]}
_SMALL_QWEN3_TOWER = {"depth": 24, "hidden_size": 1024, "num_heads": 16, "intermediate_size": 4096}
_QWEN3_TOWER = {"depth": 27, "hidden_size": 1152, "num_heads": 16, "intermediate_size": 4304}
# Their `vision_config`.
_TOWERS: dict[str, dict[str, Any]] = {
    "qwen/qwen2.5-vl-3b": _QWEN2_5_TOWER | {"intermediate_size": 3420},
    "qwen/qwen2.5-vl-7b": _QWEN2_5_TOWER | {"intermediate_size": 3420},
    "qwen/qwen2.5-vl-32b": _QWEN2_5_TOWER | {"intermediate_size": 3456},
    "qwen/qwen2.5-vl-72b": _QWEN2_5_TOWER | {"intermediate_size": 3456},
    "qwen/qwen3-vl-2b": _SMALL_QWEN3_TOWER | {"deepstack_visual_indexes": [5, 11, 17]},
    "qwen/qwen3-vl-4b": _SMALL_QWEN3_TOWER | {"deepstack_visual_indexes": [5, 11, 17]},
    "qwen/qwen3-vl-8b": _QWEN3_TOWER | {"deepstack_visual_indexes": [8, 16, 24]},
    "qwen/qwen3-vl-32b": _QWEN3_TOWER | {"deepstack_visual_indexes": [8, 16, 24]},
    "qwen/qwen3-vl-30b-a3b": _QWEN3_TOWER | {"deepstack_visual_indexes": [8, 16, 24]},
    "qwen/qwen3-vl-235b-a22b": _QWEN3_TOWER | {"deepstack_visual_indexes": [8, 16, 24]},
}
_SAME_SHAPE = {
    "deepseek-ai/deepseek-r1": "deepseek-ai/deepseek-v3",
    "deepseek-ai/deepseek-v3.1": "deepseek-ai/deepseek-v3",
    "qwen/qwen2-0.5b": "qwen/qwen2.5-0.5b",
    "qwen/qwen2-1.5b": "qwen/qwen2.5-1.5b",
    "qwen/qwen2-7b": "qwen/qwen2.5-7b",
    "qwen/qwen2-72b": "qwen/qwen2.5-72b",
    "qwen/qwen2.5-coder-7b": "qwen/qwen2.5-7b",
    "qwen/qwen2.5-coder-14b": "qwen/qwen2.5-14b",
    "qwen/qwen2.5-coder-32b": "qwen/qwen2.5-32b",
    "skywork/skywork-reward-llama-3.1-8b": "meta-llama/llama-3.1-8b",
    "skywork/skywork-reward-v2-llama-3.2-3b": "meta-llama/llama-3.2-3b",
    "sfairxc/fsfairx-llama3-rm-v0.1": "meta-llama/llama-3-8b",
    "openrlhf/llama-3-8b-sft-mixture": "meta-llama/llama-3-8b",
    "openrlhf/llama-3-8b-rm-700k": "meta-llama/llama-3-8b",
}
_OWNERS = sorted({name.partition("/")[0] for name in (*_SHAPES, *_SAME_SHAPE)})


def known_names() -> list[str]:
    return list(_SHAPES)


def known_config_of_folder(path: str) -> dict[str, Any] | None:
    """By the last part of a path, such as /models/Qwen3-8B. A Hub name is no path."""
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", path):
        return None
    for owner in _OWNERS:
        config = known_config(f"{owner}/{PurePath(path).name}")
        if config:
            return config
    return None


def known_config(name: str) -> dict[str, Any] | None:
    """By Hub name. Base, chat and instruct models have one shape."""
    endings = r"(-(instruct|chat|base|hf|it|pt|thinking|bf16|8k|0324|0528|2407|2507))+$"
    key = re.sub(endings, "", name.lower().replace("/meta-llama-", "/llama-"))
    key = _SAME_SHAPE.get(key, key)
    if key not in _SHAPES:
        return None
    stated = {name: value for name, value in zip(_KEYS, _SHAPES[key], strict=True) if value is not None}
    stated |= _EXTRAS.get(key, {})
    if name.endswith("-2507"):
        stated["max_position_embeddings"] = 262144
    if key not in _TOWERS:
        return stated
    outer = {name: stated.pop(name) for name in ("model_type", "tie_word_embeddings")}
    tower = _TOWERS[key] | {"out_hidden_size": stated["hidden_size"]}
    return outer | {"text_config": stated, "vision_config": tower}
