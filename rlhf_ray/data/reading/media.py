"""Tells a column of images, sound or video from one that only has such a name."""

import re
from typing import Any

_MEDIA_TEXT = re.compile(
    r"data:|(https?|file|s3|gs)://|.*\.(png|jpe?g|gif|webp|bmp|tiff?|mp4|webm|mov|avi|mkv|wav|mp3|flac|ogg)\W*$"
    r"|iVBORw0KGgo|/9j/|UklGR",  # PNG, JPEG and WebP in base64
    re.IGNORECASE,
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
