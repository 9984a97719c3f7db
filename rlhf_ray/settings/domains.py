"""The keys under `domains`, and how they are laid over the job's own sections."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, Self, TypeVar

import pydantic
from pydantic import Field

from ..errors import JobError
from .base import StrictSettings, parse_settings, unknown_name
from .data import DataSettings, as_source
from .generation import Generation
from .rewards import Reward
from .workload import WorkloadSettings

MAX_DOMAINS = 256
# The domain of `data.eval` and `evaluation.sets`, in a job with domains. It has the job's own settings.
OTHER_SETS = "other"

# One engine draws all domains' samples from one distribution, and one pass scores them under it.
_OWN_KEYS: dict[str, tuple[type[StrictSettings], tuple[str, ...]]] = {
    "generation": (
        Generation,
        (
            "max_new_tokens",
            "stop",
            "tools",
            "environment",
            "agent",
            "max_turns",
            "max_turn_tokens",
            "max_observation_tokens",
            "max_episode_tokens",
            "timeout",
            "concurrency",
            "max_failure_rate",
        ),
    ),
    "data": (
        DataSettings,
        (
            "max_rows",
            "columns",
            "max_prompt_tokens",
            "overlong",
            "invalid",
            "chat",
            "system_prompt",
            "chat_template_kwargs",
        ),
    ),
    "workload": (
        WorkloadSettings,
        (
            "prompt_tokens",
            "image_tokens",
            "images_per_prompt",
            "new_tokens",
            "group_correlation",
            "turns",
            "observation_tokens",
            "tool_seconds",
        ),
    ),
}
_PREFIX = re.compile(r"domains\.[^.]+(\.|$)")

Section = TypeVar("Section", bound=StrictSettings)


class Domain(StrictSettings):
    """One [domain](domains.md) of a job that mixes several. A bare path is short for `train`."""

    train: Any = None
    """Its rows, as `data.train` takes them. An environment that brings its own needs none."""
    eval: Any = None
    """Its held-out rows, which are evaluated as a set with the domain's name."""
    weight: Annotated[float, Field(ge=0, le=1e9)] = 1.0
    """Its share of the rows that are drawn is this over the sum of all weights. At 0 it is only evaluated."""
    generation: dict[str, Any] = {}
    """In place of the job's own: `tools`, `environment`, `agent`, `max_new_tokens`, `stop`, `max_turns`,
    `max_turn_tokens`, `max_observation_tokens`, `max_episode_tokens`, `timeout`, `concurrency` and
    `max_failure_rate`."""
    rewards: list[Reward] | None = None
    """In place of the job's own. With `[]` it has only the reward of its environment or agent."""
    data: dict[str, Any] = {}
    """In place of the job's own: `max_rows`, `columns`, `max_prompt_tokens`, `overlong`, `invalid`, `chat`,
    `system_prompt` and `chat_template_kwargs`."""
    workload: dict[str, Any] = {}
    """In place of the job's own: `prompt_tokens`, `new_tokens`, `group_correlation`, `turns`, `observation_tokens` and
    `tool_seconds`."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_source(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given if isinstance(given, cls) else {"train": given}
        for key in given:
            if key in ("ratio", "share", "probability"):
                raise ValueError(f"unknown key {key!r}. Did you mean 'weight'?")
            for section, (_, own_keys) in _OWN_KEYS.items():
                if key in own_keys:
                    raise ValueError(f"{key} goes under its `{section}`, as in {section}: {{{key}: ...}}")
        return given

    @pydantic.field_validator("train", "eval")
    @classmethod
    def _source(cls, given: Any) -> Any:
        return None if given is None else as_source(given)

    @pydantic.field_validator("generation", "data", "workload")
    @classmethod
    def _own_keys(cls, given: dict[str, Any], info: pydantic.ValidationInfo) -> dict[str, Any]:
        section = str(info.field_name)
        kind, own_keys = _OWN_KEYS[section]
        for key in given:
            if key in ("train", "eval"):
                raise ValueError(f"{key} goes beside `{section}`, as a key of the domain itself")
            if key not in kind.model_fields:
                raise ValueError(unknown_name("key", key, own_keys))
            if key not in own_keys:
                raise ValueError(
                    f"{key} is the same in all domains, so set it in the job's own `{section}`. A domain may set "
                    f"{', '.join(own_keys)}."
                )
        try:
            parsed = parse_settings(kind, given, "")
        except JobError as error:
            raise ValueError(str(error)) from None
        return {key: getattr(parsed, key) for key in given}

    @pydantic.model_validator(mode="after")
    def _has_a_use(self) -> Self:
        if not self.weight and self.train is not None and self.eval is None:
            raise ValueError("its weight is 0 and it has no `eval`, so none of its rows would be used")
        return self


def _checked_names(given: Any) -> Any:
    if not isinstance(given, Mapping):
        return given
    if len(given) > MAX_DOMAINS:
        raise ValueError(f"there are {len(given):,}, over the limit of {MAX_DOMAINS}")
    for name in given:
        if not isinstance(name, str) or not re.fullmatch(r"[\w-]{1,64}", name):
            raise ValueError(
                f"a domain's name is a text of letters, digits, _ and -, but one is {name!r:.80}"
            )
    return given


Domains = Annotated[dict[str, Domain], pydantic.BeforeValidator(_checked_names)]


def generation_of_domains(generation: Generation, domains: Mapping[str, Domain]) -> Generation:
    """The job's `generation`, which now knows that of each domain."""
    by_domain = {}
    for name, domain in domains.items():
        by_domain[name] = laid_over(generation, domain.generation, f"domains.{name}.generation")
    return generation.with_domains(
        by_domain, trained=[name for name, domain in domains.items() if domain.weight]
    )


def rewards_of_domains(rewards: Sequence[Reward], domains: Mapping[str, Domain]) -> list[Reward]:
    """All rewards in one list, each with the domains that it scores. One that several domains have runs once."""
    configs: list[Reward] = []
    scored: list[list[str]] = []
    # Those that are only evaluated come last, so that they change the name of no node that training has.
    for name, domain in sorted(domains.items(), key=lambda item: not item[1].weight):
        for config in rewards if domain.rewards is None else domain.rewards:
            alike = (place for place, known in enumerate(configs) if known == config)
            place = next((place for place in alike if name not in scored[place]), len(configs))
            if place == len(configs):
                configs.append(config)
                scored.append([])
            scored[place].append(name)
    return [config.for_domains(names) for config, names in zip(configs, scored, strict=True)]


def laid_over(section: Section, changes: Mapping[str, Any], where: str) -> Section:
    """A job's section with a domain's keys. Raises JobError if they do not go together."""
    try:
        return section.but(**changes)
    except JobError as error:
        raise JobError(f"{where}, over the job's own: {error}") from None


@contextmanager
def naming_domain(name: str) -> Iterator[None]:
    """A JobError from the block says of which domain it speaks, if the job has domains."""
    try:
        yield
    except JobError as error:
        if not name or str(error).startswith(f"domains.{name}"):
            raise
        raise JobError(f"domains.{name}: {error}") from None


def as_job_key(key: str) -> str:
    """The job's own dotted key for which a domain's stands, as `data.train` for `domains.maths.train`."""
    prefix = _PREFIX.match(key)
    if not prefix:
        return key
    inner = key[prefix.end() :]
    if inner.partition(".")[0] in ("generation", "rewards", "data", "workload"):
        return inner
    return f"data.{inner}".rstrip(".")
