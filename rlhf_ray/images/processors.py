"""A model's own image processor: how many tokens it makes of an image, and the pixels that its tower takes.

Sizes follow from an image's width and height alone, so data is tokenized without resizing anything.
"""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from .files import BadImage, ImageFile

_QWEN_PIXELS = {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280}  # its processor's defaults


class ImageGeometry(NamedTuple):
    runs: tuple[int, ...]  # the lengths of its runs of tokens
    grid: tuple[int, int] | None = None  # as in ImageInput
    tiles: tuple[int, int] = (0, 0)  # the rows and columns into which it is split, beside a view of the whole


@dataclass(frozen=True)
class ImageProcessor:
    """What a model's processor files say. The subclasses need no torchvision."""

    settings_json: str  # of transformers' image processor
    run_tokens: int = 0  # of each run, where those are all alike

    @property
    def settings(self) -> dict[str, Any]:
        return json.loads(self.settings_json)

    def geometry(self, width: int, height: int) -> ImageGeometry:
        """Raises BadImage if the processor refuses that size."""
        raise NotImplementedError

    def least_pixels(self) -> int:
        """Of an image that it has made as small as it can. 0 if that is not known."""
        return 0

    def limited(self, max_pixels: int) -> dict[str, Any]:
        """Its settings, changed so that an image has no more pixels than that, as far as they can be."""
        return self.settings

    def pixel_inputs(self, files: Sequence[ImageFile]) -> dict[str, Any]:
        """The tensors for those images, under the names that the model takes. Each is decoded and resized once."""
        images = [file.open() for file in files]
        return dict(self._processor(images, do_convert_rgb=True, return_tensors="pt"))

    @property
    def _processor(self) -> Any:
        return _built_processor(self.settings_json)


