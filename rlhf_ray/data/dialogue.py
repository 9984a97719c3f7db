"""A conversation that grows turn by turn, as tokens.

Sampled tokens are never rendered again, so a template that rewrites history cannot change them. To encode an
observation, we render it after a stand-in for the model's turn, and keep what follows that turn.
"""

import hashlib
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from .chat import STAND_IN, ChatTemplate, common_length
from .encode import ExampleEncoder, refuse_losses
from .example import BrokenRow, Messages
from .formats import RawExample
from .spellings import spellings
from .tool_calls import PARSERS, CallParser, Schemas, ToolCall

MAX_CALLS = 32  # in one turn
_MARK = "q90417turn71409q"
_QUESTION = [{"role": "user", "content": "?"}]
_PROBE = ToolCall("forecast", {"city": "Paris", "days": 3}, "a1b2c3d4e")
_PROBE_PROPERTIES = {
    "city": {"type": "string", "description": "Where."},
    "days": {"type": "integer", "description": "For how long."},
}
_PROBE_PARAMETERS = {"type": "object", "properties": _PROBE_PROPERTIES, "required": ["city"]}
_PROBE_TOOLS = [
    {
        "type": "function",
        "function": {"name": "forecast", "description": "Weather.", "parameters": _PROBE_PARAMETERS},
    }
]


class ModelReply(NamedTuple):
    """One turn of the model."""

    text: str  # all of it, as an environment or a reward reads it
    message: dict[str, Any]  # with tools: its reasoning and its well-formed calls apart
    calls: list[ToolCall]  # each with an id, and with a problem if it is malformed or its tool is unknown


