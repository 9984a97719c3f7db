"""Renders a conversation once, and finds the assistant's words in that text.

Rendering turn by turn and joining the pieces is wrong for templates that are not append-only: Qwen3's
drops the reasoning of earlier turns, and Mistral's moves the system prompt to the last one.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import compress, count
from operator import ne
from typing import Any

from .example import BrokenRow, Messages

CharSpan = tuple[int, int]  # characters, from the first to one past the last

_STAND_IN = {"role": "assistant", "content": "\U0010fffd"}  # a private character, so no text has it
# What a template may put between its generation prompt and the content: tags, with a word between them.
_PREAMBLE = re.compile(r"\s*(<[^<>]*>\s*)*(\w+(<[^<>]*>)?)?")


class ChatTemplate:
    """A tokenizer's chat template with one row's arguments."""

    def __init__(self, tokenizer: Any, kwargs: Mapping[str, Any]) -> None:
        if not tokenizer.chat_template:
            raise BrokenRow(
                "the row is a conversation, but the tokenizer has no chat template. "
                "Use plain text, a chat model, or set chat_template"
            )
        self._tokenizer, self._kwargs = tokenizer, kwargs

    def prompt(self, messages: Messages) -> str:
        """The text from which the model goes on. A last message by the assistant is left open."""
        if messages[-1]["role"] == "assistant":
            return self.render(messages, continue_final_message=True)
        return self.render(messages, add_generation_prompt=True)

    def render(self, messages: Messages, **how: bool) -> str:
        try:
            return self._tokenizer.apply_chat_template(messages, tokenize=False, **{**self._kwargs, **how})
        except Exception as error:  # a template is a program, and may raise anything
            raise BrokenRow(f"the chat template refuses the row: {error}") from error

    def replies(self, prompt: Messages, completion: Messages) -> tuple[str, list[CharSpan]]:
        """The whole conversation, and what the assistant wrote in each of its turns in `completion`."""
        messages = prompt + completion
        text = self.render(messages)
        opened = self.render(prompt, add_generation_prompt=True)
        header = opened[common_length(opened, self.render(prompt)) :]
        spans: list[CharSpan] = []
        for index, message in enumerate(completion, len(prompt)):
            if message["role"] != "assistant" or message.get("weight") == 0:
                continue
            start, end = self._locate(text, messages, index)
            # Whatever follows the generation prompt is the model's to write, such as an opening <think>.
            opening = text.rfind(header, 0, start) if header else -1
            if opening >= 0 and _PREAMBLE.fullmatch(text, opening + len(header), start):
                start = opening + len(header)
            if message.get("tool_calls"):
                end = self._end_of_calls(text, messages, index, (start, end))
            spans.append((start, end))
        if not spans:
            raise BrokenRow("there is nothing to train: the completion has no message from the assistant")
        return text, spans

    def _locate(self, text: str, messages: Messages, index: int) -> CharSpan:
        """The part of the text that changes when one message is replaced."""
        try:
            other = self.render([*messages[:index], _STAND_IN, *messages[index + 1 :]])
        except BrokenRow:  # the template insists on a tool call before a tool's answer
            before = self.render(messages[:index], add_generation_prompt=True)
            through = self.render(messages[: index + 1]).rstrip()
            if not (through.startswith(before) and text.startswith(through)):
                raise
            return len(before), len(through) - 1  # ends inside the end token, so that no other is taken
        if _STAND_IN["content"] not in other:
            raise BrokenRow(f"the chat template leaves out the text of message {index + 1}")
        start = common_length(text, other)
        return start, len(text) - common_length(text[start:][::-1], other[start:][::-1])

    def _end_of_calls(self, text: str, messages: Messages, index: int, span: CharSpan) -> int:
        """Some templates drop tool calls, and Gemma 4's puts their results inside the assistant's turn."""
        start, end = span
        if text[start:end].strip() == messages[index]["content"].strip():
            raise BrokenRow(
                f"the chat template leaves out the tool calls of message {index + 1}. "
                "Set a chat_template that supports tools"
            )
        through = self.render(messages[: index + 1])
        return len(through) - 1 if start < len(through) < end and text.startswith(through) else end


def common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """How many items two sequences start with alike."""
    differing = compress(count(), map(ne, first, second))
    return next(differing, min(len(first), len(second)))
