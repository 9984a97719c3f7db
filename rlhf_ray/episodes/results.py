"""What user code is told, and what comes back from it. Plain data, which crosses between processes."""

import json
import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, Literal, NamedTuple

from ..images.files import ImageFile
from ..util.outages import is_outage_of_tool
from ..util.user_code import user_traceback
from .observed_images import content_with_images
from .tool_values import value_literal

EnvironmentKind = Literal["trl", "gymnasium", "skyrl", "openrlhf", "openenv", "verifiers", "taskset"]
WRITTEN_FOR: dict[EnvironmentKind, str] = {
    "trl": "TRL",
    "gymnasium": "Gymnasium or GEM",
    "skyrl": "SkyRL",
    "openrlhf": "OpenRLHF",
    "openenv": "OpenEnv",
    "verifiers": "verifiers",
    "taskset": "verifiers.v1",
}
# Of an observation, before it is tokenized.
MAX_CHARACTERS = 1_000_000


class UserCodeSpec(NamedTuple):
    """The job's keys of these names, as `settings` has checked them."""

    tools: Sequence[Any]  # without MCP servers
    environment: dict[str, Any] | None
    agent: Any
    max_turns: int
    timeout: float


class EpisodeInterface(NamedTuple):
    """What user code offers the model."""

    schemas: list[dict[str, Any]]
    owners: dict[str, str | int]  # by tool: "process", "environment", or the number of an MCP server
    environment: EnvironmentKind | None
    rewarding: bool  # whether its environment or agent can give a reward
    has_verl_tools: bool = False
    has_rows: bool = False  # whether its environment brings rows to train on
    has_eval_rows: bool = False
    loop_schemas: Sequence[dict[str, Any]] = ()  # of the tools that an environment's own loop shows and calls
    # Where each row names its environment in a `column`: what it then gets. The fields above sum these up.
    choices: Mapping[str, "EpisodeInterface"] = {}
    column: str = ""

    @property
    def has_own_loop(self) -> bool:
        """Whether its environment asks for the model's turns itself, as an agent does."""
        return self.environment in ("verifiers", "taskset")

    @property
    def kinds(self) -> list[EnvironmentKind]:
        """Of all its environments, each once."""
        found = [each.environment for each in (self, *self.choices.values())]
        return list(dict.fromkeys(filter(None, found)))


class ToolResult(NamedTuple):
    """What one call of a tool has given. The model reads its `text`."""

    text: str
    error: bool = False
    outage: str = ""  # the traceback, where it was no fault of the model's
    reward: float | None = None  # of a tool written for verl
    value: str = ""  # as a literal, what TRL's rewards get in the place of the text
    step: "EnvironmentStep | None" = None  # its reward and flags, where the call was a step of an environment
    wants_ray: bool = False  # then it is no result: the call is to be made again by `SharedTools`
    images: tuple[ImageFile, ...] = ()  # for each of which its text has a mark
    text_alone: str = ""  # for a model that reads no images, where the tool's author cannot know that

    @classmethod
    def of_value(cls, returned: Any) -> "ToolResult":
        """The result of a plain function, or of a method of TRL's environment."""
        if isinstance(returned, str):
            return cls(as_text(returned))
        if content := content_with_images(returned):
            return cls(as_text(content.text), images=content.images)
        shown = returned
        if isinstance(returned, list) and returned and all(map(_is_text_part, returned)):
            shown = "".join(part["text"] for part in returned)
        return cls(as_text(shown), value=value_literal(returned, MAX_CHARACTERS))

    @classmethod
    def of_error(cls, error: Exception, arguments: dict[str, Any]) -> "ToolResult":
        """The result of a call that has raised."""
        return cls(
            as_text(f"Error: {type(error).__name__}: {error}"),
            error=True,
            outage=user_traceback(error) if is_outage_of_tool(error, arguments) else "",
            value=value_literal({"error": str(error)}, MAX_CHARACTERS),
        )

    @classmethod
    def of_problem(cls, problem: str) -> "ToolResult":
        """The result of a call that is malformed, or names no tool."""
        return cls(f"Error: {problem}", value=value_literal({"error": problem}, MAX_CHARACTERS))


class EnvironmentStep(NamedTuple):
    """What a reset or a turn brings."""

    messages: list[dict[str, Any]]  # the observation; after a reset, the whole conversation
    reward: float | None = None
    done: bool = False
    truncated: bool = False
    raw: str | None = None  # OpenRLHF's environments write the chat template's markup themselves
    invalid: bool = False  # whether the turn was no action that the environment could take


class AgentResult(NamedTuple):
    """What an agent, or an environment's own loop, says of its episode."""

    reward: float | None
    metrics: Mapping[str, float] = {}
    truncated: bool = False  # by a limit of its own
    group_state: str = ""  # as JSON, what a rubric needs to score it with the rest of its group
    rubric_error: str = ""  # the traceback of a function of its rubric, which has counted as 0


class AgentAccess(NamedTuple):
    """Where one episode's turns are to be had."""

    base_url: str
    api_key: str
    model: str


def as_text(value: Any) -> str:
    """Valid Unicode of bounded length. A dict or a list becomes JSON."""
    if isinstance(value, dict | list):
        try:
            value = json.dumps(value, ensure_ascii=False, default=str)
        except (TypeError, ValueError):
            value = str(value)
    text = str(value)
    if len(text) > MAX_CHARACTERS:
        text = text[: MAX_CHARACTERS // 2] + text[-MAX_CHARACTERS // 2 :]
    return text.encode(errors="replace").decode()


def as_reward(value: Any) -> float | None:
    """Raises ValueError unless it is a finite number or None."""
    if value is None:
        return None
    if isinstance(value, str | bytes) or not hasattr(value, "__float__") or not math.isfinite(float(value)):
        raise ValueError(f"A reward must be a finite number or None, but it is {value!r:.80}.")
    return float(value)


def as_metrics(values: Mapping[str, Any] | None) -> dict[str, float]:
    """Those that are finite numbers."""
    metrics = {}
    for name, value in (values or {}).items():
        if isinstance(value, Real) and math.isfinite(value):
            metrics[str(name)] = float(value)
    return metrics


def _is_text_part(item: Any) -> bool:
    return isinstance(item, dict) and item.keys() == {"type", "text"} and item["type"] == "text"
