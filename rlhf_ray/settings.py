"""The settings that a job file and the Python API share. `make reference` writes their docstrings to the manual."""

import difflib
import math
from collections.abc import Callable, Iterable, Mapping
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from .errors import JobError
from .util.episode_keys import checked_environment, checked_target, checked_tools, is_mcp_server

Fraction = Annotated[float, Field(ge=0, le=1)]
Dtype = Literal["auto", "float32", "bfloat16"]

HOST_TIMEOUT = 20.0  # seconds, by default; a link that is down for less costs only that time

# Limits, well above what jobs have. docs/limits.md lists them all.
MAX_STEP_SAMPLES, MAX_UPDATES, MAX_STALENESS = 2**22, 2**16, 64
BatchSize = Annotated[int, Field(gt=0, le=2**20)]
Steps = Annotated[int, Field(gt=0, le=10**9)]
Tokens = Annotated[int, Field(gt=0, le=2**24)]


class StrictSettings(pydantic.BaseModel):
    """Refuses an unknown key with the nearest known one."""

    model_config = pydantic.ConfigDict(frozen=True, allow_inf_nan=False, protected_namespaces=())

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if isinstance(given, Mapping) and cls.model_config.get("extra") != "allow":
            for key in given:
                if key not in cls.model_fields:
                    raise ValueError(unknown_name("key", key, cls.model_fields))
        return given

    def but(self, **changes: Any) -> Self:
        """Returns a copy with some keys changed. Raises JobError if a key or its value is wrong."""
        kept = {key: getattr(self, key) for key in self.model_fields_set}
        return parse_settings(type(self), kept | changes, "")


class LoraSettings(StrictSettings):
    """Low-rank adapters, as in PEFT."""

    rank: Annotated[int, Field(gt=0, le=2**16)]
    """The rank of each adapter."""
    alpha: PositiveFloat | None = None
    """An adapter's output is scaled by `alpha` over `rank`. By default it equals the rank."""
    targets: list[str] | None = None
    """The modules to adapt, such as `q_proj`. By default, every projection of attention and the FFN."""


class Model(StrictSettings):
    """A model's weights and, if it is trained, its AdamW optimizer. A bare string is short for `path`."""

    path: str | None = None
    """A folder or a Hub name. `critic` and `ref` take the actor's by default."""
    revision: str | None = None
    """For a Hub name: a branch, a tag or a commit. A run keeps the commit that it began with."""
    trust_remote_code: bool = False
    """Whether to run code that comes with the model."""
    stock: bool = False
    """Whether to run transformers' own forward pass even for a known family. It is data-parallel only."""
    lora: LoraSettings | None = None
    """Trains adapters instead of all the weights."""
    ema: Annotated[float, Field(ge=0, lt=1)] | None = None
    """For `ref` only. After each step, `ref = ema * ref + (1 - ema) * actor`."""
    balance_coef: NonNegativeFloat | None = None
    """The weight of the experts' load-balancing loss. By default it is as in transformers."""
    lr: NonNegativeFloat = 1e-5
    """The learning rate."""
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (0.9, 0.999)
    """Adam's decay rates."""
    eps: PositiveFloat = 1e-8
    """Adam's epsilon."""
    weight_decay: NonNegativeFloat = 0.0
    """It applies to matrices alone."""
    max_grad_norm: PositiveFloat | None = 1.0
    """Gradients are clipped to this norm. `null` turns clipping off."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """`constant`, `linear` or `cosine`."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the learning rate rises to `lr`."""
    decay_steps: PositiveInt | None = None
    """The step at which the schedule ends. By default it is the run's last."""
    min_lr_ratio: Fraction = 0.0
    """The share of `lr` at which the schedule ends."""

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


