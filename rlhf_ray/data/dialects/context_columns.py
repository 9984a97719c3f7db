"""The columns that go with any format: a system prompt, earlier turns, tools and a template's arguments."""

import re
from collections.abc import Collection
from typing import Any

from ..example import BrokenRow, Messages, Row
from ..reading.text_files import plain_name
from ..templates.messages import as_messages, from_json, without_nulls

# Our name for each, and the columns that hold it. With `data.columns: {system: null}`, one is only a column.
CONTEXT_NAMES = {"system": ("system", "system_prompt"), "history": ("history",), "tools": ("tools",)}


class ContextColumns:
    """Those of one row. A column of such a name but of another kind, such as a number, is not one of them."""

    def __init__(self, columns: Row, ignored: Collection[str], lenient: bool) -> None:
        self._columns, self._ignored, self._lenient = columns, ignored, lenient

    def before(self, prompt: str | Messages) -> str | Messages:
        """The prompt, after the row's system prompt and history. Plain text is joined with blank lines."""
        system, history = self._value("system"), _history(self._list("history"))
        system = system if isinstance(system, str) and system.strip() else ""
        if isinstance(prompt, str):
            earlier = [message["content"] for message in history]
            return "\n\n".join(filter(None, ["" if system in prompt else system, *earlier, prompt]))
        own = prompt[:1] if prompt[0]["role"] == "system" else []
        turns = prompt[len(own) :]
        if turns[: len(history)] != history:
            turns = history + turns
        if not own and turns[0]["role"] == "system":
            own, turns = turns[:1], turns[1:]
        if system and not own:
            own = [{"role": "system", "content": system}]
        elif system and system.strip() not in own[0]["content"]:
            own = [own[0] | {"content": f"{system}\n\n{own[0]['content']}"}]
        return own + turns

    def template_kwargs(self) -> dict[str, Any]:
        """As TRL and verl read them."""
        tools, stated = self._list("tools"), from_json(self._columns.get("chat_template_kwargs"))
        kwargs = without_nulls(stated) if isinstance(stated, dict) else {}
        if isinstance(tools, list) and tools and all(isinstance(tool, dict) for tool in tools):
            kwargs["tools"] = [without_nulls(tool) for tool in tools]
        if isinstance(self._columns.get("enable_thinking"), bool):
            kwargs["enable_thinking"] = self._columns["enable_thinking"]
        return kwargs

    def _list(self, ours: str) -> Any:
        value = from_json(self._value(ours))
        if isinstance(value, str) and re.match(r"\s*\[\s*[\[({]", value) and not self._lenient:
            raise BrokenRow(
                f"{ours!r} starts like a list but is not JSON, which has double quotes: {value!r:.60}"
            )
        return value

    def _value(self, ours: str) -> Any:
        names = () if ours in self._ignored else CONTEXT_NAMES[ours]
        found = (value for name in names for key, value in self._columns.items() if plain_name(key) == name)
        return self._columns.get(ours) or next(filter(None, found), None) if names else None


def _history(turns: Any) -> Messages:
    """From Alpaca's pairs of a question and its answer, or from messages."""
    if not isinstance(turns, list) or not turns:
        return []
    if all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in turns):
        roles = ("user", "assistant")
        turns = [
            {"role": role, "content": text} for pair in turns for role, text in zip(roles, pair, strict=True)
        ]
    is_talk = all(isinstance(turn, dict) and ("role" in turn or "from" in turn) for turn in turns)
    return as_messages(turns, "history") if is_talk else []
