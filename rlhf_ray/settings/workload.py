"""The keys under `workload`."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Annotated, Any

import pydantic
from pydantic import Field, NonNegativeFloat

from .base import Fraction, StrictSettings, Tokens, as_path, parse_settings


class WorkloadSettings(StrictSettings):
    """The lengths and times to plan for. If both lengths are given, planning reads no data."""

    prompt_tokens: Tokens | None = None
    """The mean length of a prompt. By default it is the data's."""
    image_tokens: Tokens | None = None
    """With `prompt_tokens`: the tokens of one image, which count among those. By default there are no images, until
    the data has been read."""
    images_per_prompt: Annotated[float, Field(gt=0, le=256)] = 1.0
    """With `image_tokens`: the mean number of images in a prompt."""
    new_tokens: Any = None
    """The lengths of responses: their mean, quantiles such as `{0.5: 465, 0.9: 1041, 0.99: 2711}`, or the folder of
    an earlier run. By default all have `max_new_tokens`, or they are the data's trained tokens."""
    group_correlation: Fraction | None = None
    """The correlation of those lengths within a prompt's group. By default it is the earlier run's, or 0."""
    reward_seconds: NonNegativeFloat | None = None
    """What each function or URL reward takes for one step's samples. By default it is 2.5 ms of a core for each."""
    verdict_tokens: Tokens | None = None
    """The mean length of what a judge on the cluster writes. By default it is a quarter of its `max_tokens`."""
    tied_groups: Annotated[float, Field(ge=0, lt=1)] = 0.5
    """With dynamic sampling: the share of groups whose rewards are all equal."""
    draft_acceptance: Annotated[float, Field(ge=0, le=1)] | None = None
    """The chance that a [draft](speculation.md) is right if those before it are, until the run has measured it. By
    default it is 0.35 for suffixes, 0.7 for a small model and 0.75 for a head."""
    turns: Annotated[float, Field(ge=1, le=4096)] | None = None
    """The mean number of turns in an episode. By default it is the earlier run's, or 4."""
    observation_tokens: Annotated[float, Field(ge=0, le=2**24)] | None = None
    """The mean tokens between two turns. By default it is the earlier run's, or 128."""
    tool_seconds: Annotated[float, Field(ge=0, le=1e6)] | dict[float, float] = 0.0
    """The wait between two turns: its mean, or quantiles such as `{0.5: 0.16, 0.99: 2.7}`."""

    @pydantic.field_validator("tool_seconds", mode="before")
    @classmethod
    def _waits(cls, given: Any) -> Any:
        return (
            _quantiles(given, 1e-6, "{0.5: 0.16, 0.99: 2.7}", "seconds")
            if isinstance(given, Mapping)
            else given
        )

    @pydantic.field_validator("new_tokens")
    @classmethod
    def _lengths(cls, given: Any) -> int | dict[float, float] | str | None:
        given = as_path(given)
        if given is None or (isinstance(given, str) and not given.strip().isdigit()):
            return given
        if not isinstance(given, Mapping):
            return parse_settings(Tokens, given, "")
        return _quantiles(given, 1, "{0.5: 465, 0.9: 1041}", "tokens")


def _quantiles(given: Mapping, least: float, example: str, unit: str) -> dict[float, float]:
    kind = dict[Annotated[float, Field(gt=0, lt=1)], Annotated[float, Field(ge=least, le=2**24)]]
    quantiles = dict(sorted(parse_settings(kind, given, "").items()))
    if len(quantiles) < 2:
        raise ValueError(f"give two quantiles or more, such as {example}, or just the mean")
    for (low, less), (high, more) in pairwise(quantiles.items()):
        if more < less:
            raise ValueError(f"quantiles cannot fall, but {low} has {less:g} {unit} and {high} has {more:g}")
    return quantiles
