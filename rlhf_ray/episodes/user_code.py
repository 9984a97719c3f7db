"""A job's tools, environment and agent, inside the process of one episode. It does one thing at a time."""

import asyncio
import inspect
import random
import sys
from collections.abc import Awaitable
from contextlib import suppress
from functools import cached_property
from types import MethodType
from typing import Any

import cloudpickle

from ..errors import JobError
from ..util.user_code import load_object
from . import environments
from .results import EnvironmentKind, EnvironmentStep, EpisodeInterface, ToolResult, UserCodeSpec, as_reward
from .tools import FunctionTool, VerlTool, load_tools


class UserCode:
    """The `LoadedCode` of episodes. It is made once, before the processes are forked."""

    # Hundreds of episodes could not each import the code. So it is to start its threads on first use.
    can_fork = True

    def __init__(self, spec: UserCodeSpec) -> None:
        self._max_turns, self._tools = spec.max_turns, list(load_tools(list(spec.tools)))
        self._agent = _loaded(spec.agent)
        self._factory: Any = _loaded(spec.environment["class"]) if spec.environment else None
        self._kwargs = spec.environment["kwargs"] if spec.environment else {}
        self._environment: Any = None
        self._begun_calls: list[tuple[Awaitable[ToolResult], dict[str, Any]]] = []  # and their arguments
        if spec.environment and ".py:" in str(
            spec.environment["class"]
        ):  # rewards get copies, in another process
            with suppress(KeyError, ValueError):
                cloudpickle.register_pickle_by_value(sys.modules[self._factory.__module__])
        _preload_openai()

    def describe_interface(self) -> EpisodeInterface:
        schemas = [tool.schema() for tool in self._tools]
        owners: list[str | int] = ["process"] * len(schemas)
        kind, rewarding = None, self._agent is not None
        if self._agent is not None:
            _check_call(self._agent, "agent", "as solve(row, base_url, api_key, model)", {}, "", "", "")
        if self._factory is not None:
            found = self._environment_class()
            kind = environments.recognise(found)
            rewarding = kind != "trl" or hasattr(found, "get_reward")
            for name in environments.tool_names(found) if kind == "trl" else ():
                method = getattr(found, name)
                if not isinstance(inspect.getattr_static(found, name), staticmethod):
                    method = MethodType(method, self)  # so that its schema has no `self`
                schemas.append(FunctionTool(method).schema())
                owners.append("environment")
        names = [schema["function"]["name"] for schema in schemas]
        return EpisodeInterface(
            schemas,
            owners=dict(zip(names, owners, strict=True)),
            environment=kind,
            rewarding=rewarding,
            has_verl_tools=any(tool.is_for_verl for tool in self._tools),
        )

    def call_tool(
        self, number: int, arguments: dict[str, Any], row: dict[str, Any], seed: int
    ) -> ToolResult | None:
        """None if it is async. Then `finish_calls` gives its result."""
        _seed(seed)
        return self._begin_call(self._tools[number], arguments, row)

    def call_method(self, name: str, arguments: dict[str, Any]) -> ToolResult | None:
        """As `call_tool`, for a tool of TRL's environment."""
        return self._begin_call(FunctionTool(getattr(self._environment.instance, name)), arguments, {})

    def finish_calls(self) -> list[ToolResult]:
        """Runs the async calls that have been begun, side by side."""
        begun = self._begun_calls
        self._begun_calls = []

        async def finish_call(call: Awaitable[ToolResult], arguments: dict[str, Any]) -> ToolResult:
            try:
                return await call
            except Exception as error:
                return ToolResult.of_error(error, arguments)

        async def finish_all() -> list[ToolResult]:
            return await asyncio.gather(*(finish_call(*each) for each in begun))

        return self._wait(finish_all())

    def reset_environment(
        self,
        kind: EnvironmentKind,
        row: dict[str, Any],
        messages: list,
        prompt_text: str,
        label: Any,
        seed: int,
    ) -> EnvironmentStep:
        _seed(seed)
        instance = environments.make_instance(self._factory, self._kwargs, row, self._max_turns)
        self._environment = environments.ADAPTERS[kind](instance, row, self._wait)
        return self._environment.reset(messages, prompt_text, label, seed)

    def step_environment(self, text: str) -> EnvironmentStep:
        return self._environment.step(text)

    def collect_result(self, copied: bool) -> tuple[float | None, bytes]:
        return self._environment.result(copied)

    def close_environment(self) -> None:
        if self._environment:
            environments.close_instance(self._environment.instance, self._wait)

    def run_agent(
        self, row: dict[str, Any], base_url: str, api_key: str, model: str, seed: int
    ) -> float | None:
        _seed(seed)
        return as_reward(self._wait(self._agent(row, base_url, api_key, model)))

    def _begin_call(
        self, tool: FunctionTool | VerlTool, arguments: dict[str, Any], row: dict[str, Any]
    ) -> ToolResult | None:
        try:
            result = tool.call(arguments, row)
        except Exception as error:
            return ToolResult.of_error(error, arguments)
        if isinstance(result, ToolResult):
            return result
        self._begun_calls.append((result, arguments))
        return None

    def _environment_class(self) -> type:
        """A function that makes environments, or an executor that holds their class, has to be called to tell."""
        factory = self._factory
        if not callable(factory):
            raise JobError(
                f"the environment is {factory!r:.80}. Give its class, so that each episode has its own."
            )
        offered = environments.accepted(factory, {"extras": {}, "env_config": {}})
        _check_call(factory, "environment", f"with the kwargs {self._kwargs}", **offered | self._kwargs)
        if inspect.isclass(factory) and (hasattr(factory, "step") or not hasattr(factory, "execute")):
            return factory
        instance = environments.make_instance(factory, self._kwargs, {}, self._max_turns)
        environments.close_instance(instance, self._wait)
        return type(instance)

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """One for all calls, since async clients bind themselves to it."""
        return asyncio.new_event_loop()

    def _wait(self, returned: Any) -> Any:
        return self._loop.run_until_complete(returned) if inspect.isawaitable(returned) else returned


def _loaded(target: Any) -> Any:
    return load_object(target, by_value=False) if isinstance(target, str) else target


def _preload_openai() -> None:
    """Its client imports most of its code on first use, which each episode would do again. This connects nowhere."""
    if "openai" in sys.modules:
        with suppress(Exception), sys.modules["openai"].OpenAI(api_key="unused") as client:
            _ = client.responses, client.chat.completions


def _check_call(function: Any, what: str, how: str, /, *args: Any, **kwargs: Any) -> None:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise JobError(f"the {what} cannot be called {how}: {error}.") from None


def _seed(seed: int) -> None:
    """So that code which draws from the global generators does the same under any plan."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)
