"""A known family's vision tower: transformers' own modules, without the decoder.

It encodes one image at a time, so an image's features do not depend on what else a rank has been dealt.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.checkpoint import checkpoint

from planner.shapes.layers import Dims
from planner.shapes.towers import TOWER_PREFIX

from ...errors import JobError
from ...images.tokens import ImageInput
from ..checkpoint.stored import StoredWeights
from ..devices import keeping_buffers, upload
from ..forward_constants import config_object
from ..quiet import quiet_transformers
from ..spec import ModelSpec

PixelInputs = dict[str, Tensor]


class VisionTower(nn.Module):
    """Its parameters have no storage until it is moved by `to_empty`."""

    def __init__(self, spec: ModelSpec, dtype: torch.dtype) -> None:
        from transformers import AutoModel

        super().__init__()
        assert spec.family.vision
        self.spec = spec
        self.dtype = dtype
        self._prefixes = spec.family.vision.modules
        config = config_object(spec.config)
        config.get_text_config().num_hidden_layers = 0
        with quiet_transformers(), torch.random.fork_rng(devices=[]), _parameters_on_meta():
            self.base = AutoModel.from_config(config, dtype=dtype).eval()
        for name, _ in list(self.base.named_children()):
            if name not in self._prefixes:
                delattr(self.base, name)
        self.base.requires_grad_(spec.shape.trains_tower)
        for module in self.base.modules():
            for layer in module if isinstance(module, nn.ModuleList) else ():
                layer.forward = partial(recomputed, layer.forward)

    def tensors(self) -> dict[str, nn.Parameter]:
        """By logical name."""
        return {self._logical_name(name): parameter for name, parameter in self.base.named_parameters()}

    def loaded_names(self) -> dict[str, str]:
        """By logical name, what transformers calls each tensor in the whole model."""
        return {self._logical_name(name): f"model.{name}" for name, _ in self.base.named_parameters()}

    def to_empty(self, *, device: Any, recurse: bool = True) -> "VisionTower":
        """Buffers keep their values, which no checkpoint has."""
        with keeping_buffers(self):
            return super().to_empty(device=device, recurse=recurse)

    @torch.no_grad()
    def load_weights(self) -> None:
        stored = StoredWeights(self.spec)
        if not has_stored_tower(self.spec, stored):
            raise JobError(
                f"The job has images, but the files of {self.spec.path} have no vision tower. Give a complete "
                "checkpoint. If only episodes bring images, generation.images: false hides those."
            )
        for name, parameter in self.tensors().items():
            parameter.copy_(stored.read(name.removeprefix(TOWER_PREFIX)))

    def prepare_pixels(self, image: ImageInput) -> PixelInputs:
        """The work that needs no device, which any thread may do."""
        assert self.spec.processor
        return self.spec.processor.pixel_inputs([image.file])

    def forward(self, image: ImageInput, pixels: PixelInputs | None = None) -> Tensor:
        """[tokens, hidden], with as many columns again for each decoder layer after which features are added."""
        device = next(self.parameters()).device
        inputs = {
            name: upload(value, device) for name, value in (pixels or self.prepare_pixels(image)).items()
        }
        output = self.base.get_image_features(**inputs, return_dict=True)
        parts = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        features = torch.cat([_as_rows(part) for part in parts], 1)
        if len(features) != image.tokens:
            raise JobError(
                f"The tower of {self.spec.path} gives {len(features)} tokens for an image, but its processor's "
                f"files give {image.tokens}. Use the files that came with the model."
            )
        return features

    def _logical_name(self, loaded: str) -> str:
        module, _, rest = loaded.partition(".")
        # Some releases of transformers wrap Gemma's tower in one more module.
        return TOWER_PREFIX + self._prefixes[module] + rest.removeprefix("vision_model.")


def has_stored_tower(spec: ModelSpec, stored: StoredWeights) -> bool:
    assert spec.family.vision
    prefixes = tuple(spec.family.vision.modules.values())
    return any(name.startswith(prefixes) for name in stored.dims)


def list_tower_tensors(spec: ModelSpec) -> tuple[tuple[str, Dims], ...]:
    tensors = VisionTower(spec, torch.float32).tensors()
    return tuple((name, tuple(tensor.shape)) for name, tensor in tensors.items())


@contextmanager
def _parameters_on_meta() -> Iterator[None]:
    def on_meta(_module: nn.Module, _name: str, value: Tensor) -> Any:
        return nn.Parameter(value.to("meta"))

    hook = register_module_parameter_registration_hook(on_meta)
    try:
        yield
    finally:
        hook.remove()


def recomputed(forward: Callable, *args: Any, **kwargs: Any) -> Any:
    """An image has many times more patches than tokens, so a layer keeps only its input."""
    if torch.is_grad_enabled():
        return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)
    return forward(*args, **kwargs)


def _as_rows(features: Any) -> Tensor:
    """Families give one image's features as a tensor or as a list of them, with or without its tiles as an axis."""
    if not isinstance(features, Tensor):
        features = torch.cat(list(features))
    return features.flatten(0, -2)
