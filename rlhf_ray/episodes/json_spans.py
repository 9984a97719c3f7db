"""Finds where a list lies in the bytes of a JSON object, so that a part of it can be skipped unparsed."""

import json
import re

# Each matches the punctuation before the next key, value or item.
_BEFORE_KEY = re.compile(r"\s*[{,]\s*")
_BEFORE_VALUE = re.compile(r"\s*:\s*")
_DECODER = json.JSONDecoder()


def find_list_start(body: bytes, key: str) -> int | None:
    """The place after the `[` of the object's value for this key. None if it has no such list, or is malformed."""
    text = _as_characters(body)
    place = 0
    try:
        while True:
            name, place = _DECODER.raw_decode(text, _skip(_BEFORE_KEY, text, place))
            place = _skip(_BEFORE_VALUE, text, place)
            if name == key:
                return place + 1 if text.startswith("[", place) else None
            _, place = _DECODER.raw_decode(text, place)
    except (ValueError, RecursionError):
        return None


def find_list_end(body: bytes, start: int) -> int:
    """The place after the last item of the well-formed list whose `[` is just before `start`."""
    _, end = _DECODER.raw_decode(_as_characters(body), start - 1)
    return len(body[: end - 1].rstrip())


def _as_characters(body: bytes) -> str:
    """One for each byte, so that places are the same in both. No byte inside a UTF-8 character is punctuation."""
    return body.decode("latin-1")


def _skip(punctuation: re.Pattern[str], text: str, place: int) -> int:
    match = punctuation.match(text, place)
    if match is None:
        raise ValueError("The object has ended, or is malformed.")
    return match.end()
