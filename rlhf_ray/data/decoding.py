"""Turns responses back into text."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from .example import Example

_TAG = re.compile(r"</\w+>|.*think.*", re.IGNORECASE)


@dataclass(frozen=True)
class ResponseDecoder:
    tokenizer: Any
    stop_ids: Collection[int] = ()
    skip_special_tokens: bool = True  # without it, only the token that ends a response is left out

    def texts(self, examples: Sequence[Example], responses: Sequence[np.ndarray]) -> list[str]:
        """As rewards and people read them. One that goes on with its prompt's text keeps its opening space."""
        ids = [response.tolist() for response in responses]
        if not self.skip_special_tokens:
            ids = [each[:-1] if each and each[-1] in self.stop_ids else each for each in ids]
        goes_on = [
            isinstance(each.prompt, str) or each.prompt[-1]["role"] == "assistant" for each in examples
        ]
        return self._decode(ids, goes_on, self.skip_special_tokens)

    def continuations(self, responses: Sequence[np.ndarray]) -> list[str]:
        """With every token, to be joined to the rendered prompt."""
        return self._decode([response.tolist() for response in responses], [True] * len(responses), False)

    def parsed(
        self, examples: Sequence[Example], responses: Sequence[np.ndarray]
    ) -> list[dict[str, Any] | None]:
        """Each reply as a message with its reasoning and tool calls apart, where the tokenizer knows how to do that."""
        messages: list[dict[str, Any] | None] = [None] * len(responses)
        if getattr(self.tokenizer, "response_template", None) is None:
            return messages
        for index, (example, ids) in enumerate(zip(examples, responses, strict=True)):
            if not isinstance(example.prompt, str):
                with suppress(ValueError, TypeError, AttributeError):  # a model may write anything
                    message = self.tokenizer.parse_response(
                        ids.tolist(), prefix=example.sequences[0].ids.tolist()
                    )
                    content = (message.get("content") or "").removesuffix(self.tokenizer.eos_token or "")
                    messages[index] = {"role": "assistant", **message, "content": content}
        return messages

    def _decode(self, ids: list[list[int]], goes_on: list[bool], skip: bool) -> list[str]:
        """SentencePiece drops the space that opens a text, so a continuation is decoded after a word."""
        word = self.tokenizer.encode("a", add_special_tokens=False)
        led = [word + each if after else each for each, after in zip(ids, goes_on, strict=True)]
        lead, *texts = self.tokenizer.batch_decode([word, *led], skip_special_tokens=skip)
        return [
            text.removeprefix(lead) if after else text for text, after in zip(texts, goes_on, strict=True)
        ]


def special_tags(tokenizer: Any) -> list[str]:
    """Tags such as </think> that a reward may look for, but that are special tokens and so are skipped."""
    roles = {tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id}
    return [
        token.content
        for number, token in sorted(tokenizer.added_tokens_decoder.items())
        if token.special and number not in roles and _TAG.fullmatch(token.content)
    ]
