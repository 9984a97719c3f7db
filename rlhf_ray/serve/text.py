"""Turns an answer's tokens into text as they come, and ends it at a stop string."""

from collections.abc import Sequence
from typing import Any

_BROKEN = "\ufffd"  # what the bytes of an unfinished character decode to
_MAX_LEAD_TOKENS = 8


class StreamedText:
    """Its pieces join to the text of all its tokens, up to the first stop string.

    A token is decoded after those before it, since a tokenizer may drop the space that opens a text. So an
    answer that continues a text needs that text's tokens as `prompt`.
    """

    def __init__(self, tokenizer: Any, stops: Sequence[str] = (), prompt: Sequence[int] = ()) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        self._window = self._lead(prompt)  # tokens that are read, then tokens that are not
        self._read = len(self._window)
        self._held = ""  # may be the start of a stop string
        self.stopped = False

    def add(self, token: int) -> str:
        self._window.append(token)
        new = self._unread()
        whole = new.rstrip(_BROKEN)
        if not new or (whole != new and self._find_stop(self._held + whole) is None):
            return ""
        self._window = self._window[self._read :]
        self._read = len(self._window)
        return self._release(new)

    def finish(self) -> str:
        """What was held back, now that nothing can complete it."""
        return "" if self.stopped else self._release(self._unread()) + self._held

    def _unread(self) -> str:
        return self._decode(self._window)[len(self._decode(self._window[: self._read])) :]

    def _release(self, new: str) -> str:
        text = self._held + new
        if (stop := self._find_stop(text)) is not None:
            self.stopped, self._held = True, ""
            return text[:stop]
        open_ends = (at for at in range(len(text)) if any(one.startswith(text[at:]) for one in self._stops))
        end = next(open_ends, len(text))
        self._held = text[end:]
        return text[:end]

    def _find_stop(self, text: str) -> int | None:
        return min((text.index(stop) for stop in self._stops if stop in text), default=None)

    def _lead(self, prompt: Sequence[int]) -> list[int]:
        """The shortest end of the prompt that is whole characters."""
        ends = (list(prompt[-count:]) for count in range(1, _MAX_LEAD_TOKENS + 1))
        return next((end for end in ends if (text := self._decode(end)) and _BROKEN not in text), [])

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
