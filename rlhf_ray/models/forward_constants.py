"""The constants of a forward pass, as transformers reads them from a config."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from planner.shapes.families import FAMILIES
from planner.shapes.model import ModelShape


class AttentionConfig(NamedTuple):
    """One layer's attention."""

    scale: float
    window: int | None = None  # how many tokens a query sees, itself included
    softcap: float | None = None
    rotary: str | None = None  # a key of `Numerics.rotaries`


@dataclass(frozen=True)
class ForwardConstants:
    """The constants of a forward pass, as plain data."""

    norm_eps: float
    activation: str
    attention: tuple[AttentionConfig, ...]  # by layer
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


def forward_constants(config_dict: Mapping[str, Any], shape: ModelShape) -> ForwardConstants:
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
        divisor = layer + 1 if declared.get("scale_attn_by_inverse_layer_idx") else 1
        window = config.sliding_window if slides else None
        softcap = config.attn_logit_softcapping if family.attention_softcap else None
        rotary = kind if kind in rope else "all"
        attention.append(
            AttentionConfig(scale / divisor, window, softcap, None if shape.learned_positions else rotary)
        )
    pad = None if family.pad_learns else config.pad_token_id
    return ForwardConstants(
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
