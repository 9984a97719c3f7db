"""The constants of a forward pass, as transformers reads them from a config."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from planner.shapes.families import FAMILIES
from planner.shapes.layers import LatentAttention
from planner.shapes.model import ModelShape, rotary_sections, text_config


class AttentionConfig(NamedTuple):
    """One layer's attention."""

    scale: float
    window: int | None = None  # how many tokens a query sees, itself included
    softcap: float | None = None
    rotary: str | None = None  # a key of `ForwardConstants.rotaries`
    sinks: Any = None  # in a forward pass, a tensor [heads]
    whole_images: bool = False  # an image's tokens all see each other

    @property
    def plain_scores(self) -> bool:
        return self.softcap is None and self.sinks is None


class RoutingConfig(NamedTuple):
    normalize: bool  # the chosen experts' gates add up to 1
    scale: float  # and are then multiplied by this
    groups: int
    chosen_groups: int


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
    routing: RoutingConfig
    embedding_scale: float
    residual_scale: float  # of what a mixer or an FFN adds
    logit_scale: float
    interleaved_rotary: bool  # in latent attention, neighbouring features rotate together
    clamped_swiglu: tuple[float, float] | None  # the slope of its sigmoid, and its limit
    step_limits: tuple[float, ...]  # of Mamba's time step
    frozen_token: int | None  # its embedding gets no gradient as an input
    rotary_axes: tuple[int, ...] = ()  # for each frequency, whether it turns with time, row or column


def config_object(config: Mapping[str, Any]) -> Any:
    """transformers' own reading of a config, with its defaults and its handling of old keys."""
    from transformers import CONFIG_MAPPING

    copied = json.loads(
        json.dumps(config), object_hook=lambda one: float(one["__float__"]) if "__float__" in one else one
    )
    return CONFIG_MAPPING[config["model_type"]].from_dict(copied)


def image_config(config: Mapping[str, Any]) -> dict[str, int]:
    """The ids of the tokens that stand for an image and frame it, whatever a family's config.json calls them."""
    from transformers import CONFIG_MAPPING

    known = config_object(config) if config["model_type"] in CONFIG_MAPPING else None
    names = ("image", "video", "vision_start", "vision_end", "boi", "eoi")
    keys = (f"{name}_token_id" for name in names)
    found = {key: getattr(known, key, None) if known else config.get(key) for key in keys}
    return {key: id for key, id in found.items() if isinstance(id, int)}


def forward_constants(config_dict: Mapping[str, Any], shape: ModelShape) -> ForwardConstants:
    config, family = config_object(text_config(config_dict)), FAMILIES[config_dict["model_type"]]
    declared = {name: getattr(config, name) for name in config.__dataclass_fields__ if hasattr(config, name)}

    def first(*names: str) -> Any:
        return next(declared[name] for name in names if name in declared)

    rope = declared.get("rope_parameters") or {}
    kinds = declared.get("layer_types") or ["full_attention"] * shape.layers
    scale = declared.get("query_pre_attn_scalar", shape.head_dim) ** -0.5
    scale = declared.get("attention_multiplier", scale if declared.get("scale_attn_weights", True) else 1.0)
    width, mixer = shape.head_dim, shape.layer_specs[0].mixer
    if isinstance(mixer, LatentAttention):
        stretch = 1 + 0.1 * (rope.get("mscale_all_dim") or 0) * math.log(max(1, rope.get("factor") or 1))
        width, scale = mixer.rotary_dim, (mixer.plain_dim + mixer.rotary_dim) ** -0.5 * stretch**2
    attention = []
    for layer, kind in enumerate(kinds):
        slides = family.windows == "all" or (family.windows == "by_layer" and kind == "sliding_attention")
        divisor = layer + 1 if declared.get("scale_attn_by_inverse_layer_idx") else 1
        window = config.sliding_window if slides else None
        softcap = config.attn_logit_softcapping if family.attention_softcap else None
        rotary = kind if kind in rope else "all"
        how = AttentionConfig(scale / divisor, window, softcap, rotary if family.rotary else None)
        attention.append(how._replace(whole_images=bool(family.vision and family.vision.bidirectional)))
    rotaries = {key: _rotary(config, key, width) for key in {one.rotary for one in attention} if key}
    pad = None if family.pad_learns else config.pad_token_id
    return ForwardConstants(
        norm_eps=first("rms_norm_eps", "layer_norm_epsilon", "layer_norm_eps"),
        activation=first("hidden_act", "hidden_activation", "activation_function", "mlp_hidden_act"),
        attention=tuple(attention),
        rotaries=rotaries,
        logit_softcap=config.final_logit_softcapping if family.logit_softcap else None,
        parallel_residual=declared.get("use_parallel_residual", False),
        routing=RoutingConfig(
            declared.get("norm_topk_prob", True),
            *(declared.get(key) or 1 for key in ("routed_scaling_factor", "n_group", "topk_group")),
        ),
        embedding_scale=shape.hidden**0.5
        if family.scaled_embedding
        else declared.get("embedding_multiplier", 1.0),
        residual_scale=declared.get("residual_multiplier", 1.0),
        logit_scale=1.0 if shape.labels else 1 / declared.get("logits_scaling", 1.0),
        interleaved_rotary=bool(declared.get("rope_interleave")),
        clamped_swiglu=(declared.get("swiglu_alpha", 1.702), declared.get("swiglu_limit", 7.0))
        if shape.has_sinks
        else None,
        step_limits=tuple(declared.get("time_step_limit") or (0.0, math.inf)),
        frozen_token=pad if pad is None or pad >= 0 else pad + shape.vocab,
        rotary_axes=_rotary_axes(config_dict, max((len(each) for each, _ in rotaries.values()), default=0)),
    )


def _rotary_axes(config: Mapping[str, Any], frequencies: int) -> tuple[int, ...]:
    vision = FAMILIES[config["model_type"]].vision
    sections = rotary_sections(config)
    if vision is None or not sections:
        return ()
    if vision.axes == "blocks":
        return tuple(axis for axis, count in enumerate(sections) for _ in range(count))
    return tuple(n % 3 if n < 3 * sections[n % 3] else 0 for n in range(frequencies))


def _rotary(config: Any, key: str, head_dim: int) -> tuple[tuple[float, ...], float]:
    import torch
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = config.rope_parameters.get(key, config.rope_parameters)
    if rope["rope_type"] == "default":
        width = int(head_dim * rope.get("partial_rotary_factor", 1.0))
        frequencies, factor = 1.0 / rope["rope_theta"] ** (torch.arange(0, width, 2).float() / width), 1.0
    else:
        layer_type = None if key == "all" else key
        frequencies, factor = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, layer_type=layer_type)
    return tuple(frequencies.tolist()), float(factor)
