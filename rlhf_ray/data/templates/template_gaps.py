"""Fills what the templates of Phi-4-mini and DeepSeek leave to their caller: showing tools, and writing calls."""

import json
import re
from typing import Any

from ..example import Messages
from ..syntax.tool_calls import (
    DEEPSEEK_CALL,
    DEEPSEEK_CALL_END,
    DEEPSEEK_CALLS,
    DEEPSEEK_CALLS_END,
    DEEPSEEK_SEPARATOR,
)
from .messages import from_json
from .survival import describes_tool, instructions_of


def completed_messages(template: str, messages: Messages, tools: Any) -> Messages:
    """The conversation in the form in which this template keeps its tools and calls. Most need no change."""
    if "<|/tool|>" in template and "tool_calls" not in template:
        return _for_phi4_mini(messages, _undescribed(messages, tools))
    if DEEPSEEK_CALLS in template and not re.search(r"\btools\b", template):
        return _for_deepseek(messages, _undescribed(messages, tools), fenced="```json" in template)
    return messages


def _for_phi4_mini(messages: Messages, functions: list[dict[str, Any]]) -> Messages:
    completed = []
    for message in messages:
        if message.get("tool_calls"):
            written = [call.get("function", call) for call in message["tool_calls"]]
            calls = [
                {"name": one["name"], "arguments": from_json(one.get("arguments") or {})} for one in written
            ]
            message = message | {
                "content": f"{message['content']}<|tool_call|>{_as_json(calls)}<|/tool_call|>"
            }
        completed.append(message)
    if functions:
        system, *others = _with_system_message(completed)
        completed = [{"tools": _as_json(functions)} | system, *others]
    return completed


def _for_deepseek(messages: Messages, functions: list[dict[str, Any]], fenced: bool) -> Messages:
    if not functions:
        return messages
    body = (
        f"function{DEEPSEEK_SEPARATOR}NAME\n```json\nARGUMENTS\n```"
        if fenced
        else f"NAME{DEEPSEEK_SEPARATOR}ARGUMENTS"
    )
    system, *others = _with_system_message(messages)
    sections = [system["content"], "## Tools"]
    for function in functions:
        sections.append(f"### {function['name']}\nDescription: {function.get('description', '')}")
        sections.append(f"Parameters: {_as_json(function.get('parameters', {}))}")
    sections.append(
        "Call a tool in exactly this form, with its arguments as a JSON object:\n"
        f"{DEEPSEEK_CALLS}{DEEPSEEK_CALL}{body}{DEEPSEEK_CALL_END}{DEEPSEEK_CALLS_END}"
    )
    return [system | {"content": "\n\n".join(filter(None, sections))}, *others]


def _undescribed(messages: Messages, tools: Any) -> list[dict[str, Any]]:
    """The functions that the prompt does not describe itself."""
    if not isinstance(tools, list | tuple):
        return []
    told = instructions_of(messages)
    functions = [tool.get("function", tool) for tool in tools if isinstance(tool, dict)]
    named = [one for one in functions if isinstance(one, dict) and isinstance(one.get("name"), str)]
    return [function for function in named if not describes_tool(told, function["name"])]


def _with_system_message(messages: Messages) -> Messages:
    return messages if messages[0]["role"] == "system" else [{"role": "system", "content": ""}, *messages]


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
