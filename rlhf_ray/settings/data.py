"""The keys under `data` and `evaluation`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from .base import StrictSettings, as_path, unknown_name


class DataSettings(StrictSettings):
    """The rows to train and evaluate on. A bare path, or a list of paths or rows, is short for `train`."""

    train: Any = None
    """A file, a glob, a folder or a Hub data set, or a list of them. Planning can do without it, and so can an
    environment that brings its own rows."""
    eval: Any = None
    """Held-out rows, given in the same way."""
    weights: list[PositiveFloat] | None = None
    """For each source in `train`, its [share of the rows](data.md#mixing-sources) that are drawn. By default
    they are joined."""
    max_rows: PositiveInt | None = None
    """Only the first so many rows of each source in `train` are read."""
    shuffle: bool | None = None
    """Whether each epoch has a new seeded order. By default it does, unless nothing is trained."""
    columns: dict[str, str | None] = {}
    """Maps our column names to the file's, where its format is not recognised. With `null`, a column called
    `system`, `history`, `tools` or `images` stays out of the prompt."""
    max_prompt_tokens: PositiveInt | None = None
    """The longest prompt. By default it is whatever leaves room for the response."""
    max_tokens: PositiveInt | None = None
    """The longest sequence. By default it is what the models take."""
    max_image_pixels: PositiveInt | None = None
    """Lowers the size to which the model's processor [resizes an image](images.md#sizes), and so its tokens."""
    overlong: Literal["error", "drop", "truncate"] = "error"
    """What happens to a longer row: `error`, `drop` or `truncate`."""
    invalid: Literal["error", "drop"] = "error"
    """What happens to a row that cannot be used, such as one with an empty answer: `error` or `drop`."""
    chat: bool = False
    """Whether a plain prompt is the user's message, and a plain completion the assistant's."""
    system_prompt: str | None = None
    """Added to each conversation that has none. It implies `chat`."""
    chat_template: str | None = None
    """Jinja text, or the path of a file with it. By default it is the tokenizer's."""
    chat_template_kwargs: dict[str, Any] = {}
    """Passed to the chat template, such as `{enable_thinking: false}`."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_source(cls, given: Any) -> Any:
        return given if isinstance(given, Mapping | cls) else {"train": given}

    @pydantic.field_validator("train", "eval")
    @classmethod
    def _source(cls, given: Any) -> Any:
        return None if given is None else as_source(given)

    @pydantic.model_validator(mode="after")
    def _one_weight_each(self) -> Self:
        count = len(self.train) if isinstance(self.train, list | tuple) else 1
        if self.weights is not None and self.train is not None and len(self.weights) != count:
            raise ValueError(f"weights has {len(self.weights)} entries, but train has {count}")
        return self


class EvaluationSettings(StrictSettings):
    """[Evaluation](evaluation.md) on held-out rows. Beside these keys it takes those of `generation` that say how
    tokens are drawn: `max_new_tokens`, `min_new_tokens`, `temperature`, `top_k`, `top_p`, `stop` and
    `stop_token_ids`."""

    model_config = pydantic.ConfigDict(extra="allow")

    sets: dict[
        Annotated[str, Field(pattern=r"^[\w.-]+$")],
        Annotated[Any, BeforeValidator(lambda given: as_source(given))],
    ] = {}
    """Held-out rows by name, beside or instead of `data.eval`."""
    max_rows: PositiveInt | None = None
    """Only the first so many rows of each source are read."""
    samples_per_prompt: Annotated[int, Field(gt=0, le=2**16)] = 1
    """Responses to each prompt."""
    pass_at: Annotated[
        list[PositiveInt], BeforeValidator(lambda given: [given] if isinstance(given, int) else given)
    ] = []
    """Each k for which pass@k is estimated."""
    pass_on: str | None = None
    """What decides a pass: one of the rewards, or a number that one logs, such as verl's `acc`. By default it is the
    sum of the rewards."""
    pass_reward: float | None = None
    """A sample passes with this much or more. The default is 1. With several rewards, `pass_at` needs this key or
    `pass_on`."""

    @property
    def sampling(self) -> dict[str, Any]:
        """What replaces the keys of `generation`."""
        return {
            **(self.model_extra or {}),
            "samples_per_prompt": self.samples_per_prompt,
            "partial_rollouts": False,
        }

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        for key in self.model_extra or ():
            if key not in _SAMPLING_KEYS:
                raise ValueError(unknown_name("key", key, [*type(self).model_fields, *_SAMPLING_KEYS]))
        if max(self.pass_at, default=0) > self.samples_per_prompt:
            raise ValueError(
                f"pass@{max(self.pass_at)} needs as many samples_per_prompt, but that is {self.samples_per_prompt}"
            )
        return self


_SAMPLING_KEYS = (
    "max_new_tokens",
    "min_new_tokens",
    "temperature",
    "top_k",
    "top_p",
    "stop",
    "stop_token_ids",
)


def as_source(given: Any) -> Any:
    if isinstance(given := as_path(given), str | list | tuple):
        return given
    raise ValueError(f"give a path, a list of paths or a Hub name, not {given!r:.80}")
