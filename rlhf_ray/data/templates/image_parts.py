"""Images in the one form of a conversation.

A message with images has them as a list under `images`, and one `IMAGE_MARK` in its text for each. An entry is None
while it still waits for one of its row's images.
"""

from collections.abc import Callable, Sequence
from typing import Any

from ...images.files import ImageFile
from ..example import BrokenRow, Messages

IMAGE_MARK = "\U0010fffb"  # a private character
PLACEHOLDER = "<image>"  # what stands for an image in a row's text, and wherever text alone is shown

_PART_TYPES = ("image", "image_url", "input_image")
_SOURCE_KEYS = ("image", "image_url", "url", "bytes", "base64", "source", "data", "path", "file_id")
# Those of qwen-vl-utils, which would give one image other sizes than the model's processor does.
_SIZE_KEYS = ("min_pixels", "max_pixels", "resized_height", "resized_width")


class BrokenImage(BrokenRow):
    """What is wrong with one of a row's images."""


def is_image_part(part: Any) -> bool:
    if not isinstance(part, dict):
        return False
    if part.get("type") is None:
        return any(part.get(key) is not None for key in ("image", "image_url"))
    return part["type"] in _PART_TYPES


def source_keys(holder: Any) -> list[str]:
    """The keys that lead from a part, or from a dict such as {"bytes": ...}, to the image or its name."""
    keys = []
    while isinstance(holder, dict):
        if sized := [key for key in _SIZE_KEYS if holder.get(key) is not None]:
            raise BrokenImage(
                f"an image has its own {sized[0]}. Remove that. In a job, set data.max_image_pixels"
            )
        key = next((key for key in _SOURCE_KEYS if not _is_absent(holder.get(key))), None)
        if key is None:
            break
        keys.append(key)
        holder = holder[key]
    return keys


def image_source(holder: Any) -> Any:
    """None for a part that only holds a place."""
    for key in source_keys(holder):
        holder = holder[key]
    return None if isinstance(holder, dict) else holder


def images_of(messages: str | Messages) -> list[ImageFile]:
    if isinstance(messages, str):
        return []
    return [image for message in messages for image in message.get("images") or ()]


def with_parts(message: dict[str, Any], part_for: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
    """The message with its content as a list of texts and images."""
    images = message.get("images") or ()
    first, *others = message["content"].split(IMAGE_MARK) if images else [message["content"]]
    if len(others) != len(images):
        raise BrokenImage(f"a message has {len(images)} images, and {len(others)} places for them")
    parts = [{"type": "text", "text": first}] if first or not images else []
    for image, text in zip(images, others, strict=True):
        parts.append(part_for(image))
        if text:
            parts.append({"type": "text", "text": text})
    return _without_key(message) | {"content": parts}


def as_parts(messages: Any, part_for: Callable[[Any], dict[str, Any]]) -> Any:
    """A prompt or messages for other code. Those without images stay as they are."""
    if isinstance(messages, str):
        return messages
    return [with_parts(message, part_for) if message.get("images") else message for message in messages]


def trl_part(image: ImageFile) -> dict[str, Any]:
    return {"type": "image", "image": image.open()}


def openai_part(image: ImageFile) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": image.data_url()}}


def as_text_alone(message: dict[str, Any], stand_in: str = PLACEHOLDER) -> dict[str, Any]:
    if not message.get("images"):
        return message
    return _without_key(message) | {"content": message["content"].replace(IMAGE_MARK, stand_in)}


def joined_messages(messages: Sequence[dict[str, Any]], between: str) -> dict[str, Any]:
    """The first, with the texts and images of all."""
    joined = messages[0] | {"content": between.join(message["content"] for message in messages)}
    images = images_of(list(messages))
    return joined | {"images": images} if images else joined


def _is_absent(value: Any) -> bool:
    return value is None or (isinstance(value, str | bytes) and not value)


def _without_key(message: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in message.items() if key != "images"}
