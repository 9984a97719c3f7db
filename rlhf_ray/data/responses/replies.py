"""The one reader of a model's replies: their reasoning, content and calls, and the token that ends them.

Episodes, rewards, agents and `serve` all read through it. A reply is scanned once from left to right, from the state
that its prompt left. So a call inside reasoning is only reasoning, and a tag inside a call is only an argument.
"""

import hashlib
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Literal, NamedTuple

from ..example import BrokenRow, Messages
from ..syntax.reasoning import THINK, ReasoningSyntax, reasoning_syntax
from ..syntax.stop_strings import first_stop
from ..syntax.tool_calls import CALL_FORMATS, CallFormat, Schemas, ToolCall
from ..templates.call_probe import find_call_format
from ..templates.image_markup import readable_ids
from ..templates.shielding import any_of
from ..templates.turns import turn_end

MAX_CALLS = 32  # in one turn
_AFTER_A_MENTION = re.compile(r"[.,;)]| (tag|token|block)")
_PROMPT_TAIL_TOKENS = 64  # more than any tag has, even at a token for each byte


class ModelReply(NamedTuple):
    """One turn of the model."""

    text: str  # what an environment acts on
    message: dict[str, Any]  # with its reasoning and its well-formed calls apart
    calls: list[ToolCall]  # each with an id, and with a problem if it is malformed or its tool is unknown
    transcript: str  # all of it, as rewards and people read it


class ReplyStart(NamedTuple):
    """The state in which a prompt leaves the model."""

    in_reasoning: bool = False
    continues: bool = False  # whether it goes on with a message that the prompt has begun


class ReplyPart(NamedTuple):
    kind: Literal["reasoning", "content", "calls"]
    start: int  # characters
    end: int
    calls: Sequence[ToolCall] = ()


def scan_reply(
    text: str,
    in_reasoning: bool,
    syntax: ReasoningSyntax,
    call_format: CallFormat | None = None,
    tools: Schemas = (),
    at: int = 0,
) -> Iterator[ReplyPart]:
    """The parts of a reply in order, without the markup between them. The last is its reasoning or its content."""
    # Of two that start at one place, the earlier in this list is meant.
    patterns = [*([call_format.opening] if call_format else []), syntax.opening, syntax.markup]

    def search(pattern: re.Pattern[str], start: int) -> re.Match[str] | None:
        match = pattern.search(text, start)
        while match and pattern is syntax.opening and _is_mentioned(text, match.start(), match.end()):
            match = pattern.search(text, match.end())
        return match

    ahead = {pattern: search(pattern, at) for pattern in patterns}
    call_count = 0
    while True:
        if in_reasoning:
            end = text.find(syntax.closing, at)
            yield ReplyPart("reasoning", at, len(text) if end < 0 else end)
            if end < 0:
                return
            at = end + len(syntax.closing)
        for pattern, match in ahead.items():
            if match and match.start() < at:
                ahead[pattern] = search(pattern, at)
        marker = min(filter(None, ahead.values()), key=re.Match.start, default=None)
        if marker is None or call_count > MAX_CALLS:
            yield ReplyPart("content", at, len(text))
            return
        yield ReplyPart("content", at, marker.start())
        at = marker.end()
        in_reasoning = marker.re is syntax.opening
        if call_format and marker.re is call_format.opening:
            calls, at = call_format.read_calls(text, marker, tools)
            call_count += len(calls)
            yield ReplyPart("calls", marker.start(), at, calls)


def _is_mentioned(text: str, start: int, end: int) -> bool:
    """Whether the model writes about the tag in this place, as in `<think>` or "the <think> tags"."""
    before = text[start - 1 : start]
    return before in ("`", '"', "'") or (before == " " and bool(_AFTER_A_MENTION.match(text, end)))


