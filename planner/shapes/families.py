"""The family table: each known architecture's defaults, its weights' names, and where its arithmetic differs."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from . import stacks
from .towers import VisionFamily


@dataclass(frozen=True)
class ModelFamily:
    """`modules` maps our names to the checkpoint's, which start with `base` and, in a layer, `layers`."""

    classes: str  # the start of its class names in transformers
    modules: Mapping[str, str]
    defaults: Mapping[str, Any]  # of its config class in transformers, with the traits that set its shape
    stack: stacks.StackReader | None = None  # where its layers are not all plain
    parameters: Mapping[str, str] = field(
        default_factory=dict
    )  # tensors that are not a module's weight or bias
    renames: tuple[
        tuple[str, str], ...
    ] = ()  # other starts that a checkpoint's names may have, and ours for them
    text_type: str | None = None  # it has a vision tower, and its `text_config` is of this type
    vision: VisionFamily | None = None
    native_type: str | None = (
        None  # transformers runs it as this type, so the code that it brings is not needed
    )
    carries: bool = False  # its checkpoints have tensors that we do not train, which an export copies
    unimplemented: tuple[str, ...] = ()  # config keys that send it to the stock path
    base: str = "model"
    loaded_base: str | None = None  # what transformers calls `base` once it is loaded, if that differs
    layers: str = "layers"
    head: str = "lm_head"
    transposed: bool = False  # a layer's matrices are stored [inputs, outputs]
    qkv_by_head: bool = False  # the rows of a joint projection go query, key, value for each head in turn
    centred_norms: bool = False  # they multiply by 1 + weight
    scaled_embedding: bool = False  # by the root of its width
    rotary: bool = True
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
    **{f"expert_{name}": f"mlp.experts.{{}}.{name}_proj" for name in ("gate", "up", "down")},
}
_MIXTRAL = _LLAMA | {
    "router": "block_sparse_moe.gate",
    **{
        f"expert_{name}": f"block_sparse_moe.experts.{{}}.w{n}"
        for n, name in enumerate(("gate", "down", "up"), 1)
    },
}
_QWEN_HYBRID = _QWEN3_MOE | {
    **{f"in_{name}": f"linear_attn.in_proj_{name}" for name in ("qkvz", "ba", "qkv", "z", "b", "a")},
    **{"conv": "linear_attn.conv1d", "state_norm": "linear_attn.norm", "state_out": "linear_attn.out_proj"},
    **{f"shared_{name}": f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down")},
    "shared_weight": "mlp.shared_expert_gate",
}
_DEEPSEEK = _QWEN3_MOE | {
    **{
        "q_down": "self_attn.q_a_proj",
        "q_down_norm": "self_attn.q_a_layernorm",
        "q_up": "self_attn.q_b_proj",
    },
    **{"kv_down": "self_attn.kv_a_proj_with_mqa", "kv_down_norm": "self_attn.kv_a_layernorm"},
    **{f"shared_{name}": f"mlp.shared_experts.{name}_proj" for name in ("gate", "up", "down")},
    "kv_up": "self_attn.kv_b_proj",
}
_NEMOTRON = {
    **{"embedding": "embeddings", "norm": "norm_f", "attention_norm": "norm", "ffn_norm": "norm"},
    **{name: f"mixer.{name}_proj" for name in ("q", "k", "v", "up", "down")},
    **{"out": "mixer.o_proj", "router": "mixer.gate", "conv": "mixer.conv1d", "state_norm": "mixer.norm"},
    **{"state_in": "mixer.in_proj", "state_out": "mixer.out_proj"},
    **{"latent_in": "mixer.fc1_latent_proj", "latent_out": "mixer.fc2_latent_proj"},
    **{f"expert_{name}": f"mixer.experts.{{}}.{name}_proj" for name in ("up", "down")},
    **{f"shared_{name}": f"mixer.shared_experts.{name}_proj" for name in ("up", "down")},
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
_GEMMA: dict[str, Any] = {"centred_norms": True, "scaled_embedding": True}
_GPT_TRAITS = {"gated": False, "joint_qkv": True}


def _defaults(*sizes: int | None, **traits: Any) -> dict[str, Any]:
    """`sizes` are in the order of `_SIZES`. None follows from the others."""
    return dict(zip(_SIZES, sizes, strict=True), **traits)


def _experts(count: int, active: int, width: int, **others: Any) -> dict[str, Any]:
    return {
        "num_local_experts": count,
        "num_experts_per_tok": active,
        "moe_intermediate_size": width,
        **others,
    }


def _qwen_hybrid(classes: str, *sizes: int | None, **experts: Any) -> ModelFamily:
    linear = {
        "num_key_heads": 16,
        "num_value_heads": 32,
        "key_head_dim": 128,
        "value_head_dim": 128,
        "conv_kernel_dim": 4,
    }
    defaults = _defaults(
        *sizes, **_QWEN3_TRAITS, **experts, **{f"linear_{key}": size for key, size in linear.items()}
    )
    parameters = {"step_offset": "linear_attn.dt_bias", "log_decay": "linear_attn.A_log"}
    renames = (("model.language_model.", "model."),)
    return ModelFamily(
        classes,
        _QWEN_HYBRID,
        defaults,
        stacks.qwen_hybrid,
        parameters,
        renames,
        carries=True,
        centred_norms=True,
    )


def _corrected(
    classes: str, stack: stacks.StackReader, defaults: dict[str, Any], **traits: Any
) -> ModelFamily:
    """With DeepSeek-V3's routing."""
    parameters = {"router_correction": "mlp.gate.e_score_correction_bias"}
    return ModelFamily(
        classes, _DEEPSEEK, {"n_shared_experts": 1} | defaults, stack, parameters, carries=True, **traits
    )


def _with_vision(text_type: str, classes: str, base: str, **traits: Any) -> ModelFamily:
    return replace(
        FAMILIES[text_type], classes=classes, base=base, text_type=text_type, carries=True, **traits
    )


_LATENT = {
    "qk_rope_head_dim": 64,
    "kv_lora_rank": 512,
    "bias_switches": {"attention_bias": ("q_down", "kv_down", "out")},
}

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
    "seed_oss": ModelFamily(
        "SeedOss", _LLAMA,
        _defaults(64, 4096, 80, 8, 128, 27648, 155136, 524288, attention_bias=True,
                  bias_switches={"attention_bias": ("qkv",)}),
        unimplemented=("attention_out_bias", "mlp_bias"),
    ),
    "gemma": ModelFamily(
        "Gemma", _LLAMA,
        _defaults(28, 3072, 16, 16, 256, 24576, 256000, 8192, **_GEMMA_TRAITS),
        **_GEMMA,
    ),
    "gemma2": ModelFamily(
        "Gemma2", _GEMMA2,
        _defaults(26, 2304, 8, 4, 256, 9216, 256000, 8192, **_GEMMA_TRAITS, post_norms=True),
        **_GEMMA, windows="by_layer", attention_softcap=True, logit_softcap=True,
    ),
    "gemma3_text": ModelFamily(
        "Gemma3Text", _GEMMA2,
        _defaults(26, 2304, 8, 4, 256, 9216, 262208, 131072, **_GEMMA_TRAITS, post_norms=True, qk_norm=True),
        **_GEMMA, windows="by_layer", logit_softcap=True,
    ),
    "gpt2": ModelFamily(
        "GPT2", _GPT2,
        _defaults(12, 768, 12, None, None, None, 50257, 1024, **_GPT_TRAITS, tie_word_embeddings=True,
                  learned_positions=True, biases=("qkv", "out", "up", "down", "norm")),
        base="transformer", layers="h", transposed=True, pad_learns=True, rotary=False,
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
        stacks.qwen_sparse, windows="all",
    ),
    "mixtral": ModelFamily(
        "Mixtral", _MIXTRAL,
        _defaults(32, 4096, 32, 8, None, 14336, 32000, 131072, num_local_experts=8, num_experts_per_tok=2),
        windows="all",
    ),
    "qwen3_next": _qwen_hybrid(
        "Qwen3Next", 48, 2048, 16, 2, 256, 5632, 151936, 32768,
        **_experts(512, 10, 512, shared_expert_intermediate_size=512),
    ),
    "qwen3_5_text": _qwen_hybrid("Qwen3_5Text", 32, 4096, 16, 4, 256, 12288, 248320, 32768),
    "qwen3_5_moe_text": _qwen_hybrid(
        "Qwen3_5MoeText", 40, 2048, 16, 2, 256, None, 248320, 32768,
        **_experts(256, 8, 512, shared_expert_intermediate_size=512),
    ),
    "deepseek_v3": _corrected(
        "DeepseekV3", stacks.deepseek,
        _defaults(61, 7168, 128, None, 64, 18432, 129280, 4096, **_experts(256, 8, 2048), **_LATENT,
                  first_k_dense_replace=3, q_lora_rank=1536, qk_nope_head_dim=128, v_head_dim=128),
        native_type="deepseek_v3",
    ),
    "glm4_moe_lite": _corrected(
        "Glm4MoeLite", stacks.deepseek,
        _defaults(47, 2048, 20, None, None, 10240, 154880, 202752, **_experts(64, 4, 1536), **_LATENT,
                  first_k_dense_replace=1, q_lora_rank=768, qk_nope_head_dim=192, v_head_dim=256),
    ),
    "glm4_moe": _corrected(
        "Glm4Moe", stacks.glm,
        _defaults(46, 4096, 96, 8, None, 10944, 151552, 131072, **_experts(128, 8, 1408),
                  first_k_dense_replace=1, bias_switches={"attention_bias": ("qkv",)}),
    ),
    "gpt_oss": ModelFamily(
        "GptOss", _LLAMA | {"router": "mlp.router"},
        _defaults(36, 2880, 64, 8, 64, 2880, 201088, 131072, num_local_experts=128, num_experts_per_tok=4,
                  attention_bias=True, bias_switches=_ATTENTION_BIAS, biases=("router", "up", "down")),
        stacks.gpt_oss,
        {"sinks": "self_attn.sinks", "up": "mlp.experts.gate_up_proj", "down": "mlp.experts.down_proj",
         "up_bias": "mlp.experts.gate_up_proj_bias", "down_bias": "mlp.experts.down_proj_bias"},
        windows="by_layer",
    ),
    "nemotron_h": ModelFamily(
        "NemotronH", _NEMOTRON,
        _defaults(4, 4096, 32, 8, 128, 21504, 131072, 4096, gated=False,
                  **_experts(8, 2, 7688, moe_shared_expert_intermediate_size=7688),
                  n_groups=8, mamba_num_heads=128, mamba_head_dim=64, ssm_state_size=128, conv_kernel=4,
                  use_conv_bias=True, bias_switches={"use_conv_bias": ("conv",)}),
        stacks.nemotron,
        {"step_offset": "mixer.dt_bias", "log_decay": "mixer.A_log", "skip": "mixer.D",
         "router_correction": "mixer.gate.e_score_correction_bias"},
        (("model.", "backbone."),), base="backbone", loaded_base="model", native_type="nemotron_h", carries=True,
        unimplemented=("use_bias", "mlp_bias"), rotary=False, pad_learns=True,
    ),
    "granite": ModelFamily(
        "Granite", _LLAMA,
        _defaults(32, 4096, 32, None, None, 11008, 32000, 2048,
                  bias_switches={**_ATTENTION_BIAS, "mlp_bias": ("up", "down")}),
    ),
    **{
        classes.lower(): ModelFamily(
            classes, _GEMMA2,
            _defaults(32, 4096, 32, None, None, 11008, 50304, 2048, bias_switches=_ATTENTION_BIAS,
                      post_norms=True, no_pre_norms=True),
            stacks.olmo, windows="by_layer",
        )
        for classes in ("Olmo2", "Olmo3")
    },
    "phi3": ModelFamily(
        "Phi3", _LLAMA | {"qkv": "self_attn.qkv_proj", "up": "mlp.gate_up_proj"},
        _defaults(32, 3072, 32, None, None, 8192, 32064, 4096, joint_qkv=True),
        stacks.phi, windows="all",
    ),
}
_QWEN_VISION: dict[str, Any] = {
    "base": "model.language_model",
    "renames": (
        *((f"model.{name}", f"model.language_model.{name}") for name in ("layers", "embed_tokens", "norm")),
        ("visual.", "model.visual."),
    ),
}
_QWEN2_TOWER = VisionFamily("qwen", {"visual": "model.visual."}, "blocks", (16, 24, 24))
_QWEN3_TOWER = _QWEN2_TOWER._replace(axes="interleaved", sections=(24, 20, 20))
_QWEN3_5_TOWER = _QWEN3_TOWER._replace(sections=(11, 11, 10))
_GEMMA_TOWER = VisionFamily(
    "gemma", {"vision_tower": "vision_tower.vision_model.", "multi_modal_projector": "multi_modal_projector."},
    bidirectional=True,
)
_IDEFICS_TOWER = VisionFamily("idefics", {"vision_model": "model.vision_model.", "connector": "model.connector."})
FAMILIES |= {
    "kimi_k2": FAMILIES["deepseek_v3"],
    "qwen3_5": _with_vision("qwen3_5_text", "Qwen3_5", vision=_QWEN3_5_TOWER, **_QWEN_VISION),
    "qwen3_5_moe": _with_vision("qwen3_5_moe_text", "Qwen3_5Moe", vision=_QWEN3_5_TOWER, **_QWEN_VISION),
    "qwen2_vl": _with_vision("qwen2", "Qwen2VL", vision=_QWEN2_TOWER, **_QWEN_VISION),
    "qwen2_5_vl": _with_vision("qwen2", "Qwen2_5_VL", vision=_QWEN2_TOWER, **_QWEN_VISION),
    "qwen3_vl": _with_vision("qwen3", "Qwen3VL", vision=_QWEN3_TOWER, **_QWEN_VISION),
    "qwen3_vl_moe": _with_vision(
        "qwen3_moe", "Qwen3VLMoe", vision=_QWEN3_TOWER, modules=_LLAMA | {"router": "mlp.gate"},
        parameters={"up": "mlp.experts.gate_up_proj", "down": "mlp.experts.down_proj"},
        unimplemented=("mlp_only_layers",), **_QWEN_VISION,
    ),
    "idefics3": _with_vision("llama", "Idefics3", "model.text_model", vision=_IDEFICS_TOWER),
    "smolvlm": _with_vision("llama", "SmolVLM", "model.text_model", vision=_IDEFICS_TOWER),
    "gemma3": _with_vision(
        "gemma3_text", "Gemma3", "language_model.model", head="language_model.lm_head",
        loaded_base="model.language_model", vision=_GEMMA_TOWER,
        renames=(
            ("model.language_model.", "language_model.model."),
            *((f"{start}vision_tower.{inner}", "vision_tower.vision_model.")
              for start in ("", "model.") for inner in ("vision_model.", "")),
            ("model.multi_modal_projector.", "multi_modal_projector."),
        ),
    ),
}
# fmt: on
