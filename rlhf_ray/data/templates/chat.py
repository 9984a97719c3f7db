"""Renders a conversation once, and finds the assistant's words in that text.

Rendering turn by turn and joining the pieces is wrong for templates that are not append-only: Qwen3's
drops the reasoning of earlier turns, and Mistral's moves the system prompt to the last one.
"""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache, partial
from itertools import compress, count
from operator import ne
from typing import Any, NamedTuple

from ..example import BrokenRow, Messages
from .image_markup import markup_of
from .image_parts import BrokenImage, images_of
from .messages import REASONING_KEYS
from .spellings import spellings
from .survival import MarkedConversation, RowPart
from .template_gaps import completed_messages

CharSpan = tuple[int, int]  # characters, from the first to one past the last

STAND_IN = "\U0010fffd"  # a private character, so no text has it
# What a template may put between its generation prompt and the content: tags, with a word between them.
_PREAMBLE = re.compile(r"\s*(<[^<>]*>\s*)*(\w+(<[^<>]*>)?)?")
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


class Rendering(NamedTuple):
    text: str
    spans: list[CharSpan]  # what the assistant wrote in each trained turn
    lost: list[RowPart]  # what the template left out


def stop_the_clock(tokenizer: Any, now: datetime) -> None:
    """From now on, a template of this tokenizer that prints the date prints this one."""
    tokenizer.template_time = now