class ReplyReader:
    """Reads what one model writes. `tool_format` is `auto`, or a name in CALL_FORMATS."""

    def __init__(
        self,
        tokenizer: Any,
        stop_ids: Collection[int],
        tool_format: str = "auto",
        skip_special_tokens: bool = True,
    ) -> None:
        self.tokenizer = tokenizer
        self.own_syntax = reasoning_syntax(tokenizer)
        # Any model may be asked to write <think>, and what it only muses about there must not be run.
        self.syntax = self.own_syntax or THINK
        self.turn_end = turn_end(tokenizer, {}).token
        self._format = tool_format
        self._skips = skip_special_tokens
        self.specials = {
            id: token.content for id, token in tokenizer.added_tokens_decoder.items() if token.special
        }
        roles = {tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id, self.turn_end}
        tags = self._paired_tags({text for id, text in self.specials.items() if id not in roles})
        # By id, the tokens that close a turn. A stop token such as </answer> is part of what the model says.
        self.ends = {id: self.specials[id] for id in stop_ids if self.specials.get(id) not in (None, *tags)}
        if self.turn_end is not None:
            self.ends[self.turn_end] = tokenizer.convert_ids_to_tokens(self.turn_end)
        # The special tokens that no reader of text wants. Tags stay, or the texts on their two sides would join.
        self.skipped = {id: text for id, text in self.specials.items() if text not in tags}
        self._skipped_text = any_of(self.skipped.values())

    @cached_property
    def call_format(self) -> CallFormat:
        """Raises BrokenRow if it is to be found in the chat template, and is not."""
        if self._format != "auto":
            return CALL_FORMATS[self._format]
        return find_call_format(self.tokenizer, self.ends.values())

    @cached_property
    def call_end(self) -> int | None:
        """The token with which this model ends a turn with calls, if it has one for that."""
        with suppress(BrokenRow):
            return self.tokenizer.get_added_vocab().get(self.call_format.turn_end)
        return None

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(readable_ids(self.tokenizer, ids), clean_up_tokenization_spaces=False)

    def start_after(self, prompt_ids: Sequence[int], messages: Messages | str = "") -> ReplyStart:
        """`messages` are the prompt's, of which a last one by the assistant is one that the reply goes on with."""
        last = messages[-1] if isinstance(messages, list) and messages else {}
        continues = last.get("role") == "assistant"
        begun = last["content"] if continues else ""
        tail = self.decode(prompt_ids[-_PROMPT_TAIL_TOKENS - len(begun.encode()) :])
        return ReplyStart(self.leaves_reasoning_open(tail, begun), continues)

    def leaves_reasoning_open(self, prompt: str, begun: str = "") -> bool:
        """A tag counts only in the turn that is under way, and not where a user writes about it."""
        openings = list(self.syntax.opening.finditer(prompt))
        if not openings:
            return False
        after = prompt[openings[-1].end() :].strip()
        return self.syntax.closing not in after and begun.rstrip().endswith(after)

    def read(
        self,
        ids: Sequence[int],
        start: ReplyStart,
        tools: Schemas = (),
        name: str = "",
        stop: Sequence[str] = (),
    ) -> ModelReply:
        """`name` tells this turn from all others, and gives its calls their ids. The text ends before a `stop`."""
        has_end = len(ids) > 0 and (ids[-1] in self.ends or (bool(tools) and ids[-1] == self.call_end))
        # SentencePiece drops the space that opens a text, so a continuation is decoded after a word.
        word = self.tokenizer.encode("a", add_special_tokens=False) if start.continues else []
        raw = self.decode([*word, *(ids[:-1] if has_end else ids)]).removeprefix(self.decode(word))
        raw = raw[: first_stop(raw, stop)]
        transcript = self.plain(raw)
        if not (tools or self.own_syntax):
            return ModelReply(transcript, {"role": "assistant", "content": transcript}, [], transcript)

        parts = self._parts(raw, start, tools)
        reasoning = ""
        content = ""
        answer = ""  # the content with the calls
        found: list[ToolCall] = []
        for part in parts:
            words = self.plain(raw[part.start : part.end])
            if part.kind == "reasoning":
                reasoning += words
                continue
            answer += words
            found += part.calls
            if part.kind == "content" or part.calls[0].problem:
                content += words

        calls = _checked_calls(found, tools, name)
        message: dict[str, Any] = {"role": "assistant"}
        message["content"] = content.rstrip() if start.continues else content.strip()
        if reasoning.strip():
            message["reasoning_content"] = reasoning.strip()
        if entries := [call.to_entry() for call in calls if call.name]:
            message["tool_calls"] = entries
        if self.syntax.has_channels and self._skips:
            transcript = f"<think>{reasoning}</think>{answer}" if reasoning else answer
        # Environments are written for replies with <think>, and for no other markup. Unfinished reasoning is no action.
        is_whole = self.own_syntax is None or (self.syntax == THINK and parts[-1].kind != "reasoning")
        return ModelReply(transcript if is_whole else answer.strip(), message, calls, transcript)

    def plain(self, text: str) -> str:
        return self._skipped_text.sub("", text) if self._skips else text

    def _parts(self, raw: str, start: ReplyStart, tools: Schemas) -> list[ReplyPart]:
        call_format = self.call_format if tools else None
        parts = list(scan_reply(raw, start.in_reasoning, self.syntax, call_format, tools))
        # A model may close reasoning that nothing has opened. All before that was reasoning, with any calls in it.
        for part in () if self.syntax.has_channels else parts:
            if part.kind == "reasoning":
                break
            end = raw.find(self.syntax.closing, part.start, part.end) if part.kind == "content" else -1
            if end >= 0 and not _is_mentioned(raw, end, end + len(self.syntax.closing)):
                rest = scan_reply(raw, True, self.syntax, call_format, tools, at=end)
                return [ReplyPart("reasoning", 0, end), *rest]
        return parts

    def _paired_tags(self, specials: set[str]) -> set[str]:
        """Those that set reasoning apart, and others like <answer> and </answer>."""
        tags = set() if self.syntax.has_channels else self.syntax.tags
        for text in specials:
            if re.fullmatch(r"</\w+>", text):
                tags |= {text, text.replace("/", "")}
        return tags & specials


def call_end_tokens(tokenizer: Any, tool_format: str) -> list[int]:
    """The stop token that a model needs, beside its usual ones, to hand its calls over. Most need none."""
    call_end = ReplyReader(tokenizer, [tokenizer.eos_token_id], tool_format).call_end
    return [] if call_end is None else [call_end]


def _checked_calls(found: Sequence[ToolCall], tools: Schemas, turn_name: str) -> list[ToolCall]:
    known = [tool["function"]["name"] for tool in tools]
    calls = []
    for number, call in enumerate(found[:MAX_CALLS]):
        # Mistral's templates insist on ids of nine letters or digits.
        if not re.fullmatch(r"[A-Za-z0-9]{9}", call.id):
            call = call._replace(id=hashlib.sha256(f"{turn_name}/{number}".encode()).hexdigest()[:9])
        if not call.problem and call.name not in known:
            call = call._replace(
                problem=f"There is no tool {call.name[:80]!r}. The tools are: {', '.join(known)}."
            )
        calls.append(call)
    if len(found) > MAX_CALLS:
        calls[-1] = calls[-1]._replace(problem=f"A turn may have {MAX_CALLS} calls. The rest were not run.")
    return calls
