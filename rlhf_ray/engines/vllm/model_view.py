"""A model as vLLM gets it: its config, and its tensors under the names that vLLM loads."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from planner.geometry import shards
from planner.shapes.layers import LatentAttention
from planner.shapes.model import text_config

from ...models.checkpoint.naming import stored_parts
from ...models.exporting.export import checkpoint_tensors
from ...models.spec import ModelSpec


def language_config(spec: ModelSpec) -> dict[str, Any]:
    """For when all weights come from the trainer: unquantised, and without a vision tower."""
    config = {
        key: value
        for key, value in text_config(spec.config).items()
        if key not in ("quantization_config", "auto_map")
    }
    return config | {"architectures": [spec.family.classes.removesuffix("Text") + "ForCausalLM"]}


def config_overrides(spec: ModelSpec) -> dict[str, Any]:
    """What makes vLLM compute as the trainer does."""
    shape = spec.shape
    overrides: dict[str, Any] = {"head_dtype": "float32"}
    # YaRN stretches a model beyond the positions that its config states, and vLLM goes by those.
    if shape.max_positions > text_config(spec.config).get("max_position_embeddings", shape.max_positions):
        overrides["max_position_embeddings"] = shape.max_positions
    # transformers always routes these families so, and writes configs that do not say it.
    if shape.splittable and any(isinstance(layer.mixer, LatentAttention) for layer in shape.layer_kinds):
        overrides |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
    return overrides


def vllm_tensors(
    spec: ModelSpec, logical: Mapping[str, Tensor], first_experts: Mapping[str, int]
) -> Iterator[tuple[str, Tensor]]:
    """From logical tensors, and mostly as views of them. One of experts may have only a run of them."""
    for logical_name, held in logical.items():
        for name, tensor in _stored_tensors(spec, logical_name, held, first_experts[logical_name]):
            if spec.shape.splittable and spec.family.text_type:
                name = name.replace(spec.family.base, "model", 1).replace(spec.family.head, "lm_head", 1)
            yield name, tensor


def tied_embedding(spec: ModelSpec) -> str | None:
    """The logical tensor that is the head too."""
    shape = spec.shape
    alike = [
        name for name, dims in shards.logical_tensors(shape).items() if dims == (shape.vocab, shape.hidden)
    ]
    return alike[0] if shape.tied and alike and "lm_head.weight" not in alike else None


def _stored_tensors(
    spec: ModelSpec, name: str, held: Tensor, first_expert: int
) -> Iterator[tuple[str, Tensor]]:
    dims = shards.tensor_specs(spec.shape)[name].dims
    if held.shape == dims:
        yield from checkpoint_tensors(spec, name, held)
        return
    for part in stored_parts(spec, name, dims):
        assert part.expert is not None
        if 0 <= part.expert - first_expert < len(held):
            yield part.name, held[part.expert - first_expert, part.rows.start : part.rows.stop]
