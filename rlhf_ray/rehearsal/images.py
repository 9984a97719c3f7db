"""Made-up images, and what takes the place of a tower's forward pass, since transformers' own reads values."""

from functools import lru_cache, partial
from math import ceil
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from planner.dataflow.graph import Call
from planner.shapes.towers import TowerShape

from ..images.files import ImageFile
from ..images.tokens import ImageInput
from ..models.spec import ModelSpec
from ..models.vision.tower import PixelInputs, VisionTower, recomputed
from ..worker.requests import FEATURES, CallInputs, TowerNode, TowerRequest
from .script import RehearsalScript

ENCODED_IMAGES = 4  # by each rank of a tower's call


class MadeUpEncoding(NamedTuple):
    """A tower's task as a worker gets it."""

    request: TowerRequest
    inputs: CallInputs


def made_up_encoding(script: RehearsalScript, call: Call, largest: bool) -> MadeUpEncoding:
    """Of one of the largest images, or else of a few of mean size."""
    load = call.work.images
    assert load
    spec = script.specs[call.name]
    sizes = [load.max_tokens] if largest else [ceil(load.tokens)] * ENCODED_IMAGES
    images = {(number, 0): _image(spec, number, tokens) for number, tokens in enumerate(sizes)}
    return MadeUpEncoding(TowerRequest(TowerNode(call.name)), CallInputs({FEATURES: images}))


def put_images(script: RehearsalScript, call: Call, row: int, prompt: np.ndarray) -> tuple[ImageInput, ...]:
    """Writes as many into a prompt as the call's rows have on average, and gives them."""
    load = call.work.images
    if load is None:
        return ()
    spec = script.specs[str(call.model)]
    assert spec.shape.tower
    first = ceil(row * load.per_row)
    count = min(ceil((row + 1) * load.per_row) - first, (len(prompt) - 1) // 2)
    images = []
    start = 1
    for number in range(first, first + count):
        tokens = min(ceil(load.tokens), (len(prompt) - 1) // count - 1)
        features = None
        if load.encoded:
            features = _zeros(tokens * spec.shape.tower.feature_width * getattr(torch, script.dtype).itemsize)
        images.append(_image(spec, number, tokens, features))
        prompt[start : start + tokens] = images[-1].ids
        start += tokens + 1
    return tuple(images)


def plain_tower_pass(tower: VisionTower, image: ImageInput, _: PixelInputs | None = None) -> Tensor:
    """Each layer's own products, and attention between the patches."""
    shape = tower.spec.shape.tower
    assert shape
    layers = max((module for module in tower.modules() if isinstance(module, nn.ModuleList)), key=len)
    patches = next(tower.parameters()).new_zeros(image.tokens * shape.patches_per_token, shape.hidden)
    for number, layer in enumerate(layers):
        patches = recomputed(partial(_plain_layer, shape, layer, number >= shape.windowed_layers), patches)
    return patches[: image.tokens, :1].repeat(1, shape.feature_width)


def _plain_layer(shape: TowerShape, layer: nn.Module, attends: bool, patches: Tensor) -> Tensor:
    products = [
        module(nn.functional.pad(patches, (0, module.in_features - shape.hidden)))
        for module in layer.modules()
        if isinstance(module, nn.Linear)
    ]
    if attends:
        seen = (
            shape.tile_patches
            if shape.tile_patches and len(patches) % shape.tile_patches == 0
            else len(patches)
        )
        heads = patches.view(-1, seen, shape.heads, shape.hidden // shape.heads).transpose(1, 2)
        products.append(nn.functional.scaled_dot_product_attention(heads, heads, heads).flatten()[:1, None])
    return patches + sum(product[:, :1] for product in products)


def _image(spec: ModelSpec, number: int, tokens: int, features: np.ndarray | None = None) -> ImageInput:
    assert spec.family.vision
    file = ImageFile(f"{number} of {tokens}", 1, 1, b"", b"")
    grid = (1, tokens) if spec.family.vision.axes else None
    return ImageInput(file, tokens, grid, features, spec.frozen_tower)


@lru_cache(maxsize=4)
def _zeros(size: int) -> np.ndarray:
    return np.zeros(size, np.uint8)
