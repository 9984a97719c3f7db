"""What TRL's rewards find as the content of a tool's message: a list as it is, and anything else as `str` gives it.

An episode stores it as a Python literal, which keeps a database's rows as tuples, and runs no code when it is read.
"""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

_MAX_DEPTH = 32


def value_literal(value: Any, max_characters: int) -> str:
    """The literal of a tool's value. A list that is too long loses its last items, and a text its end."""
    if not isinstance(value, list):
        return ascii(str(value)[:max_characters])
    items = []
    for item in value:
        literal = _literal(item, _MAX_DEPTH)
        max_characters -= len(literal) + 1
        if max_characters < 0:
            break
        items.append(literal)
    if value and not items:
        # It must not pass for an empty result.
        return ascii([str(value[0])[:1000]])
    return f"[{','.join(items)}]"


def _literal(value: Any, depth: int) -> str:
    """What has no literal, such as a date or NaN, becomes its text."""
    if value is None or isinstance(value, bool):
        return repr(value)
    if isinstance(value, Integral):
        # Python refuses very long decimal numbers.
        return hex(int(value))
    if isinstance(value, Real) and math.isfinite(value):
        return repr(float(value))
    if isinstance(value, bytes):
        return repr(bytes(value))
    if depth and isinstance(value, list | tuple):
        items = "".join(f"{_literal(item, depth - 1)}," for item in value)
        return f"[{items}]" if isinstance(value, list) else f"({items})"
    if depth and isinstance(value, Mapping):
        pairs = (f"{_literal(key, 0)}:{_literal(item, depth - 1)}" for key, item in value.items())
        return f"{{{','.join(pairs)}}}"
    return ascii(str(value))
