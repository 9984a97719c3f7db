"""The shape of a model: all that geometry and costs need to know of it, read from its `config.json`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

from ..errors import PlanError
from .families import FAMILIES
from .layers import Attention, Dims, Experts, LayerSpec, Mlp, Recurrence
from .towers import TowerShape


@dataclass(frozen=True)
class ModelShape:
    """Without a `stack`, every layer has the attention and the FFN that the other fields describe."""

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int  # of one expert, where there are experts
    vocab: int
    gated: bool = True  # three FFN matrices rather than two
    tied: bool = False
    labels: int = 0  # outputs of a scalar head; 0 means a language-model head
    max_positions: int = 0  # the longest sequence that it takes; 0 means not known
    experts: int = 0
    active_experts: int = 0
    lora_rank: int = 0
    splittable: bool = True  # False: it runs on its stock forward pass, and only data-parallel
    lora_targets: tuple[str, ...] = ()  # among `projections`; none means all of them
    biases: tuple[str, ...] = ()  # the tensors that have one; `norm` makes every norm a LayerNorm
    qk_norm: bool = False
    post_norms: bool = False  # a norm after attention and after the FFN, besides those before
    no_pre_norms: bool = False
    learned_positions: bool = False
    joint_qkv: bool = False  # the original has one projection for queries, keys and values
    capped_scores: bool = False  # attention scores pass through a soft cap
    stock_tensors: tuple[tuple[str, Dims], ...] = ()  # a stock model's own parameters, where they are known
    stack: tuple[LayerSpec, ...] = field(default=(), hash=False)
    tower: TowerShape | None = None
    is_tower: bool = False  # it is a frozen tower alone, which has a call of its own
    stock_tower: tuple[str, ...] = ()  # how the names of a stock model's tower start

    @classmethod
    def from_config(
        cls, config: Mapping[str, Any], labels: int = 0, lora_rank: int = 0, lora_targets: Sequence[str] = ()
    ) -> "ModelShape":
        """An architecture outside the table gets its nearest dense shape, and is not splittable."""
        kind = config.get("model_type", "")
        family = FAMILIES[kind].defaults if kind in FAMILIES else None
        given = {_ALIASES.get(key, key): value for key, value in text_config(config).items()}
        value = {**(family or {}), **{key: item for key, item in given.items() if item is not None}}
        # In these, null has a meaning of its own, and is not the family's default.
        value |= {key: given[key] for key in ("num_key_value_heads", "q_lora_rank") if key in given}
        value["qk_norm"] = value.get("use_qk_norm" if kind == "glm4_moe" else "qk_norm", False)
        hidden, layers = _size(value, "hidden_size"), _size(value, "num_hidden_layers")
        if not hidden or not layers:
            raise PlanError(
                "config.json gives no hidden_size or num_hidden_layers, so the model has no shape."
            )
        heads = _size(value, "num_attention_heads") or 1
        experts = _size(value, "num_local_experts")
        ffn = _size(value, "moe_intermediate_size") if experts else 0
        biases = value.get("biases", ())
        for switch, names in value.get("bias_switches", {}).items():
            biases += names if value.get(switch) else ()
        may_cap = kind in FAMILIES and FAMILIES[kind].attention_softcap
        traits: dict[str, Any] = {key: family is not None and bool(value.get(key)) for key in _TRAITS}
        shape = cls(
            layers=layers,
            hidden=hidden,
            heads=heads,
            kv_heads=_size(value, "num_key_value_heads") or heads,
            head_dim=_size(value, "head_dim") or hidden // heads,
            ffn=ffn or _size(value, "intermediate_size") or 4 * hidden,
            vocab=_size(value, "vocab_size"),
            gated=value.get("gated", family is not None or "rms_norm_eps" in value),
            tied=bool(value.get("tie_word_embeddings", family is None)) and not labels,
            labels=labels,
            max_positions=_max_positions(value),
            experts=experts,
            active_experts=_size(value, "num_experts_per_tok") if experts else 0,
            lora_rank=lora_rank,
            splittable=why_stock(config) is None,
            biases=biases,
            capped_scores=may_cap and given.get("attn_logit_softcapping", "by default") is not None,
            tower=TowerShape.from_config(config, hidden),
            **traits,
        )
        if family and (stack := FAMILIES[kind].stack):
            dense = Mlp(_size(value, "intermediate_size"), shape.gated)
            shape = shape.with_layers(stack(value, shape.attention, dense))
        return _interned(replace(shape, lora_targets=_targets(shape, kind, lora_targets)))

    def with_layers(self, stack: Sequence[LayerSpec]) -> "ModelShape":
        sparse = [layer.ffn for layer in stack if isinstance(layer.ffn, Experts)]
        counts = (sparse[0].count, sparse[0].active) if sparse else (0, 0)
        return replace(
            self, stack=tuple(stack), layers=len(stack), experts=counts[0], active_experts=counts[1]
        )

    def tower_alone(self) -> "ModelShape":
        """The model of the call that encodes this one's images."""
        assert self.tower
        return ModelShape(
            layers=self.tower.layers,
            hidden=self.tower.hidden,
            heads=self.tower.heads,
            kv_heads=self.tower.heads,
            head_dim=self.tower.hidden // self.tower.heads,
            ffn=self.tower.ffn,
            vocab=0,
            labels=1,
            splittable=False,
            stock_tensors=(("tower", (self.tower.weights,)),),
            tower=self.tower,
            is_tower=True,
        )

    @property
    def trains_tower(self) -> bool:
        return self.tower is not None and self.tower.trained

    @property
    def attention(self) -> Attention:
        return Attention(self.heads, self.kv_heads, self.head_dim, self.qk_norm, self.joint_qkv)

    @cached_property
    def layer_specs(self) -> tuple[LayerSpec, ...]:
        sparse = Experts(self.experts, self.active_experts, self.ffn, self.gated)
        plain = LayerSpec(self.attention, sparse if self.experts else Mlp(self.ffn, self.gated))
        return self.stack or (plain,) * self.layers

    @cached_property
    def layer_kinds(self) -> tuple[LayerSpec, ...]:
        return tuple(dict.fromkeys(self.layer_specs))

    @cached_property
    def expert_layers(self) -> tuple[int, ...]:
        return tuple(n for n, layer in enumerate(self.layer_specs) if isinstance(layer.ffn, Experts))

    @cached_property
    def recurrent(self) -> bool:
        return any(isinstance(layer.mixer, Recurrence) for layer in self.layer_kinds)

    @cached_property
    def has_sinks(self) -> bool:
        return any(isinstance(layer.mixer, Attention) and layer.mixer.sinks for layer in self.layer_kinds)

    @cached_property
    def takes_paged_kernel(self) -> bool:
        """Whether the built-in engine's decoding kernel can run its attention."""
        mixers = (layer.mixer for layer in self.layer_kinds if layer.mixer)
        return not self.has_sinks and all(isinstance(mixer, Attention | Recurrence) for mixer in mixers)

    @property
    def projections(self) -> list[str]:
        """Those that LoRA can adapt, as the original has them."""
        parts = (part for layer in self.layer_kinds for part in layer if part)
        tensors = (item for part in parts for item in part.tensors(self.hidden).items())
        return list(
            dict.fromkeys(each for name, one in tensors if one.adaptable for each in one.parts or [name])
        )

    @cached_property
    def _flash_sized(self) -> bool:
        mixers = (
            layer.mixer
            for layer in self.layer_kinds
            if layer.mixer and not isinstance(layer.mixer, Recurrence)
        )
        return all(mixer.sizes.query.width <= 256 and mixer.sizes.query.width % 8 == 0 for mixer in mixers)

    def takes_flash(self, dtype_bytes: int) -> bool:
        """Whether torch's variable-length flash attention can run it, on a GPU that has that."""
        return self.splittable and dtype_bytes == 2 and self._flash_sized and not self.capped_scores


