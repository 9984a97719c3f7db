"""Puts a row's images into its messages, and refuses media that the model would not be shown."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ...errors import JobError
from ...images.files import ImageFile
from ..example import BrokenRow, Messages, Row
from ..reading.image_columns import IMAGE_NAMES
from ..reading.media import holds_media, seems_to_be_images
from ..reading.text_files import plain_name
from ..templates.image_parts import IMAGE_MARK, PLACEHOLDER, BrokenImage, images_of

# As verl and TRL name them. With `data.columns: {image: null}`, one is only a column.
MEDIA_NAMES = (*IMAGE_NAMES, "video", "videos", "audio", "audios")


class ImageColumns:
    """Takes each row's images from its column. Over a data set, it sees to it that none is passed over in silence."""

    def __init__(self, columns: Mapping[str, str | None], why_blind: str) -> None:
        self._why_blind = why_blind
        self._is_stated = any(name in columns for name in IMAGE_NAMES)
        self._ignored = {name for name, theirs in columns.items() if theirs is None}
        if any(columns.get(name) for name in IMAGE_NAMES):
            self._ignored.update(name for name in IMAGE_NAMES if not columns.get(name))
        self._has_seen_images = False
        self._other_value: Any = None  # in a column of that name, and no image
        self._plain_prompts_have_column: set[bool] = set()

    def of_row(self, row: Row) -> list[ImageFile] | None:
        """None if it has no column of images."""
        images = _row_images(row, self._ignored, self._why_blind)
        self._has_seen_images = self._has_seen_images or bool(images)
        if images is None and not self._is_stated:
            given = (value for column, value in row.items() if plain_name(column) in IMAGE_NAMES)
            self._other_value = self._other_value or next(filter(None, given), None)
        if self._has_seen_images and self._other_value:
            raise JobError(
                f"The column of images also has {self._other_value!r:.80}, and there is no such file. To have every "
                "such row named, state that column in data.columns, as in {images: image}."
            )
        return images

    def refuse_unread(self, columns: Row) -> None:
        """For a row that shows the model no image."""
        if self._why_blind or self._is_stated:
            return
        for column, value in columns.items():
            if seems_to_be_images(column, value):
                raise BrokenRow(
                    f"the column {column!r} seems to have an image, which the model would not be shown. Set "
                    f"data.columns: {{images: {column}}}, or {{images: null}} if the prompt does not need it"
                )

    def note_plain_prompt(self, images: list[ImageFile] | None) -> None:
        """A JSON row may lack a key, where the same row in Parquet would have it as null."""
        self._plain_prompts_have_column.add(images is not None)
        if len(self._plain_prompts_have_column) > 1:
            raise JobError(
                "Plain prompts beside a column of images go through the chat template, but other plain prompts of "
                "the data have no such column, and would not. Set data.chat: true, so that all do."
            )


def _row_images(row: Row, ignored: Collection[str], why_blind: str) -> list[ImageFile] | None:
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
