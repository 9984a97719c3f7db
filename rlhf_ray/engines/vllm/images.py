"""Images on vLLM. It is given each one's features, so it has no tower and no processor, and expands nothing."""

from collections.abc import Sequence
from types import NoneType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...images.tokens import ImageIndex, ImageInput, PlacedImage
from ...models.spec import ModelSpec
from ...models.vision.encoding import feature_tensor

_FEATURES = "image_embeds"


def prompt_input(spec: ModelSpec, tokens: list[int], images: Sequence[ImageInput], dtype: str) -> Any:
    """A sequence as vLLM's engine takes it."""
    from vllm.inputs import mm_input, tokens_input
    from vllm.multimodal.inputs import MultiModalKwargsItems

    if not images:
        return tokens_input(tokens)
    ids = np.array(tokens)
    placed = ImageIndex(images).locate(ids)
    if not placed:
        return tokens_input(tokens)
    return mm_input(
        np.where(ids < 0, spec.image_token_id, ids).tolist(),
        MultiModalKwargsItems(
            {"image": [_item_of(spec, image, getattr(torch, dtype)) for image, _ in placed]}
        ),
        {"image": [image.file.digest for image, _ in placed]},
        {"image": list(map(_range_of, placed))},
    )


def load_no_processor(longest_image: int) -> None:
    """vLLM would load the model's processor and its tokenizer, only to ask how many tokens an image can have."""
    from vllm.multimodal.registry import MultiModalRegistry

    def info_alone(registry: Any, model_config: Any, **_: Any) -> Any:
        info = registry.get_processing_info(model_config)
        info.get_mm_max_tokens_per_item = lambda **_: {"image": longest_image}
        return SimpleNamespace(info=info)

    MultiModalRegistry.create_processor = info_alone


def keep_deep_features() -> None:
    """Qwen3-VL would add none to its first layers, once it has seen that its tower is missing."""
    from vllm.model_executor.models import qwen3_vl, qwen3_vl_moe

    qwen3_vl.StageMissingLayer = NoneType
    qwen3_vl_moe.StageMissingLayer = NoneType


def clear_deep_features(model: Any) -> None:
    """Their buffers are dropped with the weights. vLLM adds them to every token, and so expects zeros."""
    for buffer in getattr(model, "deepstack_input_embeds", ()):
        buffer.zero_()


def given_features(**inputs: Any) -> list[Tensor]:
    """It takes the place of the model's `embed_multimodal`."""
    return list(inputs.get(_FEATURES, ()))


def _item_of(spec: ModelSpec, image: ImageInput, dtype: torch.dtype) -> Any:
    from vllm.multimodal.inputs import MultiModalBatchedField, MultiModalFieldElem, MultiModalKwargsItem

    fields = {_FEATURES: feature_tensor(image, dtype)}
    if image.grid:
        # vLLM finds the positions from this, which counts patches.
        merged = spec.config["vision_config"].get("spatial_merge_size", 2)
        fields["image_grid_thw"] = torch.tensor([1, image.grid[0] * merged, image.grid[1] * merged])
    return MultiModalKwargsItem(
        {
            name: MultiModalFieldElem(data=value, field=MultiModalBatchedField())
            for name, value in fields.items()
        }
    )


def _range_of(placed: PlacedImage) -> Any:
    from vllm.multimodal.inputs import PlaceholderRange

    first = int(placed.positions[0])
    length = int(placed.positions[-1]) + 1 - first
    if length == len(placed.positions):
        return PlaceholderRange(first, length)
    is_feature = torch.zeros(length, dtype=torch.bool)
    is_feature[placed.positions - first] = True
    return PlaceholderRange(first, length, is_feature)
