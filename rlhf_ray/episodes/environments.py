"""Environments written for TRL, Gymnasium or GEM, SkyRL and OpenRLHF, recognised by their methods."""

import asyncio
import contextlib
import copy
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import cloudpickle

from ..errors import JobError
from .results import EnvironmentKind, EnvironmentStep, ToolResult, as_reward, as_text

MAX_COPIED_BYTES = 2**20  # of one attribute, in the copy that rewards get
_LIFECYCLE = ("reset", "get_reward", "close")


class EnvironmentAdapter:
    """One episode's instance. `wait` gives the result of what may be a coroutine."""

    def __init__(self, instance: Any, row: dict[str, Any], wait: Callable[[Any], Any]) -> None:
        self.instance, self.row, self.wait = instance, row, wait

    def reset(
        self, messages: list[dict[str, Any]], prompt_text: str, label: Any, seed: int
    ) -> EnvironmentStep:
        raise NotImplementedError

    def close(self) -> None:
        if callable(close := getattr(self.instance, "close", None)):
            self.wait(close())


class TrlEnvironment(EnvironmentAdapter):
    """Its public methods are tools, and its first observation goes on with the prompt's last message."""

    def reset(
        self, messages: list[dict[str, Any]], prompt_text: str, label: Any, seed: int
    ) -> EnvironmentStep:
        first = self.wait(self.instance.reset(**accepted(self.instance.reset, self.row)))
        if first is None:
            return EnvironmentStep(messages)
        if isinstance(first, list):
            first = "".join(part["text"] for part in first)
        return EnvironmentStep(
            [*messages[:-1], messages[-1] | {"content": messages[-1]["content"] + as_text(first)}]
        )

    def call(self, calls: Sequence[tuple[str, dict[str, Any]]]) -> list[ToolResult]:
        """They share its state, so only async ones run side by side."""

        def begin(name: str, arguments: dict[str, Any]) -> Any:
            try:
                return getattr(self.instance, name)(**arguments)
            except Exception as error:
                return ToolResult.of_error(error)

        async def finish(begun: Any) -> ToolResult:
            try:
                returned = await begun if inspect.isawaitable(begun) else begun
            except Exception as error:
                return ToolResult.of_error(error)
            return returned if isinstance(returned, ToolResult) else ToolResult(as_text(returned))

        async def finish_all(begun: list[Any]) -> list[ToolResult]:
            return await asyncio.gather(*map(finish, begun))

        return self.wait(finish_all([begin(*call) for call in calls]))

    def result(self, copied: bool) -> tuple[float | None, bytes]:
        has_reward = hasattr(self.instance, "get_reward")
        reward = as_reward(self.wait(self.instance.get_reward())) if has_reward else None
        return reward, _copy_of(self.instance) if copied else b""


class GymnasiumEnvironment(EnvironmentAdapter):
    def reset(
        self, messages: list[dict[str, Any]], prompt_text: str, label: Any, seed: int
    ) -> EnvironmentStep:
        first = self.wait(
            self.instance.reset(**accepted(self.instance.reset, {"seed": seed, "options": self.row}))
        )
        observation = _as_messages(first[0] if isinstance(first, tuple) else first)
        given = messages if messages[-1]["content"] else messages[:-1]  # a row may have no prompt
        return EnvironmentStep(
            given + observation if any(one["content"] for one in observation) else messages
        )

    def step(self, text: str) -> EnvironmentStep:
        returned = self.wait(self.instance.step(text))
        if not isinstance(returned, tuple | list) or len(returned) not in (4, 5):
            raise TypeError(
                f"step returned {returned!r:.80}, and not (observation, reward, terminated, truncated, info)."
            )
        observation, reward, ended, *truncated, _ = returned
        cut = any(truncated) and not ended
        return EnvironmentStep(_as_messages(observation), as_reward(reward), bool(ended) or cut, cut)


class SkyrlEnvironment(EnvironmentAdapter):
    def reset(
        self, messages: list[dict[str, Any]], prompt_text: str, label: Any, seed: int
    ) -> EnvironmentStep:
        first = self.wait(self.instance.init(messages))
        return EnvironmentStep(_as_messages(first[0] if isinstance(first, tuple) else first))

    def step(self, text: str) -> EnvironmentStep:
        found = self.wait(self.instance.step(text))
        return EnvironmentStep(
            _as_messages(found["observations"] or []), as_reward(found["reward"]), bool(found["done"])
        )


