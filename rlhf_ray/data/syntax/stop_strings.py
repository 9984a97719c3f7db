"""Stop strings: the tokens that can be part of one, by which engines find it, and where it cuts a text."""

import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

_KEPT_SETS = 64  # of stop strings, whose pieces are remembered
# A byte-level BPE writes these bytes as themselves, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + place): byte for place, byte in enumerate(byte for byte in range(256) if byte not in _PRINTABLE)
}


class StopFinder:
    """For one tokenizer, whose vocabulary it decodes once."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._remembered = lru_cache(_KEPT_SETS)(self._find_pieces)

    def pieces(self, strings: Sequence[str]) -> tuple[tuple[bytes, ...], dict[int, bytes]]:
        """The fields of an engine's `StopStrings`: their bytes, and by token those of each that can be part of one."""
        encoded = tuple(string.encode() for string in strings)
        return encoded, self._remembered(encoded)

    @cached_property
    def _vocabulary(self) -> list[bytes]:
        """Each token is decoded after a word, since a tokenizer may drop the space that opens a text."""
        tokenizer = self._tokenizer
        word = tokenizer.encode("a", add_special_tokens=False)
        lead, *texts = tokenizer.batch_decode(
            [word, *([*word, token] for token in range(len(tokenizer)))], clean_up_tokenization_spaces=False
        )
        vocabulary = []
        for token, text in enumerate(texts):
            piece = text.removeprefix(lead).encode()
            if "\ufffd" in text:
                piece = _broken_character(tokenizer.convert_ids_to_tokens(token)) or piece
            vocabulary.append(piece)
        return vocabulary

    def _find_pieces(self, strings: tuple[bytes, ...]) -> dict[int, bytes]:
        starts = tuple(each[:count] for each in strings for count in range(1, len(each)))
        ends = tuple(each[count:] for each in strings for count in range(1, len(each)))
        found = {}
        for token, piece in enumerate(self._vocabulary):
            overlaps = piece.endswith(starts) or piece.startswith(ends)
            if overlaps or any(piece in each or each in piece for each in strings):
                found[token] = piece
        return found


def first_stop(text: str, strings: Sequence[str]) -> int | None:
    """Where the first of them starts."""
    return min((text.index(string) for string in strings if string in text), default=None)


def _broken_character(name: str) -> bytes | None:
    if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", name):
        return bytes.fromhex(byte[1])
    return bytes(map(_BYTE_OF.__getitem__, name)) if _BYTE_OF.keys() >= set(name) else None
