"""Reads tool calls as each family of models writes them. What is not exactly a call is malformed, never repaired."""

import ast
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

Schemas = Sequence[Mapping[str, Any]]  # of tools, as OpenAI's chat API has them

_TAGGED = re.compile(r"<tool_call>(.*?)(</tool_call>|\Z)", re.S)
_XML_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.S)
_XML_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*", re.S)
_GLM_FUNCTION = re.compile(r"\s*([\w.-]+)(.*)", re.S)
_GLM_PARAMETER = re.compile(r"\s*<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>\s*", re.S)
_LLAMA_TAG, _LLAMA_START = (
    "<|python_tag|>",
    re.compile(r'\{\s*"(name|type)"\s*:.*"(parameters|arguments)"', re.S),
)
_MISTRAL_CALL = re.compile(r"\s*([\w.-]+)(?:\[CALL_ID\](\w*))?\[ARGS\](.*)", re.S)


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]
    id: str = ""  # where the model writes one
    problem: str = ""  # why it cannot be run


class ParsedText(NamedTuple):
    content: str  # all but the calls that are well formed
    calls: list[ToolCall]


CallParser = Callable[[str, Schemas], ParsedText]


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


_JSON = json.JSONDecoder(parse_constant=_refuse_constant)


def _read(calls: Callable[[], list[ToolCall]]) -> list[ToolCall]:
    try:
        return calls()
    except (ValueError, RecursionError) as error:
        return [ToolCall("", {}, problem=f"The tool call is malformed: {error}.")]


def _from_object(call: Any) -> ToolCall:
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        raise ValueError('it must be a JSON object with a "name"')
    arguments = call.get("arguments", call.get("parameters", {}))
    arguments = _JSON.decode(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError("its arguments must be a JSON object")
    return ToolCall(call["name"], arguments, str(call.get("id") or ""))


def _between_tags(read: Callable[[str, Schemas], ToolCall], text: str, tools: Schemas) -> ParsedText:
    calls: list[ToolCall] = []

    def body(match: re.Match) -> list[ToolCall]:
        if not match[2]:
            raise ValueError("it is not closed with </tool_call>")
        return [read(match[1], tools)]

    def take(match: re.Match) -> str:
        calls.extend(_read(partial(body, match)))
        return match[0] if calls[-1].problem else ""

    return ParsedText(_TAGGED.sub(take, text), calls)


def _hermes(body: str, _: Schemas) -> ToolCall:
    return _from_object(_JSON.decode(body))


def _xml(function: re.Pattern, parameter: re.Pattern, body: str, tools: Schemas) -> ToolCall:
    """Values are bare text, so the schema says which of them are strings."""
    if not (call := function.fullmatch(body)):
        raise ValueError("it names no function")
    name, rest, arguments, at = call[1].strip(), call[2].rstrip(), {}, 0
    schema: Any = next((tool["function"] for tool in tools if tool["function"]["name"] == name), {})
    kinds = (schema.get("parameters") or {}).get("properties") or {}
    while at < len(rest):
        if not (pair := parameter.match(rest, at)):
            raise ValueError("a parameter is not written between its tags")
        key, at = pair[1].strip(), pair.end()
        arguments[key] = pair[2] if _may_be_text(kinds.get(key)) else _literal(pair[2])
    return ToolCall(name, arguments)


def _may_be_text(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return True
    return "string" in schema.get("type", "") or any(map(_may_be_text, schema.get("anyOf", ())))


def _literal(text: str) -> Any:
    """JSON, or Python's spelling of it, which some templates print."""
    with suppress(ValueError):
        return _JSON.decode(text)
    with suppress(ValueError, TypeError, SyntaxError, MemoryError):
        return _JSON.decode(json.dumps(ast.literal_eval(text.strip())))
    return text


def _json_values(text: str) -> Iterator[Any]:
    while text := text.lstrip("; \n"):
        value, end = _JSON.raw_decode(text)
        yield value
        text = text[end:]


def _llama3(text: str, _: Schemas) -> ParsedText:
    content, tag, body = text.partition(_LLAMA_TAG)
    if not tag:
        if not _LLAMA_START.match(text.lstrip()):
            return ParsedText(text, [])
        content, body = "", text
    calls = _read(lambda: [_from_object(value) for value in list(_json_values(body)) or [None]])
    return ParsedText(text if calls[0].problem else content, calls)


def _mistral(text: str, _: Schemas) -> ParsedText:
    """A JSON list after one marker or, in later models, a marker and a name before each call's arguments."""

    def read(body: str) -> list[ToolCall]:
        if call := _MISTRAL_CALL.fullmatch(body):
            return [_from_object({"name": call[1], "id": call[2], "arguments": call[3]})]
        listed = _JSON.decode(body)
        return [_from_object(each) for each in (listed if isinstance(listed, list) and listed else [listed])]

    content, *bodies = text.split("[TOOL_CALLS]")
    calls: list[ToolCall] = []
    for body in bodies:
        calls += _read(partial(read, body))
        content += body if calls[-1].problem else ""
    return ParsedText(content, calls)


PARSERS: dict[str, CallParser] = {
    "hermes": partial(_between_tags, _hermes),
    "qwen3_coder": partial(_between_tags, partial(_xml, _XML_FUNCTION, _XML_PARAMETER)),
    "glm": partial(_between_tags, partial(_xml, _GLM_FUNCTION, _GLM_PARAMETER)),
    "llama3": _llama3,
    "mistral": _mistral,
}
