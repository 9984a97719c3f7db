"""The ways in which chat templates want reasoning and tool calls to be handed to them."""

import json
from collections.abc import Iterator
from itertools import product
from typing import Any, Literal

from ..example import Messages
from .messages import REASONING_KEYS, from_json

_Arguments = Literal["as given", "object", "text"]
_Nesting = Literal["as given", "nested", "flat"]


def spellings(messages: Messages) -> Iterator[Messages]:
    """The same conversation in each form that a template may want, the row's own first."""
    messages = [
        message | dict.fromkeys(REASONING_KEYS, message["reasoning_content"])
        if "reasoning_content" in message
        else message
        for message in messages
    ]
    yield messages
    if not any(message.get("tool_calls") for message in messages):
        return
    nestings: tuple[_Nesting, ...] = ("as given", "nested", "flat")
    forms: tuple[_Arguments, ...] = ("as given", "object", "text")
    seen = [messages]
    for nesting, form in product(nestings, forms):
        spelt = [
            message | {"tool_calls": [_call(call, nesting, form) for call in message["tool_calls"]]}
            if message.get("tool_calls")
            else message
            for message in messages
        ]
        if spelt not in seen:
            seen.append(spelt)
            yield spelt


def with_function(call: dict[str, Any], function: dict[str, Any]) -> dict[str, Any]:
    """A call, or a tool, with another name or other arguments, and nested as before."""
    return call | {"function": function} if "function" in call else function


def _call(call: dict[str, Any], nesting: _Nesting, form: _Arguments) -> dict[str, Any]:
    function = dict(call.get("function", call))
    given = function.get("arguments")
    parsed = {} if given == "" else from_json(given)
    if isinstance(parsed, dict) and form == "object":
        function["arguments"] = parsed
    elif isinstance(given, dict) and form == "text":
        function["arguments"] = json.dumps(given, ensure_ascii=False, default=str)
    if nesting == "as given":
        return with_function(call, function)
    outer = {"id": call["id"]} if "id" in call else {}
    inner = {key: value for key, value in function.items() if key not in ("id", "type")}
    return outer | inner if nesting == "flat" else outer | {"type": "function", "function": inner}
