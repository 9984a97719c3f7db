"""Environments written for TRL, Gymnasium or GEM, SkyRL and OpenRLHF, recognised by their methods."""

import copy
import inspect
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from ..errors import JobError
from .environment_copy import copy_environment
from .results import EnvironmentKind, EnvironmentStep, as_reward, as_text

_LIFECYCLE = ("reset", "get_reward", "close")


class EnvironmentAdapter(ABC):
    """One episode's instance. `wait` gives the result of what may be a coroutine."""

    def __init__(self, instance: Any, row: dict[str, Any], wait: Callable[[Any], Any]) -> None:
        self.instance = instance
        self.row = row
        self.wait = wait

    @abstractmethod
    def reset(
        self, messages: list[dict[str, Any]], prompt_text: str, label: Any, seed: int
    ) -> EnvironmentStep:
        """Starts the episode on a row's `messages`, and gives the conversation that the model sees first."""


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

    def result(self, copied: bool) -> tuple[float | None, bytes]:
        has_reward = hasattr(self.instance, "get_reward")
        reward = as_reward(self.wait(self.instance.get_reward())) if has_reward else None
        return reward, copy_environment(self.instance) if copied else b""


class GymnasiumEnvironment(EnvironmentAdapter):
    """Also GEM's, which put a part of what the model must see in their `info`, such as a game's board."""

    _prefix = ""  # the last that was shown

    def reset(
        self, messages: list[dict[str, Any]], prompt_text: str, label: Any, seed: int
    ) -> EnvironmentStep:
        first = self.wait(
            self.instance.reset(**accepted(self.instance.reset, {"seed": seed, "options": self.row}))
        )
        if not isinstance(first, tuple):
            first = (first, None)
        observation = self._shown(first[0], info=first[-1])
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
        observation, reward, ended, *truncated, info = returned
        cut = any(truncated) and not ended
        return EnvironmentStep(self._shown(observation, info), as_reward(reward), bool(ended) or cut, cut)

    def _shown(self, observation: Any, info: Any) -> list[dict[str, Any]]:
        """As GEM's ObservationWrapper shows it, unless that has done so. Gymnasium's own `info` is private."""
        is_gymnasiums = hasattr(self.instance, "observation_space")
        if is_gymnasiums or not isinstance(observation, str) or not isinstance(info, Mapping):
            return _as_messages(observation)
        prefix = as_text(info.get("prefix") or "")
        suffix = as_text(info.get("suffix") or "")
        if prefix != self._prefix and not observation.startswith(prefix):
            observation = prefix + observation
        self._prefix = prefix
        if not observation.endswith(suffix):
            if observation and not observation.endswith("\n"):
                observation += "\n"
            observation += suffix
        role = "tool" if info.get("use_tool") else "user"
        return [{"role": role, "content": as_text(observation)}]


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


def close_instance(instance: Any, wait: Callable[[Any], Any]) -> None:
    close = getattr(instance, "close", None)
    if callable(close):
        wait(close())


def accepted(function: Callable, offered: Mapping[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {name: value for name, value in offered.items() if takes_all or name in parameters}


def _as_messages(observation: Any) -> list[dict[str, Any]]:
    listed = [observation] if isinstance(observation, dict) else observation
    if isinstance(listed, list) and all(isinstance(one, dict) and "role" in one for one in listed):
        return [one | {"content": as_text(one.get("content") or "")} for one in listed]
    return [{"role": "user", "content": "" if observation is None else as_text(observation)}]
