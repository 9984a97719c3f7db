"""A draft as the text of a job file, with comments that say where each key came from."""

import math
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import yaml

from ..jobfile import Job
from .draft import DraftEntry, JobDraft
from .peer_settings import PeerSettings, set_nested

WIDTH = 118
COMMENT_COLUMN = 38
# Of a config file's settings, more than so many under one name are listed by that name alone.
MOST_IN_SECTION = 3


def format_job(draft: JobDraft) -> str:
    settings = draft.settings
    table = settings.table
    lines = _wrap_comment(
        f"Imported from {table.name}, with the defaults of its release {table.release}. "
        "Each comment names the settings that a key comes from."
    )
    tree: dict[str, Any] = {}
    order = list(Job.model_fields)
    for key in sorted(draft.entries, key=lambda key: order.index(key.partition(".")[0])):
        set_nested(tree, key, draft.entries[key])
    lines += _format_section(settings, tree, "")

    shown = {source for entry in draft.entries.values() for source in entry.sources}
    unshown = [name for name in settings.given if name in settings.carried and name not in shown]
    lists = {
        "These are carried over too, and need no key": unshown,
        "The planner now decides these": settings.list_planned(),
        "These do not change what this job trains": settings.list_idle(),
    }
    for title, names in lists.items():
        if names:
            lines += ["", *_wrap_comment(f"{title}: {', '.join(_shorten_names(settings, names))}.")]
    if draft.notes:
        lines += ["", "# Notes:"]
    for note in draft.notes:
        lines += _wrap_comment(note, bullet="- ")
    return "\n".join(lines) + "\n"


def _format_section(settings: PeerSettings, section: dict[str, Any], indent: str) -> Iterator[str]:
    for name, entry in section.items():
        if not isinstance(entry, DraftEntry):
            yield f"{indent}{name}:"
            yield from _format_section(settings, entry, indent + "  ")
            continue
        comment = _describe_sources(settings, entry)
        if name == "rewards":
            yield f"{'rewards:':{COMMENT_COLUMN}}  # {comment}"
            yield from (f"  - {_format_value(reward)}" for reward in entry.value)
        else:
            line = f"{indent}{name}: {_format_value(entry.value)}"
            yield f"{line:{COMMENT_COLUMN}}  # {comment}"


def _describe_sources(settings: PeerSettings, entry: DraftEntry) -> str:
    if entry.remark:
        return entry.remark
    given = [name for name in entry.sources if name in settings.given]
    if given:
        return ", ".join(map(settings.spell, given))
    return f"{settings.table.name}'s default for {settings.spell(entry.sources[0])}"


def _shorten_names(settings: PeerSettings, names: Sequence[str]) -> list[str]:
    sections = defaultdict(list)
    for name in names:
        depth = 3 if name.startswith("actor_rollout_ref.") else 2
        parts = name.split(".")
        section = ".".join(parts[: min(depth, len(parts) - 1)])
        sections[section if name in settings.from_file else ""].append(settings.spell(name))
    shortened = []
    for section, members in sections.items():
        if section and len(members) > MOST_IN_SECTION:
            shortened.append(f"{len(members)} under {section}")
        else:
            shortened += members
    return shortened


def _wrap_comment(text: str, bullet: str = "") -> list[str]:
    return textwrap.wrap(
        "".join(filter(str.isprintable, " ".join(text.split()))),
        WIDTH,
        initial_indent=f"# {bullet}",
        subsequent_indent="# " + " " * len(bullet),
        break_long_words=False,
        break_on_hyphens=False,
    )


class _LineDumper(yaml.SafeDumper):
    """Keeps any text on one line, and quotes what a job file would read as a number."""

    def represent_str(self, text: str) -> yaml.ScalarNode:
        needs_quotes = not text.isprintable() or re.fullmatch(r"[-+.\d]+[eE][-+]?\d+", text)
        return self.represent_scalar("tag:yaml.org,2002:str", text, style='"' if needs_quotes else None)


_LineDumper.add_representer(str, _LineDumper.represent_str)


def _format_value(value: Any) -> str:
    in_brackets = yaml.dump(
        [value],
        Dumper=_LineDumper,
        default_flow_style=True,
        width=math.inf,
        allow_unicode=True,
        sort_keys=False,
    )
    return in_brackets.strip()[1:-1]
