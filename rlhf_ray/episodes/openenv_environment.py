"""An OpenEnv server as an environment. Each episode has a session there, and each step may pay.

A server with MCP's tools offers the model those. For any other, each turn is an action.
"""

import json
import re
import time
import urllib.request
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

from ..data.example import Messages, Row
from ..data.templates.image_parts import IMAGE_MARK
from ..errors import JobError
from ..images.files import BadImage, inline_image, is_inline_text
from ..util.outages import ServerFull, ServiceOutage, reports_outage
from .environment_classes import check_call, unwrapped
from .environment_source import EnvironmentSource, Wait
from .environments import EnvironmentAdapter, first_step
from .mcp_content import attach_images
from .openenv_session import (
    ClientSession,
    InvalidAction,
    ServerStep,
    Session,
    SocketSession,
    action_class_of,
)
from .results import EnvironmentKind, EnvironmentStep, EpisodeInterface, ToolResult, as_reward, as_text
from .tools import Tool

TRAIN_SEEDS = 10_000
EVAL_SEEDS = 100
# So that no number of training rows reaches them.
_FIRST_EVAL_SEED = 10**9
# Of generation.timeout. Once all of that has passed, the wait would count against the model.
_SHARE_OF_TIMEOUT = 0.9
_TOOL_ACTIONS = ("Action", "CallToolAction", "ListToolsAction")
_FENCED = re.compile(r"```(?:json\b|\w*\n)(.*?)```", re.DOTALL)


