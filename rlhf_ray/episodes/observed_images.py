"""Finds the images in what a tool or an environment has returned."""

from typing import Any, NamedTuple

import numpy as np

from ..data.templates.image_parts import IMAGE_MARK, image_source, is_image_part
from ..images.files import BadImage, ImageAllowance, ImageFile, inline_image, is_pil_image

_LEAST_EDGE = 8  # of an array that counts as a picture, and not as a small board


class ShownContent(NamedTuple):
    text: str  # with a mark for each image
    images: tuple[ImageFile, ...]


def content_with_images(value: Any) -> ShownContent | None:
    """Of an image, or of a list or a dict with some. None for any other value. Raises ValueError for a bad image."""
    if isinstance(value, dict) and not _is_part(value):
        pieces: list[Any] = []
        for key, item in value.items():
            pieces += ["\n" * bool(pieces) + f"{key}: ", item]
    else:
        pieces = list(value) if isinstance(value, list | tuple) else [value]
    pieces = [each for piece in pieces for each in (piece if _holds_images(piece) else [piece])]
    if not any(map(_is_image, pieces)):
        return None
    allowance = ImageAllowance()
    texts = []
    images = []
    for piece in pieces:
        if not _is_image(piece):
            is_text_part = isinstance(piece, dict) and piece.get("type") == "text"
            texts.append(str(piece["text"] if is_text_part else piece).replace(IMAGE_MARK, ""))
            continue
        try:
            images.append(allowance.admit(inline_image(_source_of(piece))))
        except BadImage as error:
            raise ValueError(f"Image {len(images) + 1} of the result cannot be shown: {error}.") from None
        texts.append(IMAGE_MARK)
    return ShownContent("".join(texts), tuple(images))


def _is_part(value: Any) -> bool:
    """A dict that merely has a key `image`, such as a container's, is none."""
    return is_image_part(value) and value.get("type") is not None and image_source(value) is not None


def _is_image(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        is_rgb = value.dtype == np.uint8 and value.ndim == 3 and value.shape[2] in (3, 4)
        return is_rgb and min(value.shape[:2]) >= _LEAST_EDGE
    return is_pil_image(value) or isinstance(value, ImageFile) or _is_part(value)


def _holds_images(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(map(_is_image, value))


def _source_of(image: Any) -> Any:
    source = image_source(image)
    if isinstance(source, np.ndarray):
        from PIL import Image

        return Image.fromarray(source)
    return source
