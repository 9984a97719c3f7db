"""The family table: each known architecture's defaults, its weights' names, and where its arithmetic differs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class ModelFamily:
    """`modules` maps our names to the checkpoint's, which start with `base` and, in a layer, `layers`."""

    classes: str  # the start of its class names in transformers
    modules: Mapping[str, str]
    defaults: Mapping[str, Any]  # of its config class in transformers, with the traits that set its shape
    base: str = "model"
    layers: str = "layers"
    head: str = "lm_head"
    transposed: bool = False  # a layer's matrices are stored [inputs, outputs]
    qkv_by_head: bool = False  # the rows of a joint projection go query, key, value for each head in turn
    gemma: bool = False  # norms multiply by 1 + weight, and embeddings by the root of their width
    windows: Literal["none", "all", "by_layer"] = "none"
    attention_softcap: bool = False
    logit_softcap: bool = False
    pad_learns: bool = False  # else the pad token's embedding gets no gradient as an input


_LLAMA = {
    "embedding": "embed_tokens",
    "norm": "norm",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "out": "self_attn.o_proj",
    **{name: f"self_attn.{name}_proj" for name in "qkv"},
    **{name: f"self_attn.{name}" for name in ("q_norm", "k_norm")},
    **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}
_GEMMA2 = _LLAMA | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffn_norm": "post_feedforward_layernorm",
}
_QWEN3_MOE = _LLAMA | {
    "router": "mlp.gate",
    **{name: f"mlp.experts.{{}}.{name}_proj" for name in ("gate", "up", "down")},
}
_MIXTRAL = _LLAMA | {
    "router": "block_sparse_moe.gate",
    **{name: f"block_sparse_moe.experts.{{}}.w{n}" for n, name in enumerate(("gate", "down", "up"), 1)},
}
_GPT2 = {
    "embedding": "wte",
    "positions": "wpe",
    "norm": "ln_f",
    "attention_norm": "ln_1",
    "ffn_norm": "ln_2",
    "qkv": "attn.c_attn",
    "out": "attn.c_proj",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
}
_NEOX = {
    "embedding": "embed_in",
    "norm": "final_layer_norm",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "qkv": "attention.query_key_value",
    "out": "attention.dense",
    "up": "mlp.dense_h_to_4h",
    "down": "mlp.dense_4h_to_h",
}

_SIZES = (
    *("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim"),
    *("intermediate_size", "vocab_size", "max_position_embeddings"),
)
_ATTENTION_BIAS = {"attention_bias": ("qkv", "out")}
_QWEN3_TRAITS = {"bias_switches": _ATTENTION_BIAS, "qk_norm": True}
_GEMMA_TRAITS = {"bias_switches": _ATTENTION_BIAS, "tie_word_embeddings": True}
_GPT_TRAITS = {"gated": False, "joint_qkv": True}


def _defaults(*sizes: int | None, **traits: Any) -> dict[str, Any]:
    """`sizes` are in the order of `_SIZES`. None follows from the others."""
    return dict(zip(_SIZES, sizes, strict=True), **traits)


# fmt: off
FAMILIES = {
    "llama": ModelFamily(
        "Llama", _LLAMA,
        _defaults(32, 4096, 32, None, None, 11008, 32000, 2048,
                  bias_switches={**_ATTENTION_BIAS, "mlp_bias": ("up", "down")}),
    ),
    "mistral": ModelFamily(
        "Mistral", _LLAMA,
        _defaults(32, 4096, 32, 8, None, 14336, 32000, 131072),
        windows="all",
    ),
    "qwen2": ModelFamily(
        "Qwen2", _LLAMA,
        _defaults(32, 4096, 32, 32, None, 22016, 151936, 32768, biases=("qkv",)),
        windows="by_layer",
    ),
    "qwen3": ModelFamily(
        "Qwen3", _LLAMA,
        _defaults(32, 4096, 32, 32, 128, 22016, 151936, 32768, **_QWEN3_TRAITS),
        windows="by_layer",
    ),
    "gemma": ModelFamily(
        "Gemma", _LLAMA,
        _defaults(28, 3072, 16, 16, 256, 24576, 256000, 8192, **_GEMMA_TRAITS),
        gemma=True,
    ),
    "gemma2": ModelFamily(
        "Gemma2", _GEMMA2,
        _defaults(26, 2304, 8, 4, 256, 9216, 256000, 8192, **_GEMMA_TRAITS, post_norms=True),
        gemma=True, windows="by_layer", attention_softcap=True, logit_softcap=True,
    ),
    "gemma3_text": ModelFamily(
        "Gemma3Text", _GEMMA2,
        _defaults(26, 2304, 8, 4, 256, 9216, 262208, 131072, **_GEMMA_TRAITS, post_norms=True, qk_norm=True),
        gemma=True, windows="by_layer", logit_softcap=True,
    ),
    "gpt2": ModelFamily(
        "GPT2", _GPT2,
        _defaults(12, 768, 12, None, None, None, 50257, 1024, **_GPT_TRAITS, tie_word_embeddings=True,
                  learned_positions=True, biases=("qkv", "out", "up", "down", "norm")),
        base="transformer", layers="h", transposed=True, pad_learns=True,
    ),
    "gpt_neox": ModelFamily(
        "GPTNeoX", _NEOX,
        _defaults(44, 6144, 64, None, None, 24576, 50432, 2048, **_GPT_TRAITS, attention_bias=True,
                  bias_switches=_ATTENTION_BIAS, biases=("up", "down", "norm")),
        base="gpt_neox", head="embed_out", qkv_by_head=True, pad_learns=True,
    ),
    "qwen3_moe": ModelFamily(
        "Qwen3Moe", _QWEN3_MOE,
        _defaults(24, 2048, 32, 4, None, 6144, 151936, 32768, **_QWEN3_TRAITS,
                  num_local_experts=128, num_experts_per_tok=8, moe_intermediate_size=768),
        windows="all",
    ),
    "mixtral": ModelFamily(
        "Mixtral", _MIXTRAL,
        _defaults(32, 4096, 32, 8, None, 14336, 32000, 131072, num_local_experts=8, num_experts_per_tok=2),
        windows="all",
    ),
}
# fmt: on