@lru_cache(maxsize=256)
def _interned(shape: ModelShape) -> ModelShape:
    """One object for equal shapes, so that the caches that are keyed on one need not compare its layers."""
    return shape


def text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """That of the language model, under the type that transformers knows it by."""
    family, inner = FAMILIES.get(config.get("model_type", "")), config.get("text_config")
    if not (inner or (family and family.text_type)):
        return {**config, "model_type": (family and family.native_type) or config.get("model_type")}
    outer = {key: config[key] for key in ("tie_word_embeddings",) if key in config}
    if not (family and family.vision):
        return {**(inner or {}), **outer, **({"model_type": family.text_type} if family else {})}
    if family.vision.axes == "blocks" and not inner:  # Qwen2-VL's makers keep these keys at the top
        inner = {key: value for key, value in config.items() if key not in ("vision_config", "architectures")}
    found = {**(inner or {}), **outer, "model_type": family.text_type}
    if family.text_type == "qwen3_moe":  # with a tower, transformers always routes so
        found["norm_topk_prob"] = True
    for key in ("rope_scaling", "rope_parameters"):
        if family.vision.axes and family.text_type in _PLAIN_ROPE_TYPES and found.get(key):
            found[key] = _for_text_alone(found[key])
    return found


def rotary_sections(config: Mapping[str, Any]) -> tuple[int, ...]:
    """How many rotary frequencies go to time, height and width. Empty if positions have one axis."""
    vision = FAMILIES[config["model_type"]].vision
    if vision is None:
        return ()
    (rope, *_) = _ropes(config.get("text_config") or config)
    return tuple(rope.get("mrope_section") or vision.sections) if vision.axes else ()


def _for_text_alone(rope: Mapping[str, Any]) -> dict[str, Any]:
    """Text has the same position on all three axes, so its rotation is the plain one."""
    kept = {key: value for key, value in rope.items() if key != "type" and not key.startswith("mrope_")}
    kind = _rope_type(rope)
    return kept | {"rope_type": "default" if kind == "mrope" else kind}