class OpenEnvServer(EnvironmentSource):
    def __init__(self, target: Any, kwargs: dict[str, Any], timeout: float) -> None:
        """`target` is its URL or its client's class. `kwargs` are for the client, but for those under `reset`."""
        self._kwargs = dict(kwargs)
        self._reset_arguments = self._kwargs.pop("reset", None) or {}
        self._client_class = None if isinstance(target, str) else target
        self._seconds = _SHARE_OF_TIMEOUT * timeout
        url = target if isinstance(target, str) else kwargs.get("base_url")
        url = url or getattr(target, "keywords", {}).get("base_url")
        if not re.match(r"(http|ws)s?://", str(url)):
            raise JobError(
                "OpenEnv needs the URL of a running server, such as kwargs: {base_url: 'http://host:8000'}."
            )
        if self._client_class:
            check_call(target, "environment", f"with the kwargs {list(kwargs)}", args=(), kwargs=self._kwargs)
        elif self._kwargs.keys() - {"headers"}:
            raise JobError(
                f"the kwargs of an OpenEnv server are `reset` and `headers`, and not {list(kwargs)}."
            )
        self._url = re.sub("^ws", "http", str(url)).rstrip("/")
        self._action_schema = self._fetch_action_schema()
        self._has_tools = self._action_schema.get("title") in _TOOL_ACTIONS

    def describe(self, wait: Wait) -> EpisodeInterface:
        schemas = []
        owners: dict[str, str | int] = {}
        for tool in self._list_tools() if self._has_tools else []:
            described = {
                "name": tool["name"],
                "description": tool["description"],
                "parameters": tool["input_schema"],
            }
            schemas.append({"type": "function", "function": described})
            owners[tool["name"]] = "environment"
        return EpisodeInterface(schemas, owners, "openenv", rewarding=True, has_rows=True, has_eval_rows=True)

    def rows(self, held_out: bool, max_rows: int | None) -> list[Row]:
        if held_out:
            return [{"seed": _FIRST_EVAL_SEED + number} for number in range(max_rows or EVAL_SEEDS)]
        return [{"seed": number} for number in range(max_rows or TRAIN_SEEDS)]

    def open(self, row: Row, kind: EnvironmentKind, wait: Wait) -> EnvironmentAdapter:
        session = self._connect()
        arguments = self._reset_arguments | {
            key: row[key] for key in row if key != "prompt" and row[key] is not None
        }
        return _OpenEnvEpisode(session, arguments, wait, None if self._has_tools else self._action_schema)

    def _connect(self) -> Session:
        if self._client_class:
            return ClientSession(self._client_class(**self._kwargs), self._seconds)
        return SocketSession(self._url, self._kwargs.get("headers"), self._seconds)

    def _fetch_action_schema(self) -> dict[str, Any]:
        own = action_class_of(unwrapped(self._client_class) or object)
        request = urllib.request.Request(f"{self._url}/schema", headers=self._kwargs.get("headers") or {})
        try:
            with urllib.request.urlopen(request, timeout=self._seconds) as answer:
                served = json.load(answer)["action"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise JobError(f"no OpenEnv server answers at {self._url}/schema: {error}") from None
        return own.model_json_schema() if own else served

    def _list_tools(self) -> list[dict[str, Any]]:
        deadline = time.monotonic() + self._seconds
        while time.monotonic() < deadline:
            with suppress(ServerFull), closing(self._connect()) as session:
                return session.step({"type": "list_tools"}).observation["tools"]
            time.sleep(0.2)
        raise JobError(f"the OpenEnv server at {self._url} is full. Raise its max_concurrent_envs.")


class _OpenEnvEpisode(EnvironmentAdapter):
    """Its instance is a `Session`, and its row has the arguments of its reset."""

    def __init__(self, session: Session, row: Row, wait: Wait, action_schema: dict[str, Any] | None) -> None:
        """Without an `action_schema`, the model acts by calling tools."""
        super().__init__(session, row, wait)
        self._actions = None if action_schema is None else _ActionFormat(action_schema)
        self._is_done = False

    def reset(self, messages: Messages, prompt_text: str, label: Any, seed: int) -> EnvironmentStep:
        first = self.instance.reset(self.row | {"seed": seed})
        shown = _observation_message(first.observation)
        parts = [shown["content"], self._actions.instruction if self._actions else ""]
        return first_step(messages, [shown | {"content": "\n\n".join(filter(None, parts))}])

    def step(self, text: str) -> EnvironmentStep:
        if self._actions is None:
            return EnvironmentStep([], reward=0.0, done=True)
        try:
            step = self.instance.step(self._actions.read_action(text))
        except InvalidAction as error:
            return EnvironmentStep([{"role": "user", "content": as_text(f"Error: {error}")}], invalid=True)
        messages = [_observation_message(step.observation)]
        return EnvironmentStep(messages, reward=as_reward(step.reward) or 0.0, done=step.done)

    def tool(self, name: str) -> Tool:
        return _ServerTool(self, name)

    def call_tool(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        if self._is_done:
            return ToolResult("The episode has ended.")
        step: ServerStep = self.instance.step(
            {"type": "call_tool", "tool_name": name, "arguments": arguments}
        )
        self._is_done = step.done
        paid = EnvironmentStep([], reward=as_reward(step.reward), done=step.done)
        error = step.observation.get("error")
        if not isinstance(error, Mapping):
            return _tool_result(step.observation)._replace(step=paid)
        message = str(error.get("message"))
        if error.get("error_type") == "transport_error" or reports_outage(message):
            raise ServiceOutage(message)
        return ToolResult(as_text(f"Error: {message}"), error=True, step=paid)


@dataclass(frozen=True)
class _ServerTool:
    episode: _OpenEnvEpisode
    name: str

    def call(self, arguments: dict[str, Any], row: Mapping[str, Any]) -> ToolResult:
        return self.episode.call_tool(self.name, arguments)


class _ActionFormat:
    """How a turn becomes an action: as a JSON object, or as the value of the one field that an action needs."""

    def __init__(self, schema: dict[str, Any]) -> None:
        fields = {name: each for name, each in schema.get("properties", {}).items() if name != "metadata"}
        needed = schema.get("required") or list(fields)
        self._names = fields.keys()
        self._only_field = needed[0] if len(needed) == 1 else None
        self._takes_text = self._only_field is not None and fields.get(needed[0], {}).get("type") == "string"
        self.instruction = ""
        if not self._takes_text:
            shown = {key: schema[key] for key in ("required", "$defs") if key in schema} | {
                "properties": fields
            }
            self.instruction = f"Answer with one action, as a JSON object of this schema: {as_text(shown)}"

    def read_action(self, text: str) -> dict[str, Any]:
        """Raises InvalidAction if the turn has none."""
        answer = text.rpartition("</think>")[2].strip()
        fenced = _FENCED.findall(answer)
        value: Any = answer
        with suppress(ValueError, RecursionError):
            value = json.loads(fenced[-1] if fenced else answer)
        if isinstance(value, dict) and value.keys() & self._names:
            return value
        if self._only_field is None:
            raise InvalidAction(f"an action is a JSON object, with the keys {', '.join(self._names)}.")
        return {self._only_field: answer if self._takes_text else value}


def _observation_message(observation: dict[str, Any]) -> dict[str, Any]:
    """A field with an image in base64, such as a screenshot, comes first and as that image."""
    images = {}
    for name, value in observation.items():
        if isinstance(value, str) and is_inline_text(value):
            with suppress(BadImage):
                images[name] = inline_image(value)
    text = _observation_text({name: value for name, value in observation.items() if name not in images})
    if not images:
        return {"role": "user", "content": text}
    content = IMAGE_MARK * len(images) + text.replace(IMAGE_MARK, "")
    return {"role": "user", "content": content, "images": list(images.values())}


def _observation_text(observation: dict[str, Any]) -> str:
    """Its fields as JSON, or its only text as it is. Its `metadata` is private, unless it has nothing else."""
    shown = {name: value for name, value in observation.items() if value not in (None, "", [], {})}
    metadata = shown.pop("metadata", None)
    shown = shown or metadata or {}
    values = list(shown.values())
    if len(values) == 1 and isinstance(values[0], str):
        return as_text(values[0])
    return as_text(shown) if shown else ""


def _tool_result(observation: dict[str, Any]) -> ToolResult:
    result = observation.get("result")
    if isinstance(result, dict) and isinstance(result.get("content"), list):
        parts = [part.get("text") or f"({part.get('type')})" for part in result["content"]]
        return attach_images(ToolResult(as_text("\n".join(parts))), result["content"], parts)
    return ToolResult(_observation_text(observation) if result is None else as_text(result))
