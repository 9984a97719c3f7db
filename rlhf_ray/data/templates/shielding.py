"""Keeps the text of a control token, such as <|im_end|>, from becoming that token where others wrote it.

A private character is put inside each such text before the chat template renders it. The rendering is then tokenized
in pieces, cut at those characters, so that the model reads every other character as it was.
"""

import re
from collections.abc import Collection
from typing import Any

from ..example import Messages
from ..syntax.reasoning import THINK, reasoning_syntax

_BREAK = "\U0010fffc"
_BREAKS = re.compile(rf"{_BREAK}|\\udbff\\udffc|\\U0010fffc")  # also as JSON and Python escape it
_MARKUP = re.compile(r"<[|\uff5c].*>|<.*[|\uff5c]>")
_FIRST_LETTER = re.compile(r"(?<=.)[^\W_]", re.S)


class TokenShield:
    """Control tokens are the special ones, and those added tokens that are markup though not marked as special."""

    def __init__(self, tokenizer: Any) -> None:
        template = str(tokenizer.chat_template)
        own_tags = _reply_tags(tokenizer)
        control = set()
        for token in tokenizer.added_tokens_decoder.values():
            text = token.content
            in_template = text in template and text.strip()[:1] in ("<", "[")
            if len(text) > 1 and (
                token.special or in_template or text in own_tags or _MARKUP.fullmatch(text)
            ):
                control.add(text)
        self._control = any_of(control)
        self._framing = any_of(control - own_tags)

    def result(self, value: Any) -> Any:
        """What a tool or an environment has returned, in which no control token stays one."""
        return _broken(value, self._control)

    def words(self, value: Any) -> Any:
        """A prompt or a reply. The tags of reasoning and calls stay tokens, as they are in training data."""
        return _broken(value, self._framing)

    def conversation(self, messages: Messages) -> Messages:
        return [self.result(one) if one["role"] == "tool" else self.words(one) for one in messages]


def any_of(texts: Collection[str]) -> re.Pattern[str]:
    """Matches the longest of them, as a tokenizer does."""
    return re.compile("|".join(map(re.escape, sorted(texts, reverse=True))) or "(?!)")


def shield_texts(value: Any, tokens: re.Pattern[str]) -> Any:
    """Shields those tokens too, in a value whose others may be shielded already."""
    return _broken(value, tokens, is_fresh=False)


def unshielded(text: str) -> str:
    return _BREAKS.sub("", text)


def is_shielded(text: str) -> bool:
    return _BREAKS.search(text) is not None


def encode_shielded(tokenizer: Any, text: str) -> list[int]:
    """With no tokens added around it."""

    def encode(piece: str) -> list[int]:
        return tokenizer.encode(piece, add_special_tokens=False, verbose=False)

    first, *others = _BREAKS.split(text)
    ids = encode(first)
    # SentencePiece puts a space before a text, so the later pieces are tokenized after a line break.
    lead = encode("\n") if others else []
    for piece in others:
        led = encode("\n" + piece)
        ids += led[len(lead) :] if led[: len(lead)] == lead else encode(piece)
    return ids


def _reply_tags(tokenizer: Any) -> set[str]:
    syntax = reasoning_syntax(tokenizer) or THINK
    tags = set() if syntax.has_channels else syntax.tags
    return tags | {"<tool_call>", "</tool_call>"}


def _broken(value: Any, tokens: re.Pattern[str], is_fresh: bool = True) -> Any:
    if isinstance(value, str):
        return tokens.sub(_with_break, value.replace(_BREAK, "") if is_fresh else value)
    if isinstance(value, list):
        return [_broken(item, tokens, is_fresh) for item in value]
    if isinstance(value, dict):
        return {
            _broken(key, tokens, is_fresh): _broken(item, tokens, is_fresh) for key, item in value.items()
        }
    return value


def _with_break(token: re.Match[str]) -> str:
    """Before its first letter, where a tokenizer would cut the text anyway."""
    letter = _FIRST_LETTER.search(token[0])
    at = letter.start() if letter else 1
    return token[0][:at] + _BREAK + token[0][at:]
