"""How each family of models sets its reasoning apart from its answer."""

import re
from dataclasses import dataclass
from typing import Any

_NOTHING = re.compile("(?!)")
_HEADER = r"(?:<\|start\|>assistant)?"


@dataclass(frozen=True)
class ReasoningSyntax:
    """Reasoning runs from a match of `opening` to the next `closing`.

    A model with *channels* writes a turn as several messages. `markup` matches the headers and ends of those that are
    not reasoning, and `closing` ends a message but never the turn.
    """

    signs: tuple[str, ...]  # a model has this syntax if its chat template or added tokens have any of these
    opening: re.Pattern[str]
    closing: str
    markup: re.Pattern[str] = _NOTHING
    tokens: tuple[str, ...] = ()  # what `opening` and `markup` are made of, beside `signs` and `closing`

    @property
    def has_channels(self) -> bool:
        return self.markup != _NOTHING

    @property
    def tags(self) -> set[str]:
        return {*self.signs, *self.tokens, self.closing}


def _between(opening: str, closing: str) -> ReasoningSyntax:
    return ReasoningSyntax((opening, closing), re.compile(re.escape(opening)), closing)


THINK = _between("<think>", "</think>")
_GPT_OSS = ReasoningSyntax(
    signs=("<|channel|>",),
    opening=re.compile(_HEADER + r"<\|channel\|>analysis<\|message\|>"),
    closing="<|end|>",
    markup=re.compile(
        _HEADER + r"(?: ?to=[^\s<]{1,128} ?)?<\|channel\|>[^<]{0,160}(?:<\|constrain\|>[^<]{0,16})?"
        r"(?:<\|message\|>|\Z)|<\|start\|>(?:assistant)?|<\|end\|>"
    ),
    tokens=("<|start|>", "<|constrain|>", "<|message|>"),
)
_MUSE = ReasoningSyntax(
    signs=("to=self<|message|>",),
    opening=re.compile(_HEADER + r" ?to=self<\|message\|>"),
    closing="<|eom|>",
    markup=re.compile(_HEADER + r"(?: ?to=[^\s<]{1,128})?<\|message\|>|<\|start\|>(?:assistant)?|<\|eom\|>"),
    tokens=("<|start|>", "<|message|>"),
)
_INKLING = ReasoningSyntax(
    signs=("<|content_thinking|>",),
    opening=re.compile(r"<\|content_thinking\|>"),
    closing="<|end_message|>",
    markup=re.compile(r"<\|(?:message_model|content_text|end_message)\|>"),
    tokens=("<|message_model|>", "<|content_text|>"),
)
_GEMMA = ReasoningSyntax(
    signs=("<channel|>",),
    opening=re.compile(r"<\|channel>(?:thought\n)?"),
    closing="<channel|>",
    tokens=("<|channel>",),
)
_SYNTAXES = (
    _GPT_OSS,
    _MUSE,
    _INKLING,
    _GEMMA,
    _between("[THINK]", "[/THINK]"),
    _between("<seed:think>", "</seed:think>"),
    _between("<|START_THINKING|>", "<|END_THINKING|>"),
    _between("◁think▷", "◁/think▷"),
    THINK,
)
_CLOSINGS = "|".join(re.escape(syntax.closing) for syntax in _SYNTAXES if not syntax.has_channels)
# A closing tag that is not just mentioned in a sentence, or gpt-oss's last header, with or without its special tokens.
_END_OF_REASONING = re.compile(
    rf"""(?<![ `"'])(?:{_CLOSINGS})|<\|channel\|>final(?:<\|message\|>)?|assistantfinal"""
)


def reasoning_syntax(tokenizer: Any) -> ReasoningSyntax | None:
    """The one that the chat template knows, or else the one that has tokens. None if the model has no such markup."""
    for source in (str(tokenizer.chat_template), tokenizer.get_added_vocab()):
        for syntax in _SYNTAXES:
            if any(sign in source for sign in syntax.signs):
                return syntax
    return None


def text_after_reasoning(text: str) -> str:
    """The answer in a reply whose model is not known, such as a judge's. It is empty if the reasoning never ends."""
    answer = _END_OF_REASONING.split(text)[-1].strip()
    for syntax in _SYNTAXES:
        if syntax.opening.match(answer):
            _, _, answer = answer.partition(syntax.closing)
            return syntax.markup.sub("", answer).strip()
    return answer
