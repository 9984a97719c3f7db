"""Undoes what Arrow's types do to values, so that a table gives the same rows as JSON Lines."""

import json
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from .text_files import plain_name

Decoder = Callable[[Any], Any]

_FOR_TEMPLATES = tuple(map(plain_name, ("tools", "chat_template_kwargs")))


def column_decoders(schema: pa.Schema) -> dict[str, Decoder]:
    """For those columns that need one. A decoder raises ValueError if a value of JSON type is not JSON."""
    found = {field.name: _decoder(field.type, plain_name(field.name) in _FOR_TEMPLATES) for field in schema}
    return {name: decoder for name, decoder in found.items() if decoder}


def _decoder(kind: pa.DataType, unpad: bool) -> Decoder | None:
    """A struct has every field that any row has. With `unpad`, and in messages, its nulls count as such padding."""
    if isinstance(kind, pa.JsonType):
        return _or_none(json.loads)
    if pa.types.is_struct(kind):
        unpad = unpad or {"role", "content"} <= set(kind.names) or {"from", "value"} <= set(kind.names)
        inner = {field.name: _decoder(field.type, unpad) for field in kind}
        if not unpad and not any(inner.values()):
            return None
        return _or_none(
            lambda fields: {
                name: decode(value) if (decode := inner[name]) else value
                for name, value in fields.items()
                if value is not None or not unpad
            }
        )
    if pa.types.is_map(kind):
        item = _decoder(kind.item_type, unpad)
        pairs = (lambda given: [(key, item(value)) for key, value in given]) if item else list
        return _or_none(lambda given: dict(pairs(given))) if unpad else item and _or_none(pairs)
    if (
        pa.types.is_nested(kind)
        and hasattr(kind, "value_type")
        and (each := _decoder(kind.value_type, unpad))
    ):
        return _or_none(lambda items: list(map(each, items)))
    return None


def _or_none(decode: Decoder) -> Decoder:
    return lambda value: None if value is None else decode(value)
