"""Turns responses back into text and messages, for rewards and samples."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..example import Example
from ..syntax.reasoning import THINK
from ..templates.image_markup import readable_ids
from .replies import ModelReply, ReplyReader


@dataclass(frozen=True)
class ResponseDecoder:
    tokenizer: Any
    stop_ids: Collection[int] = ()
    skip_special_tokens: bool = True  # without it, only the token that ends a response is left out

    @cached_property
    def reader(self) -> ReplyReader:
        return ReplyReader(self.tokenizer, self.stop_ids, skip_special_tokens=self.skip_special_tokens)

    def texts(self, examples: Sequence[Example], responses: Sequence[np.ndarray]) -> list[str]:
        """As rewards and people read them. One that goes on with its prompt's text keeps its opening space."""
        if self.skip_special_tokens and self.reader.syntax.has_channels:
            return [self._read(*each).transcript for each in zip(examples, responses, strict=True)]
        ids = []
        for response in responses:
            if self.skip_special_tokens:
                response = response[~np.isin(response, list(self.reader.skipped))]
            elif len(response) and response[-1] in self.stop_ids:
                response = response[:-1]
            ids.append(response.tolist())
        goes_on = [
            isinstance(each.prompt, str) or each.prompt[-1]["role"] == "assistant" for each in examples
        ]
        return self._decode(ids, goes_on)

    def continuations(self, responses: Sequence[np.ndarray]) -> list[str]:
        """With every token, to be joined to the rendered prompt."""
        return self._decode([response.tolist() for response in responses], [True] * len(responses))

    def parsed(
        self, examples: Sequence[Example], responses: Sequence[np.ndarray]
    ) -> list[dict[str, Any] | None]:
        """Each reply as a message with its reasoning apart, or None where its text is the message's content."""
        return [self._message(*each) for each in zip(examples, responses, strict=True)]

    def _message(self, example: Example, response: np.ndarray) -> dict[str, Any] | None:
        """TRL's rewards expect what a tokenizer's own `response_template` gives, and else <think> in the content."""
        if isinstance(example.prompt, str):
            return None
        has_template = getattr(self.tokenizer, "response_template", None) is not None
        if has_template:
            with suppress(ValueError, TypeError, AttributeError):  # a model may write anything
                prefix = readable_ids(self.tokenizer, example.sequences[0].ids)
                message = self.tokenizer.parse_response(response.tolist(), prefix=prefix)
                content = (message.get("content") or "").removesuffix(self.tokenizer.eos_token or "")
                return {"role": "assistant", **message, "content": content}
        if has_template or (self.skip_special_tokens and self.reader.syntax != THINK):
            return self._read(example, response).message
        return None

    def _read(self, example: Example, response: np.ndarray) -> ModelReply:
        start = self.reader.start_after(example.sequences[0].ids.tolist(), example.prompt)
        return self.reader.read(response.tolist(), start)

    def _decode(self, ids: list[list[int]], goes_on: list[bool]) -> list[str]:
        """SentencePiece drops the space that opens a text, so a continuation is decoded after a word."""
        word = self.tokenizer.encode("a", add_special_tokens=False)
        led = [word + each if after else each for each, after in zip(ids, goes_on, strict=True)]
        lead, *texts = self.tokenizer.batch_decode([word, *led])
        return [
            text.removeprefix(lead) if after else text for text, after in zip(texts, goes_on, strict=True)
        ]