class Dialogue:
    """Its methods raise BrokenRow where the chat template cannot do what is asked."""

    def __init__(
        self,
        tokenizer: Any,
        stop_ids: Collection[int],
        tool_format: str = "auto",
        skip_special_tokens: bool = True,
    ) -> None:
        self.tokenizer, self._format, self._skips = tokenizer, tool_format, skip_special_tokens
        self._encoder = ExampleEncoder(tokenizer, pairs=False)
        specials = {
            id: token.content for id, token in tokenizer.added_tokens_decoder.items() if token.special
        }
        self._special = re.compile(
            "|".join(map(re.escape, sorted(specials.values(), reverse=True))) or "(?!)"
        )
        self._ends = {id: specials[id] for id in stop_ids if id in specials}  # the tokens that close a turn
        if (own := self._encoder.turn_end.token) is not None:
            self._ends[own] = tokenizer.convert_ids_to_tokens(own)

    @property
    def end_token(self) -> int:
        """With which a turn usually ends."""
        own = self._encoder.turn_end.token
        return self.tokenizer.eos_token_id if own is None else own

    def opening(self, messages: Messages, kwargs: Mapping[str, Any]) -> list[int]:
        _, marked = self._encoder.mark(RawExample(messages, (), {}, kwargs))
        refuse_losses(marked)
        return self._encoder.encode(marked)[0].ids.tolist()

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)

    def reply(self, ids: Sequence[int], tools: Schemas, name: str, stop: Sequence[str] = ()) -> ModelReply:
        """`name` tells this turn from all others, and gives its calls their ids. The text ends before a `stop`."""
        raw = self.decode(ids[:-1] if ids and ids[-1] in self._ends else ids)
        raw = raw[: min((raw.index(each) for each in stop if each in raw), default=None)]
        text = self._plain(raw)
        if not tools:
            return ModelReply(text, {"role": "assistant", "content": text}, [])
        reasoning, ended, rest = raw.rpartition("</think>")
        if not ended and raw.lstrip().startswith("<think>"):
            reasoning, rest = raw, ""
        content, found = self.parser(rest, tools)
        known = [tool["function"]["name"] for tool in tools]
        calls = [_checked(call, known, f"{name}/{number}") for number, call in enumerate(found[:MAX_CALLS])]
        if len(found) > MAX_CALLS:
            calls[-1] = calls[-1]._replace(
                problem=f"A turn may have {MAX_CALLS} calls. The rest were not run."
            )
        message: dict[str, Any] = {"role": "assistant", "content": self._plain(content).strip()}
        if reasoning := self._plain(reasoning.strip().removeprefix("<think>")).strip():
            message["reasoning_content"] = reasoning
        if written := [_as_entry(call) for call in calls if call.name]:
            message["tool_calls"] = written
        return ModelReply(text, message, calls)

    def observation(self, prompt: Messages, kwargs: Mapping[str, Any], last: int, new: Messages) -> list[int]:
        """The tokens from a turn that ended with `last` to the next: they close the turn if it did not."""
        hidden: list[str] = []

        def hide(match: re.Match) -> str:
            hidden.append(match[0])
            return f"{STAND_IN}{len(hidden) - 1}{STAND_IN}"

        shielded = [
            one
            | {"content": self._special.sub(hide, one["content"].replace(STAND_IN, "").replace(_MARK, ""))}
            for one in new
        ]
        after = self._after_turn(ChatTemplate(self.tokenizer, kwargs), prompt, shielded)
        ids: list[int] = []
        for place, piece in enumerate(after.split(STAND_IN)):
            if place % 2:  # in an observation, the text of a special token is only text
                ids += self.tokenizer.encode(
                    hidden[int(piece)], add_special_tokens=False, split_special_tokens=True
                )
            else:
                ids += self.encode(piece)
        closed = last in self._ends and (
            ids[:1] == [last] or self._ends[last] in str(self.tokenizer.chat_template)
        )
        return ids[1:] if closed and ids and ids[0] in self._ends else ids

    def shortened(self, text: str, max_tokens: int) -> str:
        """Both ends of a long output matter."""
        if len(text.encode()) <= max_tokens or len(ids := self.encode(text)) <= max_tokens:
            return text
        half = max(1, (max_tokens - len(self.encode(cut := "\n[... cut ...]\n"))) // 2)
        return self.decode(ids[:half]) + cut + self.decode(ids[-half:])

    def written(self, call: ToolCall, tools: Schemas) -> str:
        """A turn with this call, as the template writes it."""
        chat = ChatTemplate(self.tokenizer, {"tools": tools})
        turn = {"role": "assistant", "content": "", "tool_calls": [_as_entry(call)]}
        messages, _ = chat.spell([*_QUESTION, turn], None)
        text = chat.render(messages)
        text = text[common_length(text, chat.render(_QUESTION, add_generation_prompt=True)) :]
        return text[: self._closing(text)]

    @cached_property
    def parser(self) -> CallParser:
        """The one that reads back a call which the template has written."""
        if self._format != "auto":
            return PARSERS[self._format]
        with suppress(BrokenRow):
            text = self.written(_PROBE, _PROBE_TOOLS).rpartition("</think>")[2]
            for parser in PARSERS.values():
                if [call[:2] for call in parser(text, _PROBE_TOOLS).calls] == [_PROBE[:2]]:
                    return parser
        prompt = ChatTemplate(self.tokenizer, {"tools": _PROBE_TOOLS}).render(
            _QUESTION, add_generation_prompt=True
        )
        if _PROBE.name not in prompt:
            raise BrokenRow(
                "the chat template has no place for tools. Set data.chat_template to one that has"
            )
        if "<tool_call>" in prompt and '"arguments"' in prompt:  # it asks for them, but does not write them
            return PARSERS["hermes"]
        raise BrokenRow(
            f"the chat template writes tool calls in none of the known formats, which are {', '.join(PARSERS)}"
        )

    def _after_turn(self, chat: ChatTemplate, prompt: Messages, new: Messages) -> str:
        """From the token that closes the model's turn, to the end of the next generation prompt."""
        calls = [
            _as_entry(ToolCall(one.get("name") or "tool", {"x": _MARK}, one.get("tool_call_id", "")))
            for one in new
            if one["role"] == "tool"
        ]
        history, refusal = (prompt[:-1] if prompt[-1]["role"] == "assistant" else prompt), None
        for shown in (calls, calls[-1:]):  # some templates take one call a turn
            turn = {"role": "assistant", "content": _MARK} | ({"tool_calls": shown} if shown else {})
            for spelt in spellings([*history, turn, *new]):
                try:
                    _, mark, after = chat.render(spelt, add_generation_prompt=True).rpartition(_MARK)
                except BrokenRow as error:
                    refusal = refusal or error
                    continue
                if mark and shown and self._closing(after) is None:  # the rest of the stand-in's call must go
                    rest = chat.render(spelt[: len(history) + 1]).rpartition(_MARK)[2].rstrip()
                    return after[common_length(after, rest) :]
                if mark:
                    return after[self._closing(after) or 0 :]
        raise refusal or BrokenRow("the chat template leaves out the assistant's earlier turns")

    def _closing(self, text: str) -> int | None:
        return min((text.index(end) for end in self._ends.values() if end in text), default=None)

    def _plain(self, text: str) -> str:
        return self._special.sub("", text) if self._skips else text


def _checked(call: ToolCall, known: Sequence[str], name: str) -> ToolCall:
    """Mistral's templates insist on ids of nine letters or digits."""
    if not re.fullmatch(r"[A-Za-z0-9]{9}", call.id):
        call = call._replace(id=hashlib.sha256(name.encode()).hexdigest()[:9])
    if not call.problem and call.name not in known:
        return call._replace(
            problem=f"There is no tool {call.name[:80]!r}. The tools are: {', '.join(known)}."
        )
    return call


def _as_entry(call: ToolCall) -> dict[str, Any]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
