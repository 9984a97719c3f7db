"""The keys under `generation`."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from .base import Fraction, StrictSettings, Tokens, as_path
from .episode_keys import checked_environment, checked_target, checked_tools, is_mcp_server

StopTexts = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=256)]],
    Field(max_length=16),
    BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
]
ToolFormat = Literal[
    "auto",
    "hermes",
    "qwen3_coder",
    "glm",
    "llama3",
    "mistral",
    "gpt_oss",
    "deepseek",
    "deepseek_dsml",
    "gemma4",
    "olmo3",
    "phi4_mini",
    "lfm2",
    "muse",
    "inkling",
]

DRAFTER_WORDS = ("auto", "none", "suffix", "mtp")


def _drafter_name(given: Any) -> Any:
    """YAML reads `null` and `off` as other things than text."""
    if given is None or given is False:
        return "none"
    if isinstance(given, str) and given.lower() in DRAFTER_WORDS:
        return given.lower()
    return as_path(given)


class Generation(StrictSettings):
    """How responses are drawn. Training scores them under the same distribution."""

    samples_per_prompt: Annotated[int, Field(gt=0, le=2**16)] = 1
    """Responses to each prompt. `grpo` draws 8 by default."""
    max_new_tokens: Tokens = 256
    """A response that reaches this length is cut, gets no EOS, and counts as truncated. In an episode it is
    the most tokens that are sampled, over all turns."""
    max_total_tokens: Tokens | None = None
    """A response is also cut where it and its prompt have this many tokens, so a long prompt leaves it less room."""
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
    stop: StopTexts = []
    """Texts that end a response, or an episode's turn, once it has `min_new_tokens`. The token that completes one is
    kept, and trained."""
    skip_special_tokens: bool = True
    """Whether rewards and samples get a response without its special tokens. [Tags](agents.md#what-each-reader-gets)
    such as `<think>` stay, and the token that ends a response is left out, either way."""
    engine: Literal["auto", "builtin", "vllm"] = "auto"
    """`builtin`, `vllm`, or `auto`, which takes vLLM where it is installed and can run the job."""
    partial_rollouts: bool = False
    """Whether a step trains the groups that are complete, and [unfinished samples go on](rollouts.md#partial-rollouts)
    under the new weights. It needs `algorithm.max_staleness`."""
    weight_lag: NonNegativeInt = 0
    """With `partial_rollouts`: how many steps of `algorithm.max_staleness` the weights that generate
    [lag behind training](rollouts.md#a-lag), so that the two can overlap."""
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    """`auto` is the weights' type. [`fp8`](rollouts.md#an-fp8-cache) takes half the memory of 16 bits, and needs
    vLLM."""
    weight_dtype: Literal["auto", "fp8"] = "auto"
    """`auto` is the trainer's type. [`fp8`](rollouts.md#fp8-weights) generates with rounded weights, which changes the
    result, and needs vLLM."""
    drafter: Annotated[str, BeforeValidator(_drafter_name), Field(min_length=1)] = "auto"
    """What guesses tokens for [speculative decoding](speculation.md): `none`, `suffix`, `mtp` for the model's own
    head, or the path of a head or a small model. `auto` takes suffixes on the built-in engine, and nothing on vLLM."""
    routing_replay: bool = False
    """Whether training sends each sampled token through [the experts that drew it](models.md#routing-replay)."""
    tools: Annotated[list[Any], BeforeValidator(checked_tools)] = []
    """[Tools](agents.md#tools) that the model may call: functions, verl's classes and tool config, and MCP servers."""
    environment: Annotated[Any, BeforeValidator(checked_environment)] = None
    """An [environment](agents.md#environments): a class such as `game.py:Game`, a verifiers id, an OpenEnv URL, or
    several among which [rows choose](agents.md#rows-that-choose). With arguments, `{class: ..., kwargs: {...}}`."""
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
    images: bool = True
    """Whether the model is shown [the images that episodes bring](images.md#tools-environments-and-agents)."""
    max_episode_tokens: Tokens | None = None
    """The most tokens after a row's prompt, sampled or not. By default it is `max_new_tokens`, and
    `max_observation_tokens` for each turn, counting at least 8."""
    timeout: PositiveFloat = 60.0
    """Seconds for one tool call or environment step, or for an agent between two requests."""
    concurrency: Annotated[int, Field(gt=0, le=2**20)] | None = None
    """The most episodes that are under way, and the most tool calls at work. By default it is 256 for each node, and
    1,024 episodes if they have only Python tools or MCP servers over HTTP."""
    max_paused_episodes: NonNegativeInt = 16384
    """The most episodes that `partial_rollouts` leave paused, each with its processes. Others run to their end."""
    max_failure_rate: Fraction = 0.25
    """The share of episodes that may [fail](agents.md#faults) before the run stops. At 1 it never stops."""
    tool_format: ToolFormat = "auto"
    """[How the model writes a call](agents.md#which-models-can-call-tools), such as `hermes` or `gpt_oss`. `auto` asks
    the chat template."""

    _domains: dict[str, "Generation"] = pydantic.PrivateAttr(default_factory=dict)
    _trained: tuple[str, ...] = pydantic.PrivateAttr(default=())

    def with_domains(self, domains: Mapping[str, "Generation"], trained: Collection[str]) -> Self:
        """The settings of a call that draws all these domains' samples. Its limit is the widest that is `trained`."""
        widest = {"max_new_tokens": max(domains[name].max_new_tokens for name in trained or domains)}
        joined = self.model_copy(update=widest)
        joined._domains = dict(domains)  # noqa: SLF001
        joined._trained = tuple(trained)  # noqa: SLF001
        return joined

    @property
    def trained_domains(self) -> list["Generation"]:
        """The settings of each domain that is not only evaluated."""
        return [self._domains[name] for name in self._trained] or [self]

    @property
    def by_domain(self) -> dict[str, "Generation"]:
        """The settings of each domain. A job without domains has one, whose name is empty."""
        return self._domains or {"": self}

    def of_domain(self, name: str) -> "Generation":
        return self._domains[name] if self._domains else self

    def but(self, **changes: Any) -> Self:
        """Returns a copy with some keys changed, in each domain too. Raises JobError if a key or value is wrong."""
        changed = super().but(**changes)
        if not self._domains:
            return changed
        return changed.with_domains(
            {name: each.but(**changes) for name, each in self._domains.items()}, self._trained
        )

    @property
    def fp8_keys(self) -> list[str]:
        """Those that make the sampler round to 8 bits, and so differ from the trainer."""
        return [key for key in ("kv_cache_dtype", "weight_dtype") if getattr(self, key) == "fp8"]

    @property
    def has_episodes(self) -> bool:
        """Whether a sample has turns, in any domain."""
        return any(each.tools or each.reward_source for each in self.by_domain.values())

    @property
    def reward_source(self) -> str | None:
        """What may give an episode a reward beside the job's `rewards`, in the first domain that has such a thing."""
        for each in self.by_domain.values():
            if each.environment or each.agent:
                return "environment" if each.environment else "agent"
        return None

    def without_code(self) -> Self:
        """For processes that only pass episodes on, and may not be able to import what plays them."""
        changes: dict[str, Any] = {key: "elsewhere" for key in ("environment", "agent") if getattr(self, key)}
        changes["tools"] = [tool if is_mcp_server(tool) else "elsewhere" for tool in self.tools]
        bare = self.model_copy(update=changes)
        if not self._domains:
            return bare
        return bare.with_domains(
            {name: each.without_code() for name, each in self._domains.items()}, self._trained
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
        if self._domains:
            return max(each.episode_tokens for each in self._domains.values())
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
        for key in self.fp8_keys:
            if self.engine == "builtin":
                raise ValueError(f"{key} is fp8, which only vLLM has, but engine is builtin")
        return self
