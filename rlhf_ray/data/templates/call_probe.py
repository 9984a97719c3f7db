"""Asks a chat template how its model writes a tool call."""

import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from ..example import BrokenRow
from ..syntax.tool_calls import CALL_FORMATS, DEEPSEEK_CALLS, CallFormat, Schemas, ToolCall
from .chat import ChatTemplate, common_length

_QUESTION = [{"role": "user", "content": "?"}]
_PROBE = ToolCall("forecast", {"city": "Paris", "days": 3}, "a1b2c3d4e")
_PROBE_PROPERTIES = {
    "city": {"type": "string", "description": "Where."},
    "days": {"type": "integer", "description": "For how long."},
}
_PROBE_PARAMETERS = {"type": "object", "properties": _PROBE_PROPERTIES, "required": ["city"]}
_PROBE_FUNCTION = {"name": "forecast", "description": "Weather.", "parameters": _PROBE_PARAMETERS}
_PROBE_TOOLS = [{"type": "function", "function": _PROBE_FUNCTION}]
_UNFINISHED_TAG = re.compile(r"[<\[][^<>\[\]\s]*\Z")


def written_call(tokenizer: Any, call: ToolCall, tools: Schemas, ends: Collection[str]) -> tuple[str, str]:
    """A prompt, and a turn with this call as the template writes it, up to the first of the `ends`."""
    chat = ChatTemplate(tokenizer, {"tools": tools})
    turn = {"role": "assistant", "content": "", "tool_calls": [call.to_entry()]}
    messages, _ = chat.spell([*_QUESTION, turn], None)
    text = chat.render(messages)
    prompt = chat.render(_QUESTION, add_generation_prompt=True)
    # The prompt may end with a tag, such as <think>, that starts like the one with which the call does.
    shared = _UNFINISHED_TAG.sub("", text[: common_length(text, prompt)])
    text = text[len(shared) :]
    return prompt, text[: min((text.index(end) for end in ends if end in text), default=None)]


def find_call_format(tokenizer: Any, ends: Collection[str]) -> CallFormat:
    """The one that reads back a call which the template has written. Raises BrokenRow if there is none."""
    with suppress(BrokenRow):
        _, text = written_call(tokenizer, _PROBE, _PROBE_TOOLS, ends)
        for call_format in CALL_FORMATS.values():
            opened = call_format.opening.search(text)
            calls = call_format.read_calls(text, opened, _PROBE_TOOLS)[0] if opened else []
            if [call[:2] for call in calls] == [_PROBE[:2]]:
                return call_format
    prompt = ChatTemplate(tokenizer, {"tools": _PROBE_TOOLS}).render(_QUESTION, add_generation_prompt=True)
    if _PROBE.name not in prompt:
        raise BrokenRow("the chat template has no place for tools. Set data.chat_template to one that has")
    # Some templates show the tools, but do not write calls.
    if "<tool_call>" in prompt and '"arguments"' in prompt:
        return CALL_FORMATS["hermes"]
    if DEEPSEEK_CALLS in prompt:
        return CALL_FORMATS["deepseek"]
    if "<|tool_call_start|>" in tokenizer.get_added_vocab():
        return CALL_FORMATS["lfm2"]
    raise BrokenRow(
        f"the chat template writes tool calls in none of the known formats, which are {', '.join(CALL_FORMATS)}"
    )
