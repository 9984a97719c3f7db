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


def sent_config(spec: ModelSpec, whole_class: bool) -> dict[str, Any]:
    """For when all weights come from the trainer: unquantised, and the decoder's alone unless `whole_class`."""
    given = spec.config if whole_class else text_config(spec.config)
    config = {key: value for key, value in given.items() if key not in ("quantization_config", "auto_map")}
    kind = "ForConditionalGeneration" if whole_class else "ForCausalLM"
    # An MTP head reads this config too, but gets no overrides.
    return (
        config | config_overrides(spec) | {"architectures": [spec.family.classes.removesuffix("Text") + kind]}
    )


def lacks_decoder_class(spec: ModelSpec) -> bool:
    """Whether vLLM knows this model's decoder only as a part of the whole."""
    text_type = spec.family.text_type if spec.shape.splittable else None
    return bool(text_type) and not str(text_type).endswith("_text")


def config_overrides(spec: ModelSpec, whole_class: bool = False) -> dict[str, Any]:
    """What makes vLLM compute as the trainer does."""
    shape = spec.shape
    overrides: dict[str, Any] = {"head_dtype": "float32"}
    # YaRN stretches a model beyond the positions that its config states, and vLLM goes by those.
    if shape.max_positions > text_config(spec.config).get("max_position_embeddings", shape.max_positions):
        overrides["max_position_embeddings"] = shape.max_positions
    # transformers always routes these families so, and writes configs that do not say it.
    if shape.splittable and any(isinstance(layer.mixer, LatentAttention) for layer in shape.layer_kinds):
        overrides |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
    # Likewise, it always interleaves their axes.
    vision = spec.family.vision if shape.splittable else None
    if vision and vision.axes == "interleaved" and whole_class:
        overrides["text_config"] = {"rope_parameters": {"mrope_interleaved": True}, "norm_topk_prob": True}
    return overrides


def vllm_tensors(
    spec: ModelSpec,
    logical: Mapping[str, Tensor],
    first_experts: Mapping[str, int],
    whole_class: bool = False,
) -> Iterator[tuple[str, Tensor]]:
    """From logical tensors, and mostly as views of them. One of experts may have only a run of them."""
    for logical_name, held in logical.items():
        for name, tensor in _stored_tensors(spec, logical_name, held, first_experts[logical_name]):
            if spec.shape.splittable and spec.family.text_type and not whole_class:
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
