"""The one form of a conversation, into which every dialect is read.

A message has a `role` and a text as its `content`. The assistant's may also have `reasoning_content` and `tool_calls`.
A call's arguments stay as the row has them, an object or JSON text, since templates differ in which they want.
Any other may have `images`, as `image_parts.py` describes.
"""

import difflib
import json
from typing import Any

from ...images.files import BadImage, ImageAllowance, inline_image
from ..example import BrokenRow, Messages
from .image_parts import IMAGE_MARK, BrokenImage, as_text_alone, image_source, is_image_part, joined_messages

MAX_MESSAGES = 4096  # finding each reply takes one rendering of them all
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # ours first

_USUAL_ROLES = ("system", "user", "assistant", "tool")
_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}
_CALLING_ROLES = ("function_call", "tool_call")  # ShareGPT's turns whose text is a call, as JSON


def as_messages(value: list[Any], column: str) -> Messages:
    if not value:
        raise BrokenRow(f"{column!r} has no messages")
    if len(value) > MAX_MESSAGES:
        raise BrokenRow(f"{column!r} has {len(value):,} messages, over the limit of {MAX_MESSAGES:,}")
    allowance = ImageAllowance()
    return [
        _message(item, f"message {number} of {column!r}", allowance) for number, item in enumerate(value, 1)
    ]


def message_text(message: dict[str, Any]) -> str:
    """Its content, and then each of its calls as JSON."""
    functions = (call.get("function", call) for call in message.get("tool_calls") or ())
    calls = (json.dumps(function, ensure_ascii=False, default=str) for function in functions)
    return "\n".join(filter(None, [as_text_alone(message).get("content"), *calls]))


def with_one_system_message(messages: Messages) -> Messages:
    """All its system messages joined, at its start."""
    system = [message for message in messages if message["role"] == "system"]
    if not system:
        return messages
    return [
        joined_messages(system, "\n\n"),
        *(message for message in messages if message["role"] != "system"),
    ]


def from_json(value: Any) -> Any:
    """Nested values of uneven shape are often stored as JSON text. Anything else stays as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """Templates test whether a field is there. A null further in, as among a call's arguments, is a value."""
    return {key: value for key, value in fields.items() if value is not None}


def _message(item: Any, name: str, allowance: ImageAllowance) -> dict[str, Any]:
    if not isinstance(item, dict):
        raise BrokenRow(f'{name} is {item!r:.60}; a message is {{"role": ..., "content": ...}}')
    message = without_nulls(item)
    if "from" in message and "role" not in message:  # ShareGPT
        message["role"], message["content"] = message.pop("from"), message.pop("value", None)
    role = message["role"] = _role(message.get("role"), name)
    if role in _CALLING_ROLES:
        message |= {"role": "assistant", "tool_calls": message.get("content") or "", "content": None}
    elif "function_call" in message and not message.get("tool_calls"):  # OpenAI's older name
        message["tool_calls"] = message.pop("function_call")
    if message.get("tool_calls") or role in _CALLING_ROLES:
        message["tool_calls"] = _calls(message["tool_calls"], name)

    thoughts = [message.pop(key) for key in REASONING_KEYS if isinstance(message.get(key), str)]
    content = message.get("content")
    own_images = message.pop("images", None)
    if own_images and isinstance(own_images, list) and isinstance(content, str):  # as Ollama has them
        content = [*({"type": "image", "image": image} for image in own_images), {"text": content}]
    if isinstance(content, list):
        images = [_part_image(part, name, allowance) for part in content if is_image_part(part)]
        content, inner = _joined_parts(content, name, has_images=bool(images))
        thoughts.append(inner)
        if images and message["role"] == "assistant":
            raise BrokenImage(f"{name} has an image, which the assistant cannot write")
        if images:
            message["images"] = images
    if reasoning := "\n\n".join(dict.fromkeys(filter(str.strip, thoughts))):
        message["reasoning_content"] = reasoning
    if content is None and (message.get("tool_calls") or reasoning):
        content = ""
    if role == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if not isinstance(content, str):
        raise BrokenRow(f"the content of {name} is {content!r:.60}, not text")
    return message | {"content": content}


def _role(given: Any, name: str) -> str:
    if not isinstance(given, str) or not given.strip():
        raise BrokenRow(f"{name} has no role")
    role = given.strip().lower()
    if role not in (*_ROLES, *_CALLING_ROLES, *_USUAL_ROLES):  # templates have roles of their own
        misspelt = difflib.get_close_matches(role, _USUAL_ROLES, cutoff=0.75)
        if misspelt or not (role.isascii() and role.isidentifier()):
            raise BrokenRow(f"{name} has the role {role!r:.40}; the usual ones are {', '.join(_USUAL_ROLES)}")
    return _ROLES.get(role, role)


def _part_image(part: dict[str, Any], name: str, allowance: ImageAllowance) -> Any:
    source = image_source(part)
    try:
        return None if source is None else allowance.admit(inline_image(source))
    except BadImage as error:
        raise BrokenImage(f"an image in {name} cannot be used: {error}") from None


def _joined_parts(parts: list[Any], name: str, has_images: bool) -> tuple[str, str]:
    """The text and the reasoning of a content in parts."""
    text: list[str] = []
    reasoning: list[str] = []
    for part in parts:
        if is_image_part(part):
            text.append(IMAGE_MARK)
            continue
        fields = part if isinstance(part, dict) else {}
        kind = fields.get("type")
        words = fields.get(kind) or fields.get("text") if kind in REASONING_KEYS else fields.get("text")
        if not isinstance(words, str):
            raise BrokenRow(
                f"{name} has a part that is neither text nor an image, and only those are supported"
            )
        (reasoning if kind in REASONING_KEYS else text).append(
            words.replace(IMAGE_MARK, "") if has_images else words
        )
    return "".join(text), "".join(reasoning)


def _calls(given: Any, name: str) -> list[dict[str, Any]]:
    """Each is `{name, arguments}`, on its own or under `function`."""
    parsed = from_json(given)
    calls = []
    for call in parsed if isinstance(parsed, list) else [parsed]:
        call = without_nulls(call) if isinstance(call, dict) else {}
        if isinstance(call.get("function"), dict):
            call["function"] = without_nulls(call["function"])
        function = call.get("function", call)
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BrokenRow(
                f'{name} calls {given!r:.60}; a tool call is {{"name": ..., "arguments": ...}}, as JSON'
            )
        calls.append(call)
    return calls
