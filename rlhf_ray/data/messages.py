"""Checks chat messages and brings their dialects to the form that chat templates expect."""

import difflib
from typing import Any

from .example import BrokenRow, Messages

_USUAL_ROLES = ("system", "user", "assistant", "tool")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}


def as_messages(value: list[Any], column: str) -> Messages:
    if not value:
        raise BrokenRow(f"{column!r} has no messages")
    return [_message(item, f"message {number} of {column!r}") for number, item in enumerate(value, 1)]


def without_nulls(value: Any) -> Any:
    """Parquet gives every struct all the fields of its column, and templates test for a field's presence."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def _message(item: Any, name: str) -> dict[str, Any]:
    if not isinstance(item, dict):
        raise BrokenRow(f'{name} is {item!r:.60}; a message is {{"role": ..., "content": ...}}')
    message = without_nulls(item)
    if "from" in message and "role" not in message:  # ShareGPT
        message["role"], message["content"] = message.pop("from"), message.pop("value", None)
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or not role.strip():
        raise BrokenRow(f"{name} has no role")
    if content is None and message.get("tool_calls"):
        content = ""
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise BrokenRow(f"{name} has a part that is not text, and only text is supported")
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise BrokenRow(f"the content of {name} is {content!r:.60}, not text")
    role = role.strip().lower()
    if role not in (*_ROLES, *_USUAL_ROLES):
        # Templates have roles of their own, but most drop a misspelt one without a word.
        misspelt = difflib.get_close_matches(role, _USUAL_ROLES, cutoff=0.75)
        if misspelt or not (role.isascii() and role.isidentifier()):
            raise BrokenRow(f"{name} has the role {role!r:.40}; the usual ones are {', '.join(_USUAL_ROLES)}")
    return {**message, "role": _ROLES.get(role, role), "content": content}
