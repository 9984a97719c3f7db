"""What a data row becomes, and the options that shape it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ..errors import JobError
from ..images.tokens import ImageInput

DataKind = Literal["prompts", "texts", "pairs"]
Messages = list[dict[str, Any]]
Row = dict[str, Any]


class BrokenRow(Exception):
    """What is wrong with a row. Whoever knows the row's file and line turns it into a JobError."""


class DecodedRow(Row):
    """A row of an Arrow table, of which some values were stored as JSON or had nulls as padding."""


@dataclass(frozen=True)
class DataOptions:
    """The keys under `data:` in a job file, which docs/data.md describes."""

    columns: Mapping[str, str | None] = field(default_factory=dict)  # our name -> the file's, or none
    max_prompt_tokens: int | None = None
    max_tokens: int | None = None
    overlong: Literal["error", "drop", "truncate"] = "error"
    chat: bool = False
    system_prompt: str | None = None
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    invalid: Literal["error", "drop"] = "error"
    lenient: bool = (
        False  # for a run that began before rows were checked for what they lose: only tell of that
    )
    max_rows: int | None = None  # of each source
    episodes: bool = False  # whether examples keep their `source` and `template_kwargs`
    # Gives a row the job's schemas in the place of its own, or None to leave it those. It may raise BrokenRow.
    tools_of_row: Callable[[Row], Sequence[Mapping[str, Any]] | None] | None = None
    chat_implied: bool = False  # a plain prompt becomes a message, but rewards get it as it was
    prompt_optional: bool = False  # an environment or an agent may bring it
    why_blind: str = "the model reads only text"  # if its tokenizer has no markup for images

    def __post_init__(self) -> None:
        if self.overlong not in ("error", "drop", "truncate"):
            raise JobError(f"data.overlong is {self.overlong!r}; choose error, drop or truncate.")
        for key, limit in (("max_prompt_tokens", self.max_prompt_tokens), ("max_tokens", self.max_tokens)):
            if limit is not None and limit < 1:
                raise JobError(f"data.{key} is {limit}; it must be at least 1.")


@dataclass(frozen=True, eq=False)
class MaskedTokens:
    """One sequence. `mask` is True where the token is trained, and so never at position 0."""

    ids: NDArray[np.int32]  # [tokens]
    mask: NDArray[np.bool_]  # [tokens]

    @property
    def prompt_length(self) -> int:
        """The number of tokens before the first trained one."""
        first = int(self.mask.argmax())
        return first if self.mask[first] else len(self.mask)


@dataclass(frozen=True, eq=False)
class Example:
    """A row, ready for a model."""

    row: int  # position among the source's rows, from 0, counted before any is dropped
    where: str  # "file:line"
    prompt: str | Messages
    prompt_text: str  # the prompt as rendered
    sequences: tuple[MaskedTokens, ...]  # one; for a pair, chosen then rejected
    # The row's other columns, untouched but for an ImageFile in the place of each image.
    columns: dict[str, Any]
    images: tuple[ImageInput, ...] = ()  # in its sequences, each once
    has_image_columns: bool = False  # without it, nothing need look through large columns for any
    source: Row = field(default_factory=dict)  # for episodes: the whole row, as its file has it
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)  # for episodes
    plain_prompt: str = ""  # for episodes: the row's, if only they have made it a message
    domain: str = ""  # empty in a job without domains

    @property
    def data_source(self) -> str | None:
        """Its column of that name, as verl's data has it."""
        return read_data_source(self.columns)


def read_data_source(columns: Mapping[str, Any]) -> str | None:
    found = columns.get("data_source")
    return None if found is None else str(found)
