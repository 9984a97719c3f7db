"""The family table: what each architecture calls its weights, and where its arithmetic differs."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from planner.model import ModelShape


@dataclass(frozen=True)
class Family:
    """`modules` maps our names to the checkpoint's, which start with `base` and, in a layer, `layers`."""

    classes: str  # the start of its class names in transformers
    modules: Mapping[str, str]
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
_GEMMA3 = Family("Gemma3Text", _GEMMA2, gemma=True, windows="by_layer", logit_softcap=True)

FAMILIES = {
    "llama": Family("Llama", _LLAMA),
    "mistral": Family("Mistral", _LLAMA, windows="all"),
    "qwen2": Family("Qwen2", _LLAMA, windows="by_layer"),
    "qwen3": Family("Qwen3", _LLAMA, windows="by_layer"),
    "gemma": Family("Gemma", _LLAMA, gemma=True),
    "gemma2": replace(_GEMMA3, classes="Gemma2", attention_softcap=True),
    "gemma3_text": _GEMMA3,
    "gpt2": Family("GPT2", _GPT2, "transformer", "h", transposed=True, pad_learns=True),
    "gpt_neox": Family("GPTNeoX", _NEOX, "gpt_neox", head="embed_out", qkv_by_head=True, pad_learns=True),
    "qwen3_moe": Family("Qwen3Moe", _QWEN3_MOE, windows="all"),
    "mixtral": Family("Mixtral", _MIXTRAL, windows="all"),
}


class Attention(NamedTuple):
    """One layer's attention."""

    scale: float
    window: int | None = None  # how many tokens a query sees, itself included
    softcap: float | None = None
    rotary: str | None = None  # a key of `Numerics.rotaries`


@dataclass(frozen=True)
class Numerics:
    """The constants of a forward pass, as plain data."""

    norm_eps: float
    activation: str
    attention: tuple[Attention, ...]  # by layer
    rotaries: Mapping[
        str, tuple[tuple[float, ...], float]
    ]  # inverse frequencies, and the factor on cos and sin
    logit_softcap: float | None
    parallel_residual: bool
    normalize_gates: bool  # the chosen experts' weights add up to 1
    frozen_token: int | None  # its embedding gets no gradient as an input


def config_object(config: Mapping[str, Any]) -> Any:
    """transformers' own reading of a config, with its defaults and its handling of old keys."""
    from transformers import CONFIG_MAPPING

    return CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(dict(config)))


def numerics(config_dict: Mapping[str, Any], shape: ModelShape) -> Numerics:
    config, family = config_object(config_dict), FAMILIES[config_dict["model_type"]]
    declared = {name: getattr(config, name) for name in config.__dataclass_fields__ if hasattr(config, name)}

    def first(*names: str) -> Any:
        return next(declared[name] for name in names if name in declared)

    rope = declared.get("rope_parameters") or {}
    kinds = declared.get("layer_types") or ["full_attention"] * shape.layers
    scale = declared.get("query_pre_attn_scalar", shape.head_dim) ** -0.5
    scale = scale if declared.get("scale_attn_weights", True) else 1.0
    attention = []
    for layer, kind in enumerate(kinds):
        slides = family.windows == "all" or (family.windows == "by_layer" and kind == "sliding_attention")
        attention.append(
            Attention(
                scale / (layer + 1 if declared.get("scale_attn_by_inverse_layer_idx") else 1),
                config.sliding_window if slides else None,
                config.attn_logit_softcapping if family.attention_softcap else None,
                None if shape.learned_positions else kind if kind in rope else "all",
            )
        )
    pad = None if family.pad_learns else config.pad_token_id
    return Numerics(
        norm_eps=first("rms_norm_eps", "layer_norm_epsilon", "layer_norm_eps"),
        activation=first("hidden_act", "hidden_activation", "activation_function"),
        attention=tuple(attention),
        rotaries={key: _rotary(config, key, shape) for key in {one.rotary for one in attention} if key},
        logit_softcap=config.final_logit_softcapping if family.logit_softcap else None,
        parallel_residual=declared.get("use_parallel_residual", False),
        normalize_gates=declared.get("norm_topk_prob", True),
        frozen_token=pad if pad is None or pad >= 0 else pad + shape.vocab,
    )


def _rotary(config: Any, key: str, shape: ModelShape) -> tuple[tuple[float, ...], float]:
    import torch
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = config.rope_parameters.get(key, config.rope_parameters)
    if rope["rope_type"] == "default":
        width = int(shape.head_dim * rope.get("partial_rotary_factor", 1.0))
        frequencies, factor = 1.0 / rope["rope_theta"] ** (torch.arange(0, width, 2).float() / width), 1.0
    else:
        layer_type = None if key == "all" else key
        frequencies, factor = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, layer_type=layer_type)
    return tuple(frequencies.tolist()), float(factor)
