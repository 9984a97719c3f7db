"""The settings that a job file and the Python API share."""

import difflib
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from .errors import JobError

Fraction = Annotated[float, Field(ge=0, le=1)]


class Settings(pydantic.BaseModel):
    """Refuses an unknown key with the nearest known one."""

    model_config = pydantic.ConfigDict(frozen=True, allow_inf_nan=False, protected_namespaces=())

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if isinstance(given, Mapping) and cls.model_config.get("extra") != "allow":
            for key in given:
                if key not in cls.model_fields:
                    raise ValueError(unknown("key", key, cls.model_fields))
        return given

    def but(self, **changes: Any) -> Self:
        """A validated copy with some keys changed."""
        kept = {key: getattr(self, key) for key in self.model_fields_set}
        return parse(type(self), kept | changes, "")


class Lora(Settings):
    rank: PositiveInt
    alpha: PositiveFloat | None = None  # the rank by default
    targets: list[str] | None = None  # every projection by default


class Model(Settings):
    """A model's weights and, where it is trained, its optimizer. A bare string is its path."""

    path: str | None = None
    trust_remote_code: bool = False
    stock: bool = False  # run the forward pass of transformers, data-parallel only, even in a known family
    lora: Lora | None = None
    ema: Annotated[float, Field(ge=0, lt=1)] | None = None  # ref = ema * ref + (1 - ema) * actor, each step
    balance_coef: NonNegativeFloat | None = None  # of the load-balancing loss of experts
    lr: NonNegativeFloat = 1e-5
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (0.9, 0.999)
    eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.0
    max_grad_norm: PositiveFloat | None = 1.0
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: NonNegativeInt = 0
    decay_steps: PositiveInt | None = None  # where the schedule ends; a job's length by default
    min_lr_ratio: Fraction = 0.0

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_path(cls, given: Any) -> Any:
        if isinstance(given, Mapping):
            return {key: _as_path(value) for key, value in given.items()}
        return given if isinstance(given, cls) else {"path": _as_path(given)}

    def lr_at(self, step: int, steps: int | None) -> float:
        """The learning rate of a step, counted from 1, in a run of `steps`."""
        if step <= self.warmup_steps:
            return self.lr * step / self.warmup_steps
        end = self.decay_steps or steps
        if self.schedule == "constant" or end is None:
            return self.lr
        progress = min(1.0, (step - 1 - self.warmup_steps) / max(1, end - self.warmup_steps))
        left = 1 - progress if self.schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
        return self.lr * (self.min_lr_ratio + (1 - self.min_lr_ratio) * left)


class Generation(Settings):
    samples_per_prompt: PositiveInt = 1
    max_new_tokens: PositiveInt = 256
    min_new_tokens: NonNegativeInt = 0
    temperature: NonNegativeFloat = 1.0  # 0 is greedy
    top_k: NonNegativeInt = 0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    stop_token_ids: list[NonNegativeInt] = []  # beside the model's own
    engine: Literal["auto", "builtin", "vllm"] = "auto"

    @pydantic.model_validator(mode="after")
    def _lengths(self) -> Self:
        if self.min_new_tokens > self.max_new_tokens:
            raise ValueError(
                f"min_new_tokens ({self.min_new_tokens}) is more than max_new_tokens ({self.max_new_tokens})"
            )
        return self