class Generation(StrictSettings):
    """How responses are drawn. Training scores them under the same distribution."""

    samples_per_prompt: Annotated[int, Field(gt=0, le=2**16)] = 1
    """Responses to each prompt. `grpo` draws 8 by default, and evaluation always draws one."""
    max_new_tokens: Tokens = 256
    """A response that reaches this length is cut, gets no EOS, and counts as truncated. In an episode it is
    the most tokens that are sampled, over all turns."""
    min_new_tokens: NonNegativeInt = 0
    """A response cannot stop before it has this many tokens."""
    temperature: NonNegativeFloat = 1.0
    """0 is greedy decoding."""
    top_k: NonNegativeInt = 0
    """Only this many of the likeliest tokens can be drawn. 0 turns it off."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Only the likeliest tokens that add up to this probability can be drawn."""
    stop_token_ids: list[NonNegativeInt] = []
    """Tokens that end a response, beside [those of the model and its chat template](data.md#where-a-turn-ends)."""
    skip_special_tokens: bool = True
    """Whether rewards and samples get a response without its special tokens. Turn it off if tags such as `<think>` are
    special. The token that ends a response is left out either way."""
    engine: Literal["auto", "builtin", "vllm"] = "auto"
    """`builtin`, `vllm`, or `auto`, which takes vLLM where it is installed and can run the job."""
    partial_rollouts: bool = False
    """Whether a step trains the groups that are complete, and [unfinished samples go on](long-tail.md#partial-rollouts)
    under the new weights. It needs `algorithm.max_staleness`."""
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    """`auto` is the weights' type. [`fp8`](long-tail.md#an-fp8-cache) takes half the memory of 16 bits, and needs
    vLLM."""
    tools: Annotated[list[Any], BeforeValidator(checked_tools)] = []
    """[Tools](agents.md#tools) that the model may call: functions, verl's classes and tool config, and MCP servers."""
    environment: Annotated[Any, BeforeValidator(checked_environment)] = None
    """An [environment](agents.md#environments), as `game.py:Game` or `{class: game.py:Game, kwargs: {...}}`."""
    agent: Annotated[
        Any, BeforeValidator(lambda given: given and checked_target(given, "agent.py:solve"))
    ] = None
    """[Your own agent](agents.md#your-own-agent): a function `solve(row, base_url, api_key, model)`."""
    max_turns: Annotated[int, Field(gt=0, le=4096)] = 16
    """The most turns that the model takes in an episode."""
    max_turn_tokens: Tokens | None = None
    """A turn that reaches this length is closed with untrained tokens, and the episode goes on."""
    max_observation_tokens: Tokens = 1024
    """A longer result of a tool or an environment's step loses its middle."""
    max_episode_tokens: Tokens | None = None
    """The most tokens after a row's prompt, sampled or not. By default it is `max_new_tokens`, and
    `max_observation_tokens` for each turn, counting at least 8."""
    timeout: PositiveFloat = 60.0
    """Seconds for one tool call or environment step, or for an agent between two requests."""
    concurrency: Annotated[int, Field(gt=0, le=2**20)] | None = None
    """The most tool calls, and the most environments or agents, at work at once. By default it is 256 for each node."""
    max_failure_rate: Fraction = 0.25
    """The share of episodes that may [fail](agents.md#faults) before the run stops. At 1 it never stops."""
    tool_format: Literal["auto", "hermes", "qwen3_coder", "glm", "llama3", "mistral"] = "auto"
    """How the model writes a call: `hermes`, `qwen3_coder`, `glm`, `llama3` or `mistral`. `auto` asks the chat
    template."""

    @property
    def has_episodes(self) -> bool:
        """Whether a sample has turns."""
        return bool(self.tools or self.reward_source)

    @property
    def reward_source(self) -> str | None:
        """What may give an episode a reward, beside the job's `rewards`."""
        return "environment" if self.environment else "agent" if self.agent else None

    def without_code(self) -> Self:
        """For processes that only pass episodes on, and may not be able to import what plays them."""
        tools = [tool if is_mcp_server(tool) else "elsewhere" for tool in self.tools]
        return self.model_copy(
            update={"tools": tools} | ({self.reward_source: "elsewhere"} if self.reward_source else {})
        )

    @property
    def episode_keys(self) -> str:
        """Those that are set, for a message."""
        return " or ".join(
            f"generation.{key}" for key in ("tools", "environment", "agent") if getattr(self, key)
        )

    @property
    def episode_tokens(self) -> int:
        """The most tokens after a row's prompt."""
        if not self.has_episodes:
            return self.max_new_tokens
        return (
            self.max_episode_tokens
            or self.max_new_tokens + max(8, self.max_turns) * self.max_observation_tokens
        )

    @pydantic.model_validator(mode="after")
    def _lengths(self) -> Self:
        if self.agent and (self.tools or self.environment):
            raise ValueError("an agent runs its own tools and environment, so give it without those keys")
        if self.min_new_tokens > self.max_new_tokens:
            raise ValueError(
                f"min_new_tokens ({self.min_new_tokens}) is more than max_new_tokens ({self.max_new_tokens})"
            )
        if self.kv_cache_dtype == "fp8" and self.engine == "builtin":
            raise ValueError("kv_cache_dtype is fp8, which only vLLM has, but engine is builtin")
        return self


