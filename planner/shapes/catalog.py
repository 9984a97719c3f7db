"""What planning needs from the `config.json` of common models, so that it takes no download."""

import re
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
    "qwen/qwen2.5-0.5b": ("qwen2", 24, 896, 14, 2, 64, 4864, 151936, 32768, True),
    "qwen/qwen2.5-1.5b": ("qwen2", 28, 1536, 12, 2, 128, 8960, 151936, 32768, True),
    "qwen/qwen2.5-3b": ("qwen2", 36, 2048, 16, 2, 128, 11008, 151936, 32768, True),
    "qwen/qwen2.5-7b": ("qwen2", 28, 3584, 28, 4, 128, 18944, 152064, 32768, False),
    "qwen/qwen2.5-14b": ("qwen2", 48, 5120, 40, 8, 128, 13824, 152064, 32768, False),
    "qwen/qwen2.5-32b": ("qwen2", 64, 5120, 40, 8, 128, 27648, 152064, 32768, False),
    "qwen/qwen2.5-72b": ("qwen2", 80, 8192, 64, 8, 128, 29568, 152064, 32768, False),
    "qwen/qwen3-0.6b": ("qwen3", 28, 1024, 16, 8, 128, 3072, 151936, 40960, True),
    "qwen/qwen3-1.7b": ("qwen3", 28, 2048, 16, 8, 128, 6144, 151936, 40960, True),
    "qwen/qwen3-4b": ("qwen3", 36, 2560, 32, 8, 128, 9728, 151936, 40960, True),
    "qwen/qwen3-8b": ("qwen3", 36, 4096, 32, 8, 128, 12288, 151936, 40960, False),
    "qwen/qwen3-14b": ("qwen3", 40, 5120, 40, 8, 128, 17408, 151936, 40960, False),
    "qwen/qwen3-32b": ("qwen3", 64, 5120, 64, 8, 128, 25600, 151936, 40960, False),
    "qwen/qwen3-30b-a3b": ("qwen3_moe", 48, 2048, 32, 4, 128, 6144, 151936, 40960, False),
    "qwen/qwen3-235b-a22b": ("qwen3_moe", 94, 4096, 64, 4, 128, 12288, 151936, 40960, False),
}
_EXPERT_FFN = {"qwen/qwen3-30b-a3b": 768, "qwen/qwen3-235b-a22b": 1536}


def known_config(name: str) -> dict[str, Any] | None:
    """By Hub name. Base, chat and instruct models have one shape."""
    key = re.sub(r"(-(instruct|chat|base|hf))+$", "", name.lower().replace("/meta-llama-", "/llama-"))
    if key not in _SHAPES:
        return None
    config = dict(zip(_KEYS, _SHAPES[key], strict=True))
    if key in _EXPERT_FFN:
        config |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": _EXPERT_FFN[key]}
    return config