class Reward(Settings):
    """One of `model`, `function` and `url`. A bare callable is a function."""

    model: str | None = None
    function: str | Callable | None = None
    url: str | None = None
    name: Annotated[str, Field(pattern=r"^\w+$")] | None = None
    weight: float = 1.0
    label: int | str | None = None
    trust_remote_code: bool | None = None
    stock: bool | None = None
    timeout: PositiveFloat | None = None
    chunk_size: PositiveInt | None = None
    max_failure_rate: Fraction | None = None
    processes: PositiveInt | None = None
    kwargs: dict[str, Any] | None = None
    retries: NonNegativeInt | None = None
    api_key_env: str | None = None  # the environment variable that holds the server's key

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_function(cls, given: Any) -> Any:
        if isinstance(given, Mapping) and given.get("model") is not None:
            return {**given, "model": _as_path(given["model"])}
        return {"function": given} if callable(given) else given

    @pydantic.model_validator(mode="after")
    def _one_kind(self) -> Self:
        kinds = [kind for kind in _REWARD_OPTIONS if getattr(self, kind) is not None]
        if len(kinds) != 1:
            raise ValueError(f"a reward takes exactly one of model, function and url, and this has {kinds}")
        for key in self.options.keys() - _REWARD_OPTIONS[kinds[0]]:
            raise ValueError(f"{key} does not apply to a {kinds[0]} reward")
        return self

    @property
    def options(self) -> dict[str, Any]:
        """The keys that are set and particular to a kind of reward."""
        keys = set().union(*_REWARD_OPTIONS.values())
        return {key: getattr(self, key) for key in keys if getattr(self, key) is not None}


_REWARD_OPTIONS = {
    "model": {"label", "trust_remote_code", "stock"},
    "function": {"timeout", "chunk_size", "max_failure_rate", "processes", "kwargs"},
    "url": {"timeout", "chunk_size", "max_failure_rate", "retries", "api_key_env"},
}


class Data(Settings):
    """A bare path, or a list of paths or rows, is `train`."""

    train: Any = None
    eval: Any = None
    shuffle: bool | None = None  # by default, where a model is trained
    columns: dict[str, str] = {}
    max_prompt_tokens: PositiveInt | None = None  # by default, what leaves room for the response
    max_tokens: PositiveInt | None = None  # by default, what the models take
    overlong: Literal["error", "drop", "truncate"] = "error"
    chat: bool = False
    system_prompt: str | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = {}

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_source(cls, given: Any) -> Any:
        return given if isinstance(given, Mapping | cls) else {"train": given}

    @pydantic.field_validator("train", "eval")
    @classmethod
    def _source(cls, given: Any) -> Any:
        if given is None or isinstance(given := _as_path(given), str | list | tuple):
            return given
        raise ValueError(f"give a path, a list of paths or a Hub name, not {given!r:.80}")


class Workload(Settings):
    """What to plan for. With both mean lengths, planning reads no data."""

    prompt_tokens: PositiveInt | None = None  # by default, the data's
    new_tokens: PositiveInt | None = (
        None  # by default generation.max_new_tokens, or the data's trained tokens
    )
    reward_seconds: NonNegativeFloat = 0.0  # that each function or URL reward takes for a step's samples


def parse(kind: Any, given: Any, where: str) -> Any:
    """Validates `given` as a `kind`. The error names the dotted key under `where`."""
    try:
        return pydantic.TypeAdapter(kind).validate_python(given)
    except pydantic.ValidationError as error:
        raise JobError(_explain(error, where)) from None


def unknown(what: str, name: object, known: Iterable[str]) -> str:
    known = list(known)
    nearest = difflib.get_close_matches(str(name), known, n=1, cutoff=0.5)
    advice = f"Did you mean {nearest[0]!r}?" if nearest else f"Known: {', '.join(known) or 'none'}."
    return f"unknown {what} {name!r}. {advice}"


def _as_path(given: Any) -> Any:
    return given.__fspath__() if hasattr(given, "__fspath__") else given


def _explain(error: pydantic.ValidationError, where: str) -> str:
    first = error.errors()[0]
    # A union adds the member that it tried to the location.
    parts = [str(part) for part in first["loc"] if not _is_type_name(str(part))]
    key = ".".join([where, *parts]).strip(".")
    if first["type"] == "missing":
        return f"{key} is required."
    message = first["msg"].removeprefix("Value error, ")
    if first["type"] != "value_error":
        message = f"{message[0].lower()}{message[1:]}, but it is {first['input']!r:.80}."
    return f"{key}: {message}" if key else message


def _is_type_name(part: str) -> bool:
    return "[" in part or part in ("str", "int", "float", "bool", "callable", "constrained-int")
