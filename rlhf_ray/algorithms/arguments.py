"""Checks an algorithm's arguments against its signature, so that its file needs no checks of its own."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, get_args, get_type_hints

from ..errors import JobError
from ..graph import Graph
from ..settings import Generation, Model, Reward, parse, unknown

SECTIONS: dict[str, Any] = {"rewards": list[Reward], "generation": Generation}


def algorithm(build: Callable[..., Graph]) -> Callable[..., Graph]:
    """Lets `build` take paths, dicts and functions where it wants models, generation and rewards."""
    signature = inspect.signature(build)
    hints = get_type_hints(build, include_extras=True)

    @functools.wraps(build)
    def checked(*positional: Any, **named: Any) -> Graph:
        given = signature.bind_partial(*positional).arguments | named
        open_ended = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
        for name in given:
            if name not in signature.parameters and not open_ended:
                raise JobError(f"algorithm: {unknown('key', name, options(build))}")
        if "generation" in signature.parameters:
            given.setdefault("generation", {})
        for name, parameter in signature.parameters.items():
            kind, key = SECTIONS.get(name, hints.get(name, Any)), f"algorithm.{name}"
            if name in roles(build):
                kind, key = Model, f"models.{name}"
            elif name in SECTIONS:
                key = name
            if name in given:
                given[name] = parse(kind, given[name], key)
            elif parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD:
                raise JobError(f"{key} is required by {build.__name__}.")
        return build(**given)

    return checked


def roles(build: Callable[..., Graph]) -> list[str]:
    """The parameters that come from `models`: those of the type Model, or with a usual role's name."""
    hints = get_type_hints(build)
    return [
        name
        for name in inspect.signature(build).parameters
        if name in ("actor", "critic", "ref", "reward")
        or Model in (hints.get(name), *get_args(hints.get(name)))
    ]


def options(build: Callable[..., Graph]) -> list[str]:
    return [name for name in inspect.signature(build).parameters if name not in (*roles(build), *SECTIONS)]
