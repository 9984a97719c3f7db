"""A peer's settings, with an account of what became of each.

A setting that the user gave is read into the job, or is known to be the planner's, or is known not to change the
result. Any other is refused, so that none is dropped in silence.
"""

import difflib
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from ..errors import JobError
from ..settings import parse_settings
from ..settings.peer_names import peer_advice
from ..util.redaction import redact

MOST_REFUSALS_SHOWN = 40


class Unsupported(NamedTuple):
    """A setting that we can honour only at some values."""

    values: tuple[Any, ...]  # the first is the peer's default
    reason: str


@dataclass(frozen=True)
class PeerTable:
    """What we know of one release of a peer. The patterns match whole names."""

    name: str
    release: str
    flag_prefix: str  # before a name on its command line
    defaults: Mapping[str, Any]  # of the settings that are read
    unsupported: Mapping[str, Unsupported]
    planned: re.Pattern[str]  # layouts, memory and kernels
    idle: re.Pattern[str]  # logging, and the details of features whose switch is among `unsupported`
    has_references: bool = False  # `${name}` in a value


@dataclass
class PeerSettings:
    """`given` has the user's values by name. Those `from_file` may number a thousand."""

    table: PeerTable
    given: dict[str, Any]
    defaults: dict[str, Any]
    from_file: Collection[str] = ()
    spellings: Mapping[str, str] = field(default_factory=dict)  # where the user has an older name
    carried: set[str] = field(default_factory=set)
    ignored_sections: list[str] = field(default_factory=list)
    refusals: dict[str, str] = field(default_factory=dict)

    def spell(self, name: str) -> str:
        """The name as the user writes it."""
        return self.table.flag_prefix + self.spellings.get(name, name)

    def peek(self, name: str, kind: Any = Any) -> Any:
        """The value in force, as that type. Raises JobError if it is none."""
        value = self.given.get(name, self.defaults.get(name))
        return self.parse(name, value, kind)

    def parse(self, name: str, value: Any, kind: Any) -> Any:
        """A setting's value, or a part of it, as that type."""
        if "${" in str(value) and self.table.has_references:
            raise JobError(
                f"{self.spell(name)} refers to a setting or a variable that is not set: {value!s:.80}"
            )
        parsed = parse_settings(kind, value, self.spell(name))
        if isinstance(parsed, float) and not math.isfinite(parsed):
            raise JobError(f"{self.spell(name)} is {parsed}, and must be a finite number.")
        return parsed

    def read(self, name: str, kind: Any = Any) -> Any:
        """As `peek`, for a value that goes into the job."""
        self.carried.add(name)
        return self.peek(name, kind)

    def read_required(self, name: str, kind: Any = str) -> Any:
        if self.peek(name) in (None, "", []):
            raise JobError(f"{self.spell(name)} is required.")
        return self.read(name, kind)

    def read_choice(self, name: str, choices: Mapping[Any, Any]) -> Any:
        """What the value stands for. If we have no such thing, it is refused, and the first choice stands in."""
        value = self.read(name)
        for theirs, ours in choices.items():
            if _is_same(value, theirs):
                return ours
        self.refuse(name, f"We have only {_list_words(list(map(str, choices)))}.")
        return next(iter(choices.values()))

    def read_section(self, prefix: str) -> dict[str, Any]:
        """The settings under a name, nested as they were given."""
        section: dict[str, Any] = {}
        for name, value in self.given.items():
            if name.startswith(f"{prefix}."):
                self.carried.add(name)
                set_nested(section, name.removeprefix(f"{prefix}."), value)
        return section

    def ignore_section(self, prefix: str) -> None:
        """For a part that this job does not have."""
        self.ignored_sections.append(f"{prefix}.")

    def is_changed(self, name: str) -> bool:
        """Whether the user gave it, and not as the peer's default."""
        if name not in self.given:
            return False
        return name not in self.defaults or not _is_same(self.given[name], self.defaults[name])

    def refuse(self, name: str, reason: str) -> None:
        self.refusals.setdefault(name, reason)

    def require(self, name: str, values: Collection[Any], reason: str) -> None:
        """Refuses the setting unless it has one of those values."""
        value = self.read(name)
        if not any(_is_same(value, each) for each in values):
            self.refuse(name, reason)

    def list_planned(self) -> list[str]:
        """The given settings that the planner now decides."""
        return [name for name in self._list_unread() if self.table.planned.fullmatch(name)]

    def list_idle(self) -> list[str]:
        """The given settings that do not change this job's result."""
        return [name for name in self._list_unread() if not self.table.planned.fullmatch(name)]

    def raise_refusals(self) -> None:
        """Once all has been read: raises a JobError that names every setting that we cannot honour."""
        for name, value in self.given.items():
            if name.startswith(tuple(self.ignored_sections)):
                continue
            unsupported = self.table.unsupported.get(name)
            if unsupported is None:
                if not self._is_known(name):
                    self.refuse(name, self._explain_unknown(name))
            elif not any(_is_same(value, each) for each in unsupported.values):
                self.refuse(name, unsupported.reason)
        if not self.refusals:
            return
        lines = [
            f"No job was written, since it would not train as {self.table.name} does with these settings:"
        ]
        for name, reason in islice(self.refusals.items(), MOST_REFUSALS_SHOWN):
            lines.append(f"  {self._show(name)}: {reason}")
        if len(self.refusals) > MOST_REFUSALS_SHOWN:
            lines.append(f"  There are {len(self.refusals) - MOST_REFUSALS_SHOWN:,} more.")
        lines.append("Change them, or leave out those that your training can do without, and import again.")
        if not all(map(self._is_known, self.refusals)):
            lines.append(
                f"A setting that we do not know may belong to a fork of {self.table.name}, or to your own script. "
                "What its code does there, you must add to the job yourself."
            )
        raise JobError("\n".join(lines))

    def _list_unread(self) -> list[str]:
        return [name for name in self.given if name not in self.carried]

    def _is_known(self, name: str) -> bool:
        if name in self.carried or name in self.defaults or name in self.table.unsupported:
            return True
        return bool(self.table.planned.fullmatch(name) or self.table.idle.fullmatch(name))

    def _explain_unknown(self, name: str) -> str:
        reason = f"We do not know what it does to the result in {self.table.name} {self.table.release}."
        nearest = difflib.get_close_matches(name, [*self.defaults, *self.table.unsupported], n=1, cutoff=0.93)
        if nearest:
            return f"{reason} Did you mean {self.spell(nearest[0])}?"
        return f"{reason} {peer_advice(name)}".rstrip()

    def _show(self, name: str) -> str:
        """With its value, unless that is of an unknown setting, and so may be a secret."""
        if name not in self.defaults and name not in self.table.unsupported:
            return self.spell(name)
        if name not in self.given:
            return f"{self.spell(name)}, which is {self.defaults[name]} by default"
        separator = " " if self.table.flag_prefix else "="
        return redact(f"{self.spell(name)}{separator}{self.given[name]}"[:200])


def set_nested(tree: dict[str, Any], dotted: str, value: Any) -> None:
    *sections, last = dotted.split(".")
    for section in sections:
        if not isinstance(tree.get(section), dict):
            tree[section] = {}
        tree = tree[section]
    tree[last] = value


def match_any(*patterns: str) -> re.Pattern[str]:
    """Names with `*` for any text and `(a|b)` for either word, separated by spaces."""
    names = " ".join(patterns).split()
    return re.compile("|".join(name.replace(".", r"\.").replace("*", ".*") for name in names))


def _is_same(value: Any, other: Any) -> bool:
    """A command line gives every value as text."""
    if isinstance(value, str) and isinstance(other, bool | int | float):
        try:
            return parse_settings(bool if isinstance(other, bool) else float, value, "") == other
        except JobError:
            return False
    if isinstance(value, list) and isinstance(other, list):
        return len(value) == len(other) and all(map(_is_same, value, other))
    return value == other


def _list_words(words: list[str]) -> str:
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last
