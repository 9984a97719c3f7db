"""Puts a row's images into its messages, and refuses media that the model would not be shown."""

from collections.abc import Collection, Sequence
from typing import Any

from ...images.files import ImageFile
from ..example import BrokenRow, Messages, Row
from ..reading.image_columns import IMAGE_NAMES
from ..reading.media import holds_media
from ..reading.text_files import plain_name
from ..templates.image_parts import IMAGE_MARK, PLACEHOLDER, BrokenImage, images_of

# As verl and TRL name them. With `data.columns: {image: null}`, one is only a column.
MEDIA_NAMES = (*IMAGE_NAMES, "video", "videos", "audio", "audios")


def row_images(row: Row, ignored: Collection[str], why_blind: str) -> list[ImageFile] | None:
    """Those of its column of images, or None if it has no such column."""
    found = None
    for column, value in row.items():
        name = plain_name(column)
        if name not in MEDIA_NAMES or name in ignored:
            continue
        kind = name.removesuffix("s")
        listed = value if isinstance(value, list) else [] if value is None or value == "" else [value]
        if kind == "image" and not why_blind and all(isinstance(each, ImageFile) for each in listed):
            if found and listed and found != listed:
                raise BrokenImage("both `image` and `images` have images. Set one to null in data.columns")
            found = found or listed
        elif holds_media(value) or (value and f"<{kind}>" in str(row)):
            reason = "only text and images are trained"
            if kind == "image":
                reason = why_blind or f"{value!r:.60} is not the path or the bytes of an image"
            raise BrokenRow(
                f"the column {column!r} has {kind} data, which the model would not be shown: {reason}. "
                f"If the prompt does not need it, set data.columns: {{{name}: null}}"
            )
    return found


def place_images(messages: Messages, images: Sequence[ImageFile] | None) -> Messages:
    """Each empty image part, or else each <image> in a text, takes the next. With neither, they open the question."""
    present = images_of(messages)
    if present:
        if None in present:
            return _filled(messages, images or ())
        if images and list(images) != present:
            raise BrokenImage("its messages have their own images, and its column of images has others")
        return messages
    if images is None:
        return messages
    marked = [_with_places(message) for message in messages]
    if images and not images_of(marked):
        asked = next((number for number, each in enumerate(messages) if each["role"] == "user"), None)
        if asked is None:
            raise BrokenImage("it has images, but no message from the user to put them in")
        text = messages[asked]["content"].replace(IMAGE_MARK, "")
        marked[asked] = messages[asked] | {
            "content": IMAGE_MARK * len(images) + text,
            "images": [None] * len(images),
        }
    return _filled(marked, images)


def _with_places(message: dict[str, Any]) -> dict[str, Any]:
    count = 0 if message["role"] == "assistant" else message["content"].count(PLACEHOLDER)
    if not count:
        return message
    text = message["content"].replace(IMAGE_MARK, "").replace(PLACEHOLDER, IMAGE_MARK)
    return message | {"content": text, "images": [None] * count}


def _filled(messages: Messages, images: Sequence[ImageFile]) -> Messages:
    places = images_of(messages).count(None)  # type: ignore[arg-type]
    if places != len(images):
        raise BrokenImage(
            f"it has {places} placeholder{'s' * (places != 1)} for {len(images)} image{'s' * (len(images) != 1)}. "
            f"Each {PLACEHOLDER} or image part takes one"
        )
    waiting = iter(images)
    filled = []
    for message in messages:
        if message.get("images"):
            message = message | {"images": [image or next(waiting) for image in message["images"]]}
        filled.append(message)
    return filled
