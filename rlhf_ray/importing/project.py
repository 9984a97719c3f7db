"""What an importer gives."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from planner.search.hand_layouts import HandLayout

from .draft import JobDraft


@dataclass(frozen=True)
class ImportedProject:
    """`layout_keys` has the fields of the layout that the peer lets a user set, and how it writes each value."""

    draft: JobDraft
    layout: HandLayout
    layout_keys: Mapping[str, Callable[[Any], str]]
    # What the peer needs, to put all its models on the same devices, if the layout does not.
    colocating_keys: str = ""
    # What the price of the layout leaves out.
    layout_caveat: str = ""
