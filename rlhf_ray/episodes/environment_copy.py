"""The copy of TRL's environment that rewards get, in another process.

Copying never fails: an attribute that is too large or cannot be pickled is left out, and raises when it is used.
"""

import inspect
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, NoReturn

import cloudpickle

# Of one attribute.
MAX_COPIED_BYTES = 2**20


class LeftOutAttribute:
    """Stands for an attribute that was not copied. Any use of it raises, so that no reward reads a default instead."""

    def __init__(self, name: str) -> None:
        self._left_out = name

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return LeftOutAttribute, (self._left_out,)

    def _refuse_use(self, *_: Any) -> NoReturn:
        raise RuntimeError(
            f"Rewards get no copy of the environment's `{self._left_out}`, which is over 1 MiB or cannot be "
            "pickled. Read it in the environment's get_reward."
        )

    __getattr__ = _refuse_use
    __getitem__ = _refuse_use
    __iter__ = _refuse_use
    __len__ = _refuse_use
    __bool__ = _refuse_use
    __eq__ = _refuse_use
    __str__ = _refuse_use
    __call__ = _refuse_use


def copy_environment(instance: Any) -> bytes:
    """A pickle of it. If its class cannot leave this process, its attributes and properties still do."""
    kind = type(instance)
    state = {name: _copied_attribute(instance, name) for name in getattr(instance, "__dict__", ())}
    with suppress(Exception):
        twin: Any = object.__new__(kind)
        vars(twin).update(state)
        return cloudpickle.dumps(twin)
    for name, _ in inspect.getmembers(kind, inspect.isdatadescriptor):
        if not name.startswith("__"):
            state[name] = _copied_attribute(instance, name)
    return cloudpickle.dumps(SimpleNamespace(**state))


def _copied_attribute(instance: Any, name: str) -> Any:
    with suppress(Exception):
        value = getattr(instance, name)
        if len(cloudpickle.dumps(value)) <= MAX_COPIED_BYTES:
            return value
    return LeftOutAttribute(name)