class ChatTemplate:
    """A tokenizer's chat template with one row's arguments."""

    def __init__(self, tokenizer: Any, kwargs: Mapping[str, Any]) -> None:
        if not tokenizer.chat_template:
            raise BrokenRow(
                "the row is a conversation, but the tokenizer has no chat template. "
                "Use plain text, a chat model, or set chat_template"
            )
        self._tokenizer, self._kwargs = tokenizer, kwargs
        if (now := getattr(tokenizer, "template_time", None)) and "strftime_now" in str(
            tokenizer.chat_template
        ):
            template = tokenizer.get_chat_template(kwargs.get("chat_template"), kwargs.get("tools"))
            self._kwargs = {**kwargs, "chat_template": _at_time(template, now)}

    def prompt(self, messages: Messages) -> Rendering:
        """The text from which the model goes on. A last message by the assistant is left open."""
        is_open = messages[-1]["role"] == "assistant"
        how = {"continue_final_message" if is_open else "add_generation_prompt": True}
        messages, lost = self.spell(messages, len(messages) - 1 if is_open else None, **how)
        return Rendering(self.render(messages, **how), [], lost)

    def replies(self, prompt: Messages, completion: Messages, continues: bool = False) -> Rendering:
        """The whole conversation. With `continues`, the completion's first message goes on with the prompt's last."""
        prefill = ""
        if continues:
            *prompt, begun = prompt
            prefill = begun["content"]
            completion = [
                begun | completion[0] | {"content": prefill + completion[0]["content"]},
                *completion[1:],
            ]
        trained = [
            index
            for index, message in enumerate(completion, len(prompt))
            if message["role"] == "assistant" and message.get("weight") != 0
        ]
        if not trained:
            raise BrokenRow("there is nothing to train: the completion has no message from the assistant")
        messages, lost = self.spell(prompt + completion, trained[-1])
        text, prompt = self.render(messages), messages[: len(prompt)]
        opened = self.render(prompt, add_generation_prompt=True)
        header = opened[common_length(opened, self.render(prompt)) :]
        spans: list[CharSpan] = []
        for index in trained:
            start, end = self._locate(text, messages, index)
            opening = text.rfind(header, 0, start) if header else -1
            if prefill and index == len(prompt):
                content = prefill + STAND_IN + messages[index]["content"][len(prefill) :]
                seam = common_length(
                    text, self._with(messages, index, messages[index] | {"content": content})
                )
                start = min(seam, end)
            elif opening >= 0 and _PREAMBLE.fullmatch(text, opening + len(header), start):
                start = opening + len(
                    header
                )  # all after the generation prompt is the model's, such as <think>
            if messages[index].get("tool_calls"):
                end = self._end_of_calls(text, messages, index, (start, end))
            spans.append((start, end))
        return Rendering(text, spans, lost)

    def spell(
        self, messages: Messages, last_reply: int | None, **how: bool
    ) -> tuple[Messages, list[RowPart]]:
        """The form of a conversation of which this template loses the least, and what it loses."""
        found, refusals = [], []
        for spelt in spellings(messages):
            marked = MarkedConversation(spelt, self._kwargs.get("tools"), last_reply)
            try:
                lost = marked.lost(self.render(marked.messages, tools=marked.tools, **how))
            except BrokenRow as refusal:
                refusals.append(refusal)
                continue
            if all(part.optional for part in lost):
                return spelt, lost
            found.append((spelt, lost))
        if not found:
            raise refusals[0]
        return min(found, key=lambda each: len(each[1]))

    def render(self, messages: Messages, **how: Any) -> str:
        kwargs = {**self._kwargs, **how}
        template = kwargs.get("chat_template") or self._tokenizer.chat_template
        messages = completed_messages(str(template), messages, kwargs.get("tools"))
        markup = markup_of(self._tokenizer)
        if markup:
            return markup.render(messages, partial(self._apply_template, kwargs=markup.shield_tools(kwargs)))
        if images_of(messages):
            raise BrokenImage("there are images, but the model reads only text")
        return self._apply_template(messages, kwargs)

    def _apply_template(self, messages: Messages, kwargs: Mapping[str, Any]) -> str:
        try:
            return self._tokenizer.apply_chat_template(messages, tokenize=False, **kwargs)
        except Exception as error:  # a template is a program, and may raise anything
            raise BrokenRow(f"the chat template refuses the row: {error}") from error

    def _with(self, messages: Messages, index: int, message: dict[str, Any]) -> str:
        return self.render([*messages[:index], message, *messages[index + 1 :]])

    def _locate(self, text: str, messages: Messages, index: int) -> CharSpan:
        """The part of the text that changes when one message is replaced."""
        try:
            other = self._with(messages, index, {"role": "assistant", "content": STAND_IN})
        except BrokenRow:  # the template insists on a tool call before a tool's answer
            span = self._locate_by_prefix(text, messages, index)
            if span is None:
                raise
            return span
        if STAND_IN not in other:
            raise BrokenRow(f"the chat template leaves out the text of message {index + 1}")
        start = common_length(text, other)
        return start, len(text) - common_length(text[start:][::-1], other[start:][::-1])

    def _locate_by_prefix(self, text: str, messages: Messages, index: int) -> CharSpan | None:
        """The part of the text that one message adds to those before it."""
        answers = [
            number
            for number, message in enumerate(messages)
            if message["role"] == "assistant" and not message.get("tool_calls")
        ]
        # gpt-oss's template drops the reasoning of a call once an answer follows it.
        for kept_from in (0, max(answers, default=0)):
            shown = [*map(_without_reasoning, messages[:kept_from]), *messages[kept_from:]]
            before = self.render(shown[:index], add_generation_prompt=True)
            through = self.render(shown[: index + 1]).rstrip()
            if through.startswith(before) and text.startswith(through):
                return len(before), len(through) - 1  # ends inside the end token, so that no other is taken
        return None

    def _end_of_calls(self, text: str, messages: Messages, index: int, span: CharSpan) -> int:
        """Gemma 4's template puts the results of calls inside the assistant's turn."""
        start, end = span
        through = self.render(messages[: index + 1])
        return len(through) - 1 if start < len(through) < end and text.startswith(through) else end


def _without_reasoning(message: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in message.items() if key not in REASONING_KEYS}


@lru_cache(maxsize=8)
def _at_time(template: str, now: datetime) -> str:
    """The time is written into the template, since transformers hands it no function of ours."""
    return _CLOCK.sub(lambda call: json.dumps(now.strftime(call[2]), ensure_ascii=False), template)


def common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """How many items two sequences start with alike."""
    differing = compress(count(), map(ne, first, second))
    return next(differing, min(len(first), len(second)))
