"""Rule rewards for questions with worked answers in GSM8K's form, which end in `#### 72`."""

import re
from typing import Any

NUMBER = re.compile(r"-?\d[\d,]*(?:\.\d+)?")


def correct(completions: list, answer: list[str], **_: Any) -> list[float]:
    """1 where a response's last number is the answer's."""
    return [
        float(_last_number(_text(completion)) == _last_number(wanted))
        for completion, wanted in zip(completions, answer, strict=True)
    ]


def arithmetic(completions: list, **_: Any) -> list[float]:
    """The share of digits and operators in a response. A small model can learn this in a few steps."""
    texts = [_text(completion) for completion in completions]
    return [sum(letter in "0123456789+-*/=" for letter in text) / max(1, len(text)) for text in texts]


def shows_the_sum(completions: list, **_: Any) -> list[float]:
    """1 where a response has two numbers with a plus or a minus between them."""
    return [float(bool(re.search(r"\d ?[+-] ?\d", _text(completion)))) for completion in completions]


def _text(completion: str | list[dict[str, str]]) -> str:
    """A completion is a list of messages where the prompt is."""
    return completion if isinstance(completion, str) else completion[-1]["content"]


def _last_number(text: str) -> float | None:
    numbers = NUMBER.findall(text)
    return float(numbers[-1].replace(",", "")) if numbers else None
