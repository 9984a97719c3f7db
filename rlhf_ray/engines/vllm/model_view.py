"""A model as vLLM gets it when all its weights come from us: unquantised, and without a vision tower."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from planner.shapes.model import text_config

from ...models.spec import ModelSpec


def language_config(spec: ModelSpec) -> dict[str, Any]:
    config = {
        key: value
        for key, value in text_config(spec.config).items()
        if key not in ("quantization_config", "auto_map")
    }
    return config | {"architectures": [spec.family.classes.removesuffix("Text") + "ForCausalLM"]}


def vllm_tensors(spec: ModelSpec, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """From a tensor under its name in the checkpoint."""
    if spec.shape.splittable and spec.family.text_type:
        name = name.replace(spec.family.base, "model", 1).replace(spec.family.head, "lm_head", 1)
    if (
        spec.shape.has_sinks and ".experts." in name
    ):  # whole, gpt-oss's would bypass the loaders that a reload records
        yield from ((name.replace(".experts.", f".experts.{n}."), part) for n, part in enumerate(tensor))
    else:
        yield name, tensor
