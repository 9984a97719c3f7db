"""`${env:NAME}` in a job's text stands for an environment variable. `$${env:NAME}` is that text itself."""

import os
import re

from ..errors import JobError
from .redaction import remember_secret

_REFERENCE = re.compile(r"(?P<escape>\$)?\$\{env:(?P<name>[^{}]*)\}")


def variable_names(text: str) -> list[str]:
    return [match["name"] for match in _REFERENCE.finditer(text) if not match["escape"]]


def remember_variable(name: str) -> None:
    """Its value is shown as the reference from now on."""
    remember_secret(os.environ.get(name, ""), f"${{env:{name}}}")


def with_variables(text: str, key: str, strict: bool = True) -> str:
    """The value of a job's `key`, filled in. A variable that is not set is a JobError if `strict`, or else stays."""

    def fill(match: re.Match[str]) -> str:
        name = match["name"]
        if match["escape"]:
            return match[0][1:]
        if name in os.environ:
            remember_variable(name)
            return os.environ[name]
        if strict:
            raise JobError(f"{key} has {match[0]}, but the environment variable {name!r} is not set.")
        return match[0]

    return _REFERENCE.sub(fill, text)
