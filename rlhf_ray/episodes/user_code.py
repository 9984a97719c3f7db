"""A job's tools, environment and agent, inside the process of one episode.

Invariants:

- It does one thing at a time, and all async code runs on one event loop.
- The global random generators are seeded from the episode's identity, so code that draws does the same under any plan.
"""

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
from . import environment_classes, environments
from .results import EnvironmentKind, EnvironmentStep, EpisodeInterface, ToolResult, UserCodeSpec, as_reward
from .tool_loading import load_tools
from .tools import FunctionTool, VerlTool


class UserCode:
    """The `LoadedCode` of episodes. It is made once, before the processes are forked."""

    # Hundreds of episodes could not each import the code. So it is to start its threads on first use.
    can_fork = True

    def __init__(self, spec: UserCodeSpec) -> None:
        self._max_turns = spec.max_turns
        self._tools = list(load_tools(list(spec.tools)))
        self._agent = _load_target(spec.agent)
        self._factory: Any = None
        self._factory_kwargs: dict[str, Any] = {}
        if spec.environment:
            self._factory = _load_target(spec.environment["class"])
            self._factory_kwargs = spec.environment["kwargs"]
            if ".py:" in str(spec.environment["class"]):
                # Rewards get copies in another process, which cannot import the file.
                with suppress(KeyError, ValueError):
                    cloudpickle.register_pickle_by_value(sys.modules[self._factory.__module__])
        self._environment: Any = None
        # The async calls that have not run yet, with their arguments.
        self._begun_calls: list[tuple[Awaitable[ToolResult], dict[str, Any]]] = []
        _preload_openai()

    def describe_interface(self) -> EpisodeInterface:
        """Raises JobError if the code cannot be called as an episode would call it."""
        schemas = [tool.schema() for tool in self._tools]
        owners: list[str | int] = ["process"] * len(schemas)
        kind = None
        rewarding = self._agent is not None
        if self._agent is not None:
            how = "as solve(row, base_url, api_key, model)"
            _check_call(self._agent, "agent", how, args=({}, "", "", ""), kwargs={})
        if self._factory is not None:
            environment_class = self._find_environment_class()
            kind = environment_classes.recognise_kind(environment_class)
            rewarding = kind != "trl" or hasattr(environment_class, "get_reward")
            if kind == "trl":
                method_schemas = self._describe_methods(environment_class)
                schemas += method_schemas
                owners += ["environment"] * len(method_schemas)
        names = [schema["function"]["name"] for schema in schemas]
        return EpisodeInterface(
            schemas=schemas,
            owners=dict(zip(names, owners, strict=True)),
            environment=kind,
            rewarding=rewarding,
            has_verl_tools=any(tool.is_for_verl for tool in self._tools),
        )

    def call_tool(
        self, number: int, arguments: dict[str, Any], row: dict[str, Any], seed: int
    ) -> ToolResult | None:
        """The result of the tool with this number. None if it is async: then `finish_calls` gives its result."""
        _seed_generators(seed)
        return self._begin_call(self._tools[number], arguments, row)

    def call_method(self, name: str, arguments: dict[str, Any]) -> ToolResult | None:
        """As `call_tool`, for a tool of TRL's environment."""
        tool = FunctionTool(getattr(self._environment.instance, name))
        return self._begin_call(tool, arguments, row={})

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

        return self._resolve(finish_all())

    def reset_environment(
        self,
        kind: EnvironmentKind,
        row: dict[str, Any],
        messages: list,
        prompt_text: str,
        label: Any,
        seed: int,
    ) -> EnvironmentStep:
        _seed_generators(seed)
        instance = environment_classes.make_instance(
            self._factory, self._factory_kwargs, row, self._max_turns
        )
        self._environment = environments.ADAPTERS[kind](instance, row, self._resolve)
        return self._environment.reset(messages, prompt_text, label, seed)

    def step_environment(self, text: str) -> EnvironmentStep:
        return self._environment.step(text)

    def collect_result(self, copied: bool) -> tuple[float | None, bytes]:
        return self._environment.collect_result(copied)

    def close_environment(self) -> None:
        if self._environment:
            environment_classes.close_instance(self._environment.instance, self._resolve)

    def run_agent(
        self, row: dict[str, Any], base_url: str, api_key: str, model: str, seed: int
    ) -> float | None:
        _seed_generators(seed)
        return as_reward(self._resolve(self._agent(row, base_url, api_key, model)))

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

    def _describe_methods(self, environment_class: type) -> list[dict[str, Any]]:
        """The schemas of the tools of TRL's environment."""
        schemas = []
        for name in environment_classes.tool_names(environment_class):
            method = getattr(environment_class, name)
            if not isinstance(inspect.getattr_static(environment_class, name), staticmethod):
                # Bound to anything, so that its schema has no `self`.
                method = MethodType(method, self)
            schemas.append(FunctionTool(method).schema())
        return schemas

    def _find_environment_class(self) -> type:
        """A function that makes environments, or an executor that holds their class, has to be called to tell."""
        factory = self._factory
        if not callable(factory):
            raise JobError(
                f"the environment is {factory!r:.80}. Give its class, so that each episode has its own."
            )
        kwargs = self._factory_kwargs
        offered = environment_classes.accepted_arguments(factory, {"extras": {}, "env_config": {}})
        _check_call(factory, "environment", f"with the kwargs {kwargs}", args=(), kwargs=offered | kwargs)
        is_executor = hasattr(factory, "execute") and not hasattr(factory, "step")
        if inspect.isclass(factory) and not is_executor:
            return factory
        instance = environment_classes.make_instance(factory, kwargs, row={}, max_turns=self._max_turns)
        environment_classes.close_instance(instance, self._resolve)
        return type(instance)

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """One for all calls, since async clients bind themselves to it."""
        return asyncio.new_event_loop()

    def _resolve(self, returned: Any) -> Any:
        """The result of what may be a coroutine."""
        if inspect.isawaitable(returned):
            return self._loop.run_until_complete(returned)
        return returned


def _load_target(target: Any) -> Any:
    return load_object(target, by_value=False) if isinstance(target, str) else target


def _preload_openai() -> None:
    """Its client imports most of its code on first use, which each episode would do again. This connects nowhere."""
    if "openai" in sys.modules:
        with suppress(Exception), sys.modules["openai"].OpenAI(api_key="unused") as client:
            _ = client.responses, client.chat.completions


def _check_call(function: Any, what: str, how: str, *, args: tuple, kwargs: dict[str, Any]) -> None:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise JobError(f"the {what} cannot be called {how}: {error}.") from None


def _seed_generators(seed: int) -> None:
    random.seed(seed)
    numpy = sys.modules.get("numpy")
    if numpy is not None:
        numpy.random.seed(seed % 2**32)
