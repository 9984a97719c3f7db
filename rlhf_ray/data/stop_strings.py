"""The tokens of a vocabulary that can be part of a stop string."""

import re
from collections.abc import Sequence
from typing import Any

# A byte-level BPE writes these bytes as themselves, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + place): byte for place, byte in enumerate(byte for byte in range(256) if byte not in _PRINTABLE)
}


def stop_pieces(tokenizer: Any, strings: Sequence[bytes]) -> dict[int, bytes]:
    """By token, its bytes. Each is decoded after a word, since a tokenizer may drop the space that opens a text."""
    word = tokenizer.encode("a", add_special_tokens=False)
    lead, *texts = tokenizer.batch_decode(
        [word, *([*word, token] for token in range(len(tokenizer)))], clean_up_tokenization_spaces=False
    )
    starts = tuple(each[:count] for each in strings for count in range(1, len(each)))
    ends = tuple(each[count:] for each in strings for count in range(1, len(each)))
    found = {}
    for token, text in enumerate(texts):
        piece = text.removeprefix(lead).encode()
        if "\ufffd" in text:
            piece = _broken_character(tokenizer.convert_ids_to_tokens(token)) or piece
        if (
            piece.endswith(starts)
            or piece.startswith(ends)
            or any(piece in each or each in piece for each in strings)
        ):
            found[token] = piece
    return found


def _broken_character(name: str) -> bytes | None:
    if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", name):
        return bytes.fromhex(byte[1])
    return bytes(map(_BYTE_OF.__getitem__, name)) if _BYTE_OF.keys() >= set(name) else None
