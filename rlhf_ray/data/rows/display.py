"""Shows a person what the model will see and what it will learn."""

import re
from itertools import groupby
from typing import Any

from rich.text import Text

from ..example import Example
from ..templates.image_markup import readable_ids

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def render_example(example: Example, tokenizer: Any) -> Text:
    """The example's tokens as text. Trained ones are green, and between ⟦ and ⟧ where there is no colour."""
    shown = Text()
    titles = ("chosen:\n", "\n\nrejected:\n") if len(example.sequences) == 2 else ("",)
    for title, tokens in zip(titles, example.sequences, strict=True):
        shown.append(title, style="bold")
        for trained, run in groupby(zip(tokens.mask, tokens.ids, strict=True), key=lambda token: token[0]):
            text = tokenizer.decode(
                readable_ids(tokenizer, [int(token) for _, token in run]), clean_up_tokenization_spaces=False
            )
            text = _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)  # data must not drive the terminal
            shown.append(f"⟦{text}⟧" if trained else text, style="green" if trained else None)
    for number, image in enumerate(example.images, 1):
        size = f"{image.file.width} x {image.file.height}"
        shown.append(f"\nimage {number}: {size} pixels, {image.tokens} tokens", style="dim")
    return shown
