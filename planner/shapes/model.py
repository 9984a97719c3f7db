"""The shape of a model: all that geometry and costs need to know of it, read from its `config.json`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..errors import PlanError
from .families import FAMILIES

Dims = tuple[int, ...]


@dataclass(frozen=True)
class ModelShape:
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
    biases: tuple[str, ...] = ()  # among qkv, out, up, down and norm (which makes every norm a LayerNorm)
    qk_norm: bool = False
    post_norms: bool = False  # a norm after attention and after the FFN, besides those before
    learned_positions: bool = False
    joint_qkv: bool = False  # the original has one projection for queries, keys and values
    capped_scores: bool = False  # attention scores pass through a soft cap
    stock_tensors: tuple[tuple[str, Dims], ...] = ()  # a stock model's own parameters, where they are known

    @classmethod
    def from_config(
        cls, config: Mapping[str, Any], labels: int = 0, lora_rank: int = 0, lora_targets: Sequence[str] = ()
    ) -> "ModelShape":
        """An architecture outside the table gets its nearest dense shape, and is not splittable."""
        kind = config.get("model_type", "")
        family = FAMILIES[kind].defaults if kind in FAMILIES else None
        given = {
            _ALIASES.get(key, key): value for key, value in (config.get("text_config") or config).items()
        }
        value = {**(family or {}), **{key: item for key, item in given.items() if item is not None}}
        if "num_key_value_heads" in given:  # null means as many as query heads, not the family's default
            value["num_key_value_heads"] = given["num_key_value_heads"]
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
            **{key: (family or {}).get(key, False) for key in _TRAITS},
        )
        return replace(shape, lora_targets=_targets(shape, lora_targets))

    @property
    def projections(self) -> dict[str, tuple[int, int]]:
        """(outputs, inputs) of each projection of a layer that LoRA can adapt, as the original has them."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        outputs = {"qkv": queries + 2 * keys} if self.joint_qkv else {"q": queries, "k": keys, "v": keys}
        found = {name: (width, self.hidden) for name, width in outputs.items()}
        found["out"] = (self.hidden, queries)
        if not self.experts:
            found |= dict.fromkeys(("gate", "up") if self.gated else ("up",), (self.ffn, self.hidden))
            found["down"] = (self.hidden, self.ffn)
        return found

    def takes_flash(self, dtype_bytes: int) -> bool:
        """Whether torch's variable-length flash attention can run it, on a GPU that has that."""
        narrow = self.head_dim <= 256 and self.head_dim % 8 == 0
        return self.splittable and dtype_bytes == 2 and narrow and not self.capped_scores


def why_stock(config: Mapping[str, Any]) -> str | None:
    """Why a model has to run on its stock forward pass; None if our decoder implements all of its config."""
    kind = config.get("model_type")
    if kind not in FAMILIES:
        return f"its architecture, {kind}, is not in the family table"
    for key in _UNIMPLEMENTED:
        if config.get(key):
            return f"its config sets {key}"
    if config.get("decoder_sparse_step", 1) != 1 or config.get("is_causal") is False:
        return "its layers are not all alike and causal"
    layer_types = set(config.get("layer_types") or ())
    if layer_types - {"full_attention", "sliding_attention"} or (kind == "mistral" and layer_types):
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


def _targets(shape: ModelShape, targets: Sequence[str]) -> tuple[str, ...]:
    """Our names for LoRA targets, which may be given as PEFT's module names."""
    if not shape.splittable:
        return tuple(targets)
    wanted: set[str] = set()
    for target in targets:
        names = _MODULES.get(target, (target,))
        if not set(names) <= set(shape.projections):
            raise PlanError(
                f"LoRA target {target!r} is not a projection of this model. "
                f"Choose among {', '.join(shape.projections)}."
            )
        wanted.update(names)
    return tuple(name for name in shape.projections if name in wanted)


_TRAITS = ("qk_norm", "post_norms", "learned_positions", "joint_qkv")
# fmt: off
_ALIASES = {
    "n_layer": "num_hidden_layers", "n_layers": "num_hidden_layers", "num_layers": "num_hidden_layers",
    "n_embd": "hidden_size", "n_embed": "hidden_size", "dim": "hidden_size", "d_model": "hidden_size",
    "n_head": "num_attention_heads", "n_heads": "num_attention_heads", "num_heads": "num_attention_heads",
    "n_inner": "intermediate_size", "hidden_dim": "intermediate_size", "ffn_dim": "intermediate_size",
    "num_experts": "num_local_experts", "n_routed_experts": "num_local_experts",
    "n_positions": "max_position_embeddings",
}
_MODULES = {
    "q_proj": ("q",), "k_proj": ("k",), "v_proj": ("v",), "o_proj": ("out",),
    "gate_proj": ("gate",), "up_proj": ("up",), "down_proj": ("down",),
    "c_attn": ("qkv",), "c_fc": ("up",), "c_proj": ("out", "down"),
    "query_key_value": ("qkv",), "dense": ("out",), "dense_h_to_4h": ("up",), "dense_4h_to_h": ("down",),
}
# fmt: on
_UNIMPLEMENTED = (
    *("quantization_config", "use_bidirectional_attention", "add_cross_attention", "mlp_only_layers"),
    *("attention_chunk_size", "per_layer_config"),
)
