"""A drafter as the driver describes it to workers. Importing this loads neither torch nor transformers."""

from dataclasses import dataclass
from typing import Literal

from .spec import ModelSpec


@dataclass(frozen=True)
class DrafterSpec:
    """`mtp` is the head in the model's own files, and `head` one in files of its own, such as EAGLE's."""

    kind: Literal["suffix", "mtp", "head", "model"]
    path: str = ""  # of its files: a folder, or a Hub name
    commit: str | None = None  # of a Hub model, so that every node loads the same
    config_json: str = ""  # of a `head`
    model: ModelSpec | None = None  # of a `model`

    @property
    def is_head(self) -> bool:
        return self.kind in ("mtp", "head")
