"""The one check that every part of a conversation survives its chat template.

A copy of the conversation gets a unique mark at both ends of each part. A part survives if its marks are in that
copy's rendering. Unlike a search for its own text, this is fooled neither by a short text nor by a template that
trims or escapes.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

from ..example import Messages
from .messages import REASONING_KEYS, from_json
from .spellings import with_function

_MARK = re.compile(r"90417\d{7}71409")  # digits, which no filter changes
# Templates cut a content at such tags, so the texts between them are parts of their own.
_TAG = re.compile(r"(<[^<>\s]{1,40}>|\[/?[A-Z_]{2,20}\]|◁/?\w{1,20}▷)")
_END_OF_REASONING = re.compile(r"./\w*(think|thought|reason)\w*.|<channel\|>", re.IGNORECASE)


@dataclass(frozen=True)
class RowPart:
    name: str  # such as "the reasoning of message 3"
    optional: bool = (
        False  # the reasoning of a turn before the last, which a model does not see in use either
    )


class MarkedConversation:
    """`last_reply` is the index of the one message whose reasoning must survive."""

    def __init__(self, messages: Messages, tools: Any, last_reply: int | None) -> None:
        self._parts: dict[str, RowPart] = {}
        self._argument_marks: list[str] = []
        self.messages = [self._message(each, index, last_reply) for index, each in enumerate(messages)]
        told = instructions_of(messages)
        self.tools = [self._tool(tool, told) for tool in tools] if isinstance(tools, list) else tools

    def lost(self, text: str) -> list[RowPart]:
        """The parts that this rendering of the marked copy lacks."""
        found = set(_MARK.findall(text))
        # Arguments that are quoted as a whole, or printed as Python would, are not the JSON that a tool reads.
        found -= {mark for mark in self._argument_marks if f'\\"{mark}\\"' in text or f"'{mark}'" in text}
        return list(dict.fromkeys(part for mark, part in self._parts.items() if mark not in found))

    def _mark(self, part: RowPart) -> str:
        mark = f"90417{len(self._parts):07d}71409"
        self._parts[mark] = part
        return mark

    def _around(self, text: str, part: RowPart) -> str:
        if not (words := text.strip()):
            return text
        return text.replace(words, f"{self._mark(part)} {words} {self._mark(part)}", 1)

    def _message(self, message: dict[str, Any], index: int, last_reply: int | None) -> dict[str, Any]:
        name, is_reply = f"message {index + 1}", message["role"] == "assistant"
        text = RowPart(f"the text of {name} ({message['role']})")
        reasoning = RowPart(f"the reasoning of {name}", optional=index != last_reply)
        pieces = _TAG.split(message["content"])  # texts at the even places, tags at the odd ones
        ends = [at for at in range(1, len(pieces), 2) if is_reply and _END_OF_REASONING.fullmatch(pieces[at])]
        for at in range(0, len(pieces), 2):
            pieces[at] = self._around(pieces[at], reasoning if ends and at < ends[-1] else text)
        if len(pieces) > 1 and not ends and not "".join(pieces[::2]).strip():  # it is all tags
            pieces.append(self._mark(text))
        marked = message | {"content": "".join(pieces)}
        if "reasoning_content" in message:
            marked |= dict.fromkeys(REASONING_KEYS, self._around(message["reasoning_content"], reasoning))
        if message.get("tool_calls"):
            part = RowPart(f"the tool calls of {name}")
            marked["tool_calls"] = [self._call(call, part) for call in message["tool_calls"]]
        return marked

    def _call(self, call: dict[str, Any], part: RowPart) -> dict[str, Any]:
        function = dict(call.get("function", call))
        function["name"] += self._mark(part)
        given = function.get("arguments")
        if isinstance(parsed := {} if given == "" else from_json(given), dict):
            self._argument_marks.append(mark := self._mark(part))
            extended = parsed | {mark: "marked"}
            function["arguments"] = json.dumps(extended) if isinstance(given, str) else extended
        elif isinstance(given, str):
            function["arguments"] = self._around(given, part)
        return with_function(call, function)

    def _tool(self, tool: Any, told: str) -> Any:
        """A tool that the prompt describes itself needs no place in the template."""
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
            return tool
        if describes_tool(told, name):
            return tool
        return with_function(tool, function | {"name": name + self._mark(RowPart("the row's tools"))})


def instructions_of(messages: Messages) -> str:
    """All that a conversation tells the model."""
    return "".join(each["content"] for each in messages if each["role"] in ("system", "developer", "user"))


def describes_tool(instructions: str, name: str) -> bool:
    return re.search(rf"""["'`]{re.escape(name)}["'`]|\b{re.escape(name)}\(""", instructions) is not None