class OpenrlhfEnvironment(EnvironmentAdapter):
    def reset(
        self, messages: list[dict[str, Any]], prompt_text: str, label: Any, seed: int
    ) -> EnvironmentStep:
        self._label, self._text = label, prompt_text
        if hasattr(self.instance, "reset"):
            self._text = self.wait(self.instance.reset({"observation": prompt_text, "label": label}))[
                "observation"
            ]
        if self._text == prompt_text:
            return EnvironmentStep(messages)
        return EnvironmentStep(_as_messages(self._text), raw=as_text(self._text))

    def step(self, text: str) -> EnvironmentStep:
        states = {
            "observation_text": self._text,
            "action_text": text,
            "label": self._label,
            "sampling_params": None,
        }
        found = self.wait(self.instance.step(states))
        feedback = as_text(found.get("environment_feedback") or "")
        self._text += text + feedback
        return EnvironmentStep(
            _as_messages(feedback), as_reward(found["rewards"]), bool(found["done"]), raw=feedback
        )


ADAPTERS: dict[EnvironmentKind, type[EnvironmentAdapter]] = {
    "trl": TrlEnvironment,
    "gymnasium": GymnasiumEnvironment,
    "skyrl": SkyrlEnvironment,
    "openrlhf": OpenrlhfEnvironment,
}


def recognise(kind: type) -> EnvironmentKind:
    reset, step = getattr(kind, "reset", None), getattr(kind, "step", None)
    if callable(step) and callable(getattr(kind, "init", None)):
        return "skyrl"
    if callable(step) and list(inspect.signature(step).parameters)[1:2] in (["states"], ["state_dict"]):
        return "openrlhf"
    if not callable(reset):
        raise JobError(
            f"{kind.__name__} has neither `reset` nor `init`, so it is not an environment written for TRL, "
            "Gymnasium, GEM, SkyRL or OpenRLHF."
        )
    parameters = list(inspect.signature(reset).parameters.values())[1:]
    names = {each.name for each in parameters if each.kind is not each.VAR_KEYWORD}
    if not callable(step) or hasattr(kind, "get_reward"):
        return "trl"
    if (
        hasattr(kind, "unwrapped")
        or "options" in names
        or (names <= {"seed"} and "Args:" not in (step.__doc__ or ""))
    ):
        return "gymnasium"
    if inspect.iscoroutinefunction(step) and names & {"states", "state_dict", "state"}:
        return "openrlhf"
    return "trl" if len(names) < len(parameters) or names - {"seed"} else "gymnasium"


def tool_names(kind: type) -> list[str]:
    """Of an environment written for TRL."""
    methods = inspect.getmembers(kind, inspect.isfunction)
    return [name for name, _ in methods if not name.startswith("_") and name not in _LIFECYCLE]


def make_instance(factory: Callable, kwargs: Mapping[str, Any], row: dict[str, Any], max_turns: int) -> Any:
    """SkyRL's classes take their row as `extras`. OpenRLHF's come inside an executor."""
    parameters, given = inspect.signature(factory).parameters, dict(kwargs)
    if "extras" in parameters:
        given["extras"] = {"max_turns": max_turns, **copy.deepcopy(row), **given.get("extras", {})}
    if "env_config" in parameters and (
        "env_config" in given or parameters["env_config"].default is inspect.Parameter.empty
    ):
        config, omegaconf = given.get("env_config", {}), sys.modules.get("omegaconf")
        given["env_config"] = omegaconf.OmegaConf.create(config) if omegaconf else config
    instance = factory(**given)
    return instance.agent_instance_cls() if hasattr(instance, "agent_instance_cls") else instance


def accepted(function: Callable, offered: Mapping[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {name: value for name, value in offered.items() if takes_all or name in parameters}


def _as_messages(observation: Any) -> list[dict[str, Any]]:
    listed = [observation] if isinstance(observation, dict) else observation
    if isinstance(listed, list) and all(isinstance(one, dict) and "role" in one for one in listed):
        return [one | {"content": as_text(one.get("content") or "")} for one in listed]
    return [{"role": "user", "content": "" if observation is None else as_text(observation)}]


def _copy_of(instance: Any) -> bytes:
    """Without what cannot leave its process, such as a connection. If its class cannot, its attributes still do."""
    kind, state = type(instance), {}
    properties = [name for name, _ in inspect.getmembers(kind, lambda each: isinstance(each, property))]
    for name in getattr(instance, "__dict__", ()):
        with contextlib.suppress(Exception):
            if len(cloudpickle.dumps(value := getattr(instance, name))) <= MAX_COPIED_BYTES:
                state[name] = value
    with contextlib.suppress(Exception):
        twin: Any = object.__new__(kind)
        vars(twin).update(state)
        return cloudpickle.dumps(twin)
    for name in properties:
        with contextlib.suppress(Exception):
            cloudpickle.dumps(value := getattr(instance, name))
            state[name] = value
    return cloudpickle.dumps(SimpleNamespace(**state))
