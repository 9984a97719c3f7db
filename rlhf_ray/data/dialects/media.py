"""Refuses rows with images, sound or video, whose prompts would be trained without them."""

import re
from collections.abc import Collection
from typing import Any

from ..example import BrokenRow, Row
from ..reading.text_files import plain_name

# As verl and TRL name them. With `data.columns: {image: null}`, one is only a column.
MEDIA_NAMES = ("image", "images", "video", "videos", "audio", "audios")
_MEDIA_TEXT = re.compile(
    r"data:|(https?|file|s3|gs)://|.*\.(png|jpe?g|gif|webp|bmp|tiff?|mp4|webm|mov|avi|mkv|wav|mp3|flac|ogg)\W*$"
    r"|iVBORw0KGgo|/9j/|UklGR",  # PNG, JPEG and WebP in base64
    re.IGNORECASE,
)


def refuse_media(row: Row, ignored: Collection[str]) -> None:
    for column, value in row.items():
        name = plain_name(column)
        if name not in MEDIA_NAMES or name in ignored:
            continue
        placeholder = f"<{name.removesuffix('s')}>"
        if _holds_media(value) or (value and placeholder in str(row)):
            raise BrokenRow(
                f"the column {column!r} has {name.removesuffix('s')} data, which the model would not be shown: only "
                f"text is trained. If the prompt does not need it, set data.columns: {{{name}: null}}"
            )


def _holds_media(value: Any) -> bool:
    """The name of a container's image, as coding environments have it, is none."""
    if isinstance(value, list | tuple):
        return any(map(_holds_media, value))
    if isinstance(value, dict):
        return any(entry is not None for entry in value.values())
    if isinstance(value, str):
        return bool(_MEDIA_TEXT.match(value[:4096]))
    return not (value is None or isinstance(value, bool | int | float))
