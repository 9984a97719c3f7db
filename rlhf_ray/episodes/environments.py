"""Environments written for TRL, Gymnasium or GEM, SkyRL and OpenRLHF, behind one interface.

An adapter calls its environment as that framework would, and gives the model what that framework would show it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from ..data.templates.image_parts import joined_messages
from ..util.outages import ServiceOutage
from .environment_classes import accepted_arguments, close_instance
from .environment_copy import copy_environment
from .observed_images import content_with_images
from .results import EnvironmentKind, EnvironmentStep, as_reward, as_text
from .tool_reports import reported_outage
from .tools import FunctionTool, Tool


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

    def tool(self, name: str) -> Tool:
        return FunctionTool(getattr(self.instance, name))

    def close(self) -> None:
        close_instance(self.instance, self.wait)


class TrlEnvironment(EnvironmentAdapter):
    """TRL's. Its public methods are tools, and its first observation goes on with the prompt's last message."""

    def reset(
        self, messages: list[dict[str, Any]], prompt_text: str, label: Any, seed: int
    ) -> EnvironmentStep:
        arguments = accepted_arguments(self.instance.reset, self.row)
        first = self.wait(self.instance.reset(**arguments))
        if first is None:
            return EnvironmentStep(messages)
        fields = _content_fields(first)
        if isinstance(first, list) and "images" not in fields:
            fields = _content_fields("".join(part["text"] for part in first))
        *earlier, last = messages
        return EnvironmentStep([*earlier, joined_messages([last, fields], "")])

    def collect_result(self, copied: bool) -> tuple[float | None, bytes]:
        """Its reward, and its pickle if it is to be `copied`."""
        reward = None
        if hasattr(self.instance, "get_reward"):
            reward = as_reward(self.wait(self.instance.get_reward()))
        copy = copy_environment(self.instance) if copied else b""
        return reward, copy


class GymnasiumEnvironment(EnvironmentAdapter):
    """Gymnasium's, and GEM's, which put a part of what the model must see in their `info`, such as a game's board."""

    # The last that was shown.
    _prefix = ""

    def reset(
        self, messages: list[dict[str, Any]], prompt_text: str, label: Any, seed: int
    ) -> EnvironmentStep:
        arguments = accepted_arguments(self.instance.reset, {"seed": seed, "options": self.row})
        first = self.wait(self.instance.reset(**arguments))
        if not isinstance(first, tuple):
            first = (first, None)
        observation = self._show_observation(first[0], info=first[-1])
        return first_step(messages, observation)

    def step(self, text: str) -> EnvironmentStep:
        returned = self.wait(self.instance.step(text))
        if not isinstance(returned, tuple | list) or len(returned) not in (4, 5):
            raise TypeError(
                f"step returned {returned!r:.80}, and not (observation, reward, terminated, truncated, info)."
            )
        observation, reward, ended, *truncated, info = returned
        cut = any(truncated) and not ended
        messages = self._show_observation(observation, info)
        return EnvironmentStep(messages, reward=as_reward(reward), done=bool(ended) or cut, truncated=cut)

    def _show_observation(self, observation: Any, info: Any) -> list[dict[str, Any]]:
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
    """SkyRL's, whose observations are messages."""

    def reset(
        self, messages: list[dict[str, Any]], prompt_text: str, label: Any, seed: int
    ) -> EnvironmentStep:
        first = self.wait(self.instance.init(messages))
        if isinstance(first, tuple):
            first = first[0]
        return EnvironmentStep(_as_messages(first))

    def step(self, text: str) -> EnvironmentStep:
        found = self.wait(self.instance.step(text))
        messages = _as_messages(found["observations"] or [])
        for message in messages:
            if outage := reported_outage(message["content"]):
                raise ServiceOutage(outage)
        return EnvironmentStep(messages, reward=as_reward(found["reward"]), done=bool(found["done"]))


class OpenrlhfEnvironment(EnvironmentAdapter):
    """OpenRLHF's, which get the whole text so far, and write the chat template's markup themselves."""

    def reset(
        self, messages: list[dict[str, Any]], prompt_text: str, label: Any, seed: int
    ) -> EnvironmentStep:
        self._label = label
        self._text = prompt_text
        if hasattr(self.instance, "reset"):
            first = self.wait(self.instance.reset({"observation": prompt_text, "label": label}))
            self._text = first["observation"]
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
        reward = as_reward(found["rewards"])
        return EnvironmentStep(_as_messages(feedback), reward=reward, done=bool(found["done"]), raw=feedback)


ADAPTERS: dict[EnvironmentKind, type[EnvironmentAdapter]] = {
    "trl": TrlEnvironment,
    "gymnasium": GymnasiumEnvironment,
    "skyrl": SkyrlEnvironment,
    "openrlhf": OpenrlhfEnvironment,
}


def first_step(messages: list[dict[str, Any]], observation: list[dict[str, Any]]) -> EnvironmentStep:
    """A row's `messages` and then the first observation. Either may be empty."""
    if not any(message["content"] for message in observation):
        return EnvironmentStep(messages)
    prompt = messages if messages[-1]["content"] else messages[:-1]
    return EnvironmentStep(prompt + observation)


def _as_messages(observation: Any) -> list[dict[str, Any]]:
    listed = [observation] if isinstance(observation, dict) else observation
    if isinstance(listed, list) and all(map(_is_message, listed)):
        return [message | _content_fields(message.get("content") or "") for message in listed]
    return [{"role": "user", **_content_fields("" if observation is None else observation)}]


def _content_fields(value: Any) -> dict[str, Any]:
    content = content_with_images(value)
    if content is None:
        return {"content": as_text(value)}
    return {"content": as_text(content.text), "images": list(content.images)}


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and "role" in item
