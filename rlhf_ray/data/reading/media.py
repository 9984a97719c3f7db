"""Tells a column of images, sound or video from one that only has such a name."""

import re
from typing import Any

from ...images.files import is_pil_image

_MEDIA_TEXT = re.compile(
    r"data:|(https?|file|s3|gs)://|.*\.(png|jpe?g|jfif|gif|webp|bmp|tiff?|avif|heic|mp4|webm|mov|avi|mkv|wav|mp3|flac|ogg)\W*$"
    r"|iVBORw0KGgo|/9j/|UklGR",  # PNG, JPEG and WebP in base64
    re.IGNORECASE,
)


_LIKE_IMAGES = re.compile(r"image|img|picture|photo|screenshot|file_name", re.IGNORECASE)


def seems_to_be_images(column: str, value: Any) -> bool:
    """For a column with another name than ours. `datasets` stores an image as a dict with its bytes."""
    if isinstance(value, list):
        value = value[0] if value else None
    if isinstance(value, dict):
        return value.keys() == {"bytes", "path"} and holds_media(value)
    return is_pil_image(value) or bool(
        isinstance(value, str) and _LIKE_IMAGES.search(column) and holds_media(value)
    )


def holds_media(value: Any) -> bool:
    """The name of a container's image, as coding environments have it, is none."""
    if isinstance(value, list | tuple):
        return any(map(holds_media, value))
    if isinstance(value, dict):
        return any(entry is not None for entry in value.values())
    if isinstance(value, str):
        return bool(_MEDIA_TEXT.match(value[:4096]))
    return not (value is None or isinstance(value, bool | int | float))
