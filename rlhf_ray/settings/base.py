"""What all settings share: their limits, and errors that name the key."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from ..errors import JobError
from .peer_names import peer_advice

Fraction = Annotated[float, Field(ge=0, le=1)]
Dtype = Literal["auto", "float32", "bfloat16"]

HOST_TIMEOUT = 20.0  # seconds, by default; a link that is down for less costs only that time

# Limits, well above what jobs have. docs/job-file.md lists them all.
MAX_STEP_SAMPLES, MAX_UPDATES, MAX_STALENESS = 2**22, 2**16, 64
BatchSize = Annotated[int, Field(gt=0, le=2**20)]
Steps = Annotated[int, Field(gt=0, le=10**9)]
Tokens = Annotated[int, Field(gt=0, le=2**24)]


class StrictSettings(pydantic.BaseModel):
    """Refuses an unknown key with the nearest known one."""

    model_config = pydantic.ConfigDict(frozen=True, allow_inf_nan=False, protected_namespaces=())

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if isinstance(given, Mapping) and cls.model_config.get("extra") != "allow":
            for key in given:
                if key not in cls.model_fields:
                    raise ValueError(unknown_name("key", key, cls.model_fields))
        return given

    def but(self, **changes: Any) -> Self:
        """Returns a copy with some keys changed. Raises JobError if a key or its value is wrong."""
        kept = {key: getattr(self, key) for key in self.model_fields_set}
        return parse_settings(type(self), kept | changes, "")


def parse_settings(kind: Any, given: Any, where: str) -> Any:
    """Validates `given` as a `kind`. The error names the dotted key under `where`."""
    try:
        return _adapter(kind).validate_python(given)
    except pydantic.ValidationError as error:
        raise JobError(_explain(error, where)) from None


def unknown_name(what: str, name: object, known: Iterable[str]) -> str:
    known = list(known)
    nearest = difflib.get_close_matches(str(name), known, n=1, cutoff=0.5)
    advice = f"Did you mean {nearest[0]!r}?" if nearest else f"Known: {', '.join(known) or 'none'}."
    is_ours = what in ("key", "algorithm", "role")
    return f"unknown {what} {name!r}. {(is_ours and peer_advice(name)) or advice}"


def as_path(given: Any) -> Any:
    return given.__fspath__() if hasattr(given, "__fspath__") else given


def _adapter(kind: Any) -> pydantic.TypeAdapter:
    return _PLAIN[kind] if isinstance(kind, type) and kind in _PLAIN else pydantic.TypeAdapter(kind)


_PLAIN = {
    kind: pydantic.TypeAdapter(kind) for kind in (bool, int, float, str)
}  # these check every row of a column


def _explain(error: pydantic.ValidationError, where: str) -> str:
    first = error.errors()[0]
    # A union adds the member that it tried to the location.
    parts = [str(part) for part in first["loc"] if not _is_type_name(str(part))]
    key = ".".join([where, *parts]).strip(".")
    if first["type"] == "missing":
        return f"{key} is required."
    message = first["msg"].removeprefix("Value error, ")
    if first["type"] != "value_error":
        message = f"{message[0].lower()}{message[1:]}, but it is {first['input']!r:.80}."
    if first["type"] == "literal_error":
        message = f"{message} {peer_advice(first['input'])}".rstrip()
    return f"{key}: {message}" if key else message


def _is_type_name(part: str) -> bool:
    return "[" in part or part in ("str", "int", "float", "bool", "callable", "constrained-int")