def quantization_problem(config: Mapping[str, Any]) -> str | None:
    """Why a checkpoint's weights cannot be read back as floats; None if they can."""
    stated = config.get("quantization_config") or {}
    method = stated.get("quant_method")
    fp8 = method == "fp8" or stated.get("format") == "float-quantized" or stated.get("quant_algo") == "FP8"
    return None if not stated or fp8 or method == "mxfp4" else f"it is quantized with {method}"


def why_stock(config: Mapping[str, Any]) -> str | None:
    """Why a model has to run on its stock forward pass; None if our decoder implements all of its config."""
    kind = config.get("model_type")
    if kind not in FAMILIES:
        return f"its architecture, {kind}, is not in the family table"
    if problem := quantization_problem(config):
        return problem
    family = FAMILIES[kind]
    decoder = (config.get("text_config") or {}).get("model_type", "llama")
    if family.vision and family.vision.kind == "idefics" and decoder != "llama":
        return f"its decoder is a {decoder}"
    config = text_config(config)
    for key in (*_UNIMPLEMENTED, *family.unimplemented):
        if config.get(key):
            return f"its config sets {key}"
    if config.get("is_causal") is False:
        return "its layers are not causal"
    layer_types = set(config.get("layer_types") or ())
    others = layer_types - {"full_attention", "sliding_attention"}
    if (others and "conv" not in family.modules) or (kind == "mistral" and layer_types):
        return f"its config sets layer_types to {', '.join(sorted(layer_types))}"
    for rope in _ropes(config):
        if _rope_type(rope) not in ("default", "linear", "llama3", "yarn"):
            return f"its rotary scaling, {_rope_type(rope)}, is not a static one"
    return None


def _size(config: Mapping[str, Any], key: str) -> int:
    value = config.get(key) or 0
    value = max(value) if isinstance(value, list) else value
    if not isinstance(value, int):
        raise PlanError(f"config.json gives {key} as {value!r}, but it must be a whole number.")
    return max(value, 0)


def _ropes(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    return [part for part in rope.values() if isinstance(part, dict)] or [rope]


def _rope_type(rope: Mapping[str, Any]) -> str:
    return rope.get("rope_type") or rope.get("type") or "default"


def _max_positions(config: Mapping[str, Any]) -> int:
    """YaRN is switched on by adding it to a config, which leaves max_position_embeddings as it was."""
    stated = _size(config, "max_position_embeddings")
    yarns = [rope for rope in _ropes(config) if _rope_type(rope) == "yarn"]
    scaled = [
        (rope.get("factor") or 1) * rope.get("original_max_position_embeddings", stated) for rope in yarns
    ]
    return int(max([stated, *scaled]))


def _targets(shape: ModelShape, kind: str, targets: Sequence[str]) -> tuple[str, ...]:
    """Our names for LoRA targets, which may be given as PEFT's module names."""
    if not shape.splittable:
        return tuple(targets)
    wanted: set[str] = set()
    for target in targets:
        modules = FAMILIES[kind].modules
        names = [name for name in shape.projections if f".{modules[name]}".endswith(f".{target}")]
        names = names or list(_MODULES.get(target, (target,)))
        if not set(names) <= set(shape.projections):
            raise PlanError(
                f"LoRA target {target!r} is not a projection of this model. "
                f"Choose among {', '.join(shape.projections)}."
            )
        wanted.update(names)
    return tuple(name for name in shape.projections if name in wanted)


_PLAIN_ROPE_TYPES = ("qwen2", "qwen3", "qwen3_moe")  # whose configs know of no axes
_TRAITS = ("qk_norm", "post_norms", "no_pre_norms", "learned_positions", "joint_qkv")
# fmt: off
_ALIASES = {
    "n_layer": "num_hidden_layers", "n_layers": "num_hidden_layers", "num_layers": "num_hidden_layers",
    "n_embd": "hidden_size", "n_embed": "hidden_size", "dim": "hidden_size", "d_model": "hidden_size",
    "n_head": "num_attention_heads", "n_heads": "num_attention_heads", "num_heads": "num_attention_heads",
    "n_inner": "intermediate_size", "hidden_dim": "intermediate_size", "ffn_dim": "intermediate_size",
    "num_experts": "num_local_experts", "n_routed_experts": "num_local_experts",
    "n_positions": "max_position_embeddings",
}
# The usual names, which any family takes beside its own.
_MODULES = {
    "q_proj": ("q",), "k_proj": ("k",), "v_proj": ("v",), "o_proj": ("out",),
    "gate_proj": ("gate",), "up_proj": ("up",), "down_proj": ("down",),
    "c_attn": ("qkv",), "c_fc": ("up",), "c_proj": ("out", "down"),
    "query_key_value": ("qkv",), "dense": ("out",), "dense_h_to_4h": ("up",), "dense_4h_to_h": ("down",),
}
# fmt: on
_UNIMPLEMENTED = (
    "use_bidirectional_attention",
    "add_cross_attention",
    "attention_chunk_size",
    "per_layer_config",
)