class Reward(StrictSettings):
    """A reward has exactly one of `model`, `function` and `url`. In Python, a bare function will do."""

    model: str | None = None
    """A sequence classifier, as a folder or a Hub name."""
    function: str | Callable | None = None
    """A Python function, as `path/file.py:name` or `package.module:name`."""
    url: str | None = None
    """An endpoint that speaks OpenRLHF's protocol."""
    name: Annotated[str, Field(pattern=r"^\w+$")] | None = None
    """Its name in the metrics."""
    weight: float = 1.0
    """Its factor in the sum of rewards."""
    label: int | str | None = None
    """For a model: the class that is scored, by name or index. Of two classes, the second is the default."""
    revision: str | None = None
    """For a model: as under `models`."""
    trust_remote_code: bool | None = None
    """For a model: as under `models`."""
    stock: bool | None = None
    """For a model: as under `models`."""
    timeout: PositiveFloat | None = None
    """For a function or URL: seconds for one call. The default is 120."""
    chunk_size: PositiveInt | None = None
    """For a function or URL: the most samples in one call. By default a call gets a whole step."""
    max_failure_rate: Fraction | None = None
    """For a function or URL: the share of samples that may fail before the run stops. The default is 0.25, and at 1
    the run never stops."""
    processes: Annotated[int, Field(gt=0, le=1024)] | None = None
    """For a function: how many processes run it. The default is 1, or one for each core (at most 8) if it has a
    `chunk_size` or takes one sample."""
    kwargs: dict[str, Any] | None = None
    """For a function: further keyword arguments, the same in every call."""
    retries: NonNegativeInt | None = None
    """For a URL: further tries of a failed request. The default is 5."""
    api_key_env: str | None = None
    """For a URL: the environment variable whose value is sent as `Authorization: Bearer KEY`."""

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
        if misplaced := self.options.keys() - _REWARD_OPTIONS[kinds[0]]:
            raise ValueError(f"{min(misplaced)} does not apply to a {kinds[0]} reward")
        return self

    @property
    def options(self) -> dict[str, Any]:
        """The keys that are set and particular to a kind of reward."""
        keys = set().union(*_REWARD_OPTIONS.values())
        return {key: getattr(self, key) for key in keys if getattr(self, key) is not None}


_REWARD_OPTIONS = {
    "model": {"label", "revision", "trust_remote_code", "stock"},
    "function": {"timeout", "chunk_size", "max_failure_rate", "processes", "kwargs"},
    "url": {"timeout", "chunk_size", "max_failure_rate", "retries", "api_key_env"},
}


class DataSettings(StrictSettings):
    """The rows to train and evaluate on. A bare path, or a list of paths or rows, is short for `train`."""

    train: Any = None
    """A file, a glob, a folder or a Hub data set, or a list of them. Only planning can do without it."""
    eval: Any = None
    """Held-out rows, given in the same way."""
    shuffle: bool | None = None
    """Whether each epoch has a new seeded order. By default it does, unless nothing is trained."""
    columns: dict[str, str | None] = {}
    """Maps our column names to the file's, where its format is not recognised. With `null`, a column called
    `system`, `history` or `tools` stays out of the prompt."""
    max_prompt_tokens: PositiveInt | None = None
    """The longest prompt. By default it is whatever leaves room for the response."""
    max_tokens: PositiveInt | None = None
    """The longest sequence. By default it is what the models take."""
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
        if given is None or isinstance(given := _as_path(given), str | list | tuple):
            return given
        raise ValueError(f"give a path, a list of paths or a Hub name, not {given!r:.80}")


class WorkloadSettings(StrictSettings):
    """The lengths and times to plan for. If both lengths are given, planning reads no data."""

    prompt_tokens: Tokens | None = None
    """The mean length of a prompt. By default it is the data's."""
    new_tokens: Any = None
    """The lengths of responses: their mean, quantiles such as `{0.5: 465, 0.9: 1041, 0.99: 2711}`, or the folder of
    an earlier run. By default all have `max_new_tokens`, or they are the data's trained tokens."""
    group_correlation: Fraction | None = None
    """The correlation of those lengths within a prompt's group. By default it is the earlier run's, or 0."""
    reward_seconds: NonNegativeFloat = 0.0
    """What each function or URL reward takes for one step's samples."""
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
        given = _as_path(given)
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


def parse_settings(kind: Any, given: Any, where: str) -> Any:
    """Validates `given` as a `kind`. The error names the dotted key under `where`."""
    try:
        return pydantic.TypeAdapter(kind).validate_python(given)
    except pydantic.ValidationError as error:
        raise JobError(_explain(error, where)) from None


def unknown_name(what: str, name: object, known: Iterable[str]) -> str:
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