@dataclass(frozen=True)
class QwenProcessor(ImageProcessor):
    """It keeps an image's shape, between a least and a most number of pixels."""

    def geometry(self, width: int, height: int) -> ImageGeometry:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        edge = self._token_edge
        try:
            height, width = smart_resize(height, width, edge, *self._pixel_range)
        except ValueError as error:
            raise BadImage(f"the model's processor refuses it: {error}") from None
        grid = (height // edge, width // edge)
        return ImageGeometry((math.prod(grid),), grid)

    def least_pixels(self) -> int:
        return self._token_edge**2

    def limited(self, max_pixels: int) -> dict[str, Any]:
        least, most = (min(bound, max(max_pixels, self.least_pixels())) for bound in self._pixel_range)
        size = {"shortest_edge": least, "longest_edge": most}
        return self.settings | {"min_pixels": least, "max_pixels": most, "size": size}

    @cached_property
    def _token_edge(self) -> int:
        return self.settings.get("patch_size", 14) * self.settings.get("merge_size", 2)

    @cached_property
    def _pixel_range(self) -> tuple[int, int]:
        size = _QWEN_PIXELS | (self.settings.get("size") or {})
        least = self.settings.get("min_pixels") or size["shortest_edge"]
        return least, self.settings.get("max_pixels") or size["longest_edge"]


@dataclass(frozen=True)
class GemmaProcessor(ImageProcessor):
    """It makes every image the same square."""

    def geometry(self, width: int, height: int) -> ImageGeometry:
        return ImageGeometry((self.run_tokens,))

    def least_pixels(self) -> int:
        return self._processor.size["height"] * self._processor.size["width"]

    def pixel_inputs(self, files: Sequence[ImageFile]) -> dict[str, Any]:
        images = [file.open() for file in files]
        inputs = self._processor(images, do_convert_rgb=True, do_pan_and_scan=False, return_tensors="pt")
        return {"pixel_values": inputs["pixel_values"]}


@dataclass(frozen=True)
class IdeficsProcessor(ImageProcessor):
    """It scales an image to a set longest edge, cuts it into square tiles, and adds one tile of the whole."""

    def geometry(self, width: int, height: int) -> ImageGeometry:
        from transformers.models.idefics3.image_processing_pil_idefics3 import get_resize_output_image_size

        processor = self._processor
        if not processor.do_image_splitting:
            return ImageGeometry((self.run_tokens,))
        if processor.do_resize:
            outline = np.broadcast_to(np.uint8(0), (3, height, width))
            height, width = get_resize_output_image_size(outline, processor.size["longest_edge"])
        # The longer side is rounded up to whole tiles first, and the other follows it.
        edge = self._tile_edge
        aspect = width / height
        along = math.ceil(max(width, height) / edge)
        across = math.ceil(int(along * edge / aspect if width >= height else along * edge * aspect) / edge)
        if not across:
            raise BadImage("the model's processor cannot resize one that is so narrow")
        if along == 1:
            return ImageGeometry((self.run_tokens,))
        tiles = (across, along) if width >= height else (along, across)
        return ImageGeometry((self.run_tokens,) * (along * across + 1), tiles=tiles)

    def least_pixels(self) -> int:
        return self._tile_edge**2

    def limited(self, max_pixels: int) -> dict[str, Any]:
        tiles = max(1, math.isqrt(max_pixels) // self._tile_edge)
        longest = min(self._processor.size["longest_edge"], tiles * self._tile_edge)
        return self.settings | {"do_resize": True, "size": {"longest_edge": longest}}

    @property
    def _tile_edge(self) -> int:
        return self._processor.max_image_size["longest_edge"]


@dataclass(frozen=True)
class StockProcessor(ImageProcessor):
    """Of any other family. Only transformers' whole processor can tell what it makes of an image."""

    path: str = ""
    commit: str | None = None
    trust_remote_code: bool = False

    @property
    def whole(self) -> Any:
        return _whole_processor(self.path, self.commit, self.trust_remote_code)

    def expanded_ids(self, width: int, height: int) -> tuple[int, ...]:
        """What its placeholder becomes for an image of that size."""
        return _expanded_ids(self, width, height)

    def pixel_inputs(self, files: Sequence[ImageFile]) -> dict[str, Any]:
        images = [file.open() for file in files]
        inputs = self.whole(images=[images], text=[self.whole.image_token * len(images)], return_tensors="pt")
        return {
            name: value for name, value in inputs.items() if not name.endswith(("_ids", "attention_mask"))
        }


PROCESSORS: Mapping[str, type[ImageProcessor]] = {
    "qwen": QwenProcessor,
    "gemma": GemmaProcessor,
    "idefics": IdeficsProcessor,
}


@lru_cache(maxsize=8)
def _built_processor(settings_json: str) -> Any:
    import transformers

    settings = json.loads(settings_json)
    name = settings["image_processor_type"].removesuffix("Fast").removesuffix("Pil")
    # Qwen2.5-VL's first files name a class that has since been merged into Qwen2-VL's.
    name = name.replace("Qwen2_5_VL", "Qwen2VL")
    return getattr(transformers, f"{name}Pil").from_dict(settings)


@lru_cache(maxsize=8)
def _whole_processor(path: str, commit: str | None, trust_remote_code: bool) -> Any:
    from transformers import AutoProcessor

    try:
        processor = AutoProcessor.from_pretrained(path, revision=commit, trust_remote_code=trust_remote_code)
        _ = processor.image_token
    except Exception as error:  # a model's own code raises many kinds
        reason = " ".join(str(error).split())[:300]
        raise BadImage(f"transformers cannot load the processor of {path}: {reason}") from None
    return processor


@lru_cache(maxsize=4096)
def _expanded_ids(processor: StockProcessor, width: int, height: int) -> tuple[int, ...]:
    from PIL import Image

    whole = processor.whole
    blank = Image.new("RGB", (width, height))
    try:
        return tuple(
            whole(images=[[blank]], text=[whole.image_token], add_special_tokens=False)["input_ids"][0]
        )
    except Exception as error:
        raise BadImage(f"the model's processor refuses it: {error}") from None
