"""Plays an episode with tools, an environment or both: the model takes a turn, and reads what that brings.

Invariants:

- An environment is closed however the episode ends.
- An observation is encoded after the opening messages alone, so a late turn costs no more than an early one.
"""

from collections.abc import Iterable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from ..data.example import BrokenRow, Messages
from ..data.syntax.tool_calls import ToolCall
from ..data.templates.image_markup import with_images
from ..data.templates.image_parts import BrokenImage, as_text_alone, joined_messages
from ..data.templates.messages import message_text
from ..rewards.conventions import openrlhf_label
from ..util.redaction import redact
from .environment_process import EnvironmentProcess
from .episode import Episode, EpisodeFailure, SampledTurn
from .episode_tools import EpisodeTools
from .process_pool import noting_fault
from .results import MAX_CHARACTERS, EnvironmentStep, EpisodeInterface, ToolResult
from .row_choices import environment_seed, row_messages
from .session_queue import SessionQueue
from .summary import OWN_LIMIT
from .tool_values import value_literal
from .toolbox import Toolbox

STAND_IN_RESULT = "(a stand-in result: the tool was not called)"


@dataclass(frozen=True)
class TurnLoop:
    """The `EpisodePlayer` of a job without an agent."""

    toolbox: Toolbox
    interface: EpisodeInterface
    timeout: float
    sessions: SessionQueue
    copies_environment: bool  # for reward functions
    calls_tools: bool  # otherwise each call gets a stand-in result

    async def __call__(self, episode: Episode) -> None:
        with noting_fault(episode):
            if self.interface.environment:
                await self._play_with_environment(episode)
            else:
                episode.show_prompt(episode.example.sequences[0].ids.tolist(), row_messages(episode.example))
                await self._take_turns(episode, environment=None)

    async def _play_with_environment(self, episode: Episode) -> None:
        environment = EnvironmentProcess(self.toolbox.processes, self.sessions, self.timeout)
        async with aclosing(environment):
            await self._reset_environment(episode, environment)
            await self._take_turns(episode, environment)
            if self.interface.environment == "trl":
                await self._collect_result(episode, environment)

    async def _reset_environment(self, episode: Episode, environment: EnvironmentProcess) -> None:
        example = episode.example
        dialogue = episode.dialogue
        prompt = row_messages(example)
        first = await environment.reset(
            kind=self.interface.environment,
            row=example.source,
            messages=prompt,
            prompt_text=example.prompt_text,
            label=openrlhf_label(example.columns),
            seed=environment_seed(example, episode.seed),
        )
        messages = self._readable_messages(episode, first.messages)
        if first.raw is not None:
            ids = _rewritten_prompt(episode, first.raw, prompt)
        elif messages == prompt:
            ids = example.sequences[0].ids.tolist()
        else:
            try:
                ids = dialogue.opening(messages, example.template_kwargs)
            except BrokenRow:
                # Some templates want the roles to alternate.
                messages = _merge_user_messages(messages)
                ids = dialogue.opening(messages, example.template_kwargs)
        episode.show_prompt(ids, messages)

    async def _take_turns(self, episode: Episode, environment: EnvironmentProcess | None) -> None:
        opening = list(episode.summary.messages)
        invalid_turns = []
        async with aclosing(EpisodeTools(self.toolbox, self.interface, episode, self.timeout)) as tools:
            while True:
                turn = await episode.sample_turn(self.interface.schemas)
                self.sessions.note_progress()
                calls = turn.reply.calls
                results: dict[int, ToolResult] = {}
                if calls:
                    results = await self._run_calls(episode, tools, environment, calls)
                    step = _as_step(self._count_results(episode, calls, results), results.values())
                    if self.interface.environment == "openenv" and all(call.problem for call in calls):
                        step = step._replace(invalid=True)
                elif environment and self.interface.environment != "trl":
                    what = "The environment's step"
                    step = await environment.call(what, self.timeout, "step_environment", turn.reply.text)
                    step = step._replace(messages=self._readable_messages(episode, step.messages))
                    if step.invalid:
                        episode.summary.add_tool_error("\n".join(map(message_text, step.messages)))
                else:
                    step = EnvironmentStep([], done=True)
                episode.add_reward(step.reward)
                if step.invalid:
                    invalid_turns.append(len(episode.summary.turn_rewards) - 1)
                if step.done or episode.exhausted:
                    episode.summary.cut_by = _find_last_limit(episode, turn, step)
                    break
                if not _show_step(episode, opening, step):
                    episode.summary.cut_by = episode.full_limit
                    break
                _keep_tool_values(episode, list(results.values()))
        _charge_invalid_turns(episode, invalid_turns)

    def _readable_messages(self, episode: Episode, messages: Messages) -> Messages:
        """An OpenEnv server is not written for one model, so one that reads no images gets a note in their place."""
        if self.interface.environment != "openenv" or not episode.dialogue.why_blind:
            return messages
        return [as_text_alone(message, "(image)") for message in messages]

    async def _run_calls(
        self,
        episode: Episode,
        tools: EpisodeTools,
        environment: EnvironmentProcess | None,
        calls: Sequence[ToolCall],
    ) -> dict[int, ToolResult]:
        """Gives the results by their calls' places in the turn.

        After the last turn nobody would read a result, so only the environment's tools run, for its reward.
        """
        results: dict[int, ToolResult] = {}
        wanted: dict[int, ToolCall] = {}
        for number, call in enumerate(calls):
            if call.problem:
                results[number] = ToolResult.of_problem(call.problem)
            elif not self.calls_tools:
                results[number] = ToolResult(STAND_IN_RESULT)
            elif not episode.exhausted or self.interface.owners[call.name] == "environment":
                wanted[number] = call
        results |= await tools.run_calls(wanted, environment)
        return {number: _without_secrets(result) for number, result in sorted(results.items())}

    def _count_results(
        self, episode: Episode, calls: Sequence[ToolCall], results: dict[int, ToolResult]
    ) -> Messages:
        """Adds them to the episode's summary, and gives their messages. Raises EpisodeFailure for an outage."""
        summary = episode.summary
        messages = []
        for number, result in results.items():
            call = calls[number]
            if result.outage:
                raise EpisodeFailure(f"The tool {call.name} had an outage:\n{result.outage}")
            if result.error:
                summary.add_tool_error(f"{call.name}: {result.text}")
            if result.reward is not None:
                summary.tool_rewards.append(result.reward)
            elif self.interface.has_verl_tools and (result.error or call.problem) and not episode.exhausted:
                # In verl, a call that fails has the reward 0.
                summary.tool_rewards.append(0.0)
            name = call.name if call.name in self.interface.owners else "error"
            message: dict[str, Any] = {
                "role": "tool",
                "name": name,
                "tool_call_id": call.id,
                "content": result.text,
            }
            if result.text_alone and episode.dialogue.why_blind:
                message["content"] = result.text_alone
            elif result.images:
                message["images"] = list(result.images)
            messages.append(message)
        return messages

    async def _collect_result(self, episode: Episode, environment: EnvironmentProcess) -> None:
        """Takes the reward of TRL's environment, and the copy of it that reward functions read."""
        reward, copy = await environment.call(
            "The environment's get_reward", self.timeout, "collect_result", copied=self.copies_environment
        )
        episode.add_reward(reward)
        episode.environment_copy = copy


def _as_step(messages: Messages, results: Iterable[ToolResult]) -> EnvironmentStep:
    """A turn's calls as one step. Those of OpenEnv's tools may pay, and end the episode."""
    steps = [result.step for result in results if result.step]
    reward = sum(step.reward or 0.0 for step in steps) if steps else None
    return EnvironmentStep(messages, reward=reward, done=any(step.done for step in steps))


def _find_last_limit(episode: Episode, turn: SampledTurn, step: EnvironmentStep) -> str:
    """What has cut an episode that ends with this turn and its step. It is empty if nothing has."""
    if not step.done:
        return episode.reached_limit
    if step.truncated:
        return OWN_LIMIT
    return turn.cut_by


def _charge_invalid_turns(episode: Episode, turns: Sequence[int]) -> None:
    """The environment never saw them. Each costs what the worst step has, or refusing to play would beat a move."""
    paid = [reward for reward in episode.summary.turn_rewards if reward is not None]
    if not paid:
        return
    cost = min(0.0, *paid)
    for turn in turns:
        episode.add_reward(cost, turn)


def _rewritten_prompt(episode: Episode, text: str, prompt: Messages) -> list[int]:
    """An environment that writes the markup itself got the row's images as their tokens, and must keep those."""
    dialogue = episode.dialogue
    try:
        return with_images(dialogue.tokenizer, dialogue.encode(text), prompt)
    except BrokenImage:
        raise EpisodeFailure("Its reset has added or removed an image token of the row's prompt.") from None


def _show_step(episode: Episode, opening: Messages, step: EnvironmentStep) -> bool:
    """Gives the model a step's observation. False if that would leave no room to answer."""
    messages = [episode.shorten_observation(message) for message in step.messages]
    if step.raw is None:
        last_token = episode.tokens.ids[-1]
        ids = episode.dialogue.observation(opening, episode.example.template_kwargs, last_token, messages)
    else:
        ids = episode.dialogue.encode(messages[0]["content"])
    return episode.show_messages(ids, messages)


def _keep_tool_values(episode: Episode, results: Sequence[ToolResult]) -> None:
    """Notes what TRL's rewards get for the last messages, where that is not what the model has read."""
    summary = episode.summary
    first_place = len(summary.messages) - len(results)
    for place, result in enumerate(results, first_place):
        if result.images:
            continue
        if result.value:
            summary.tool_values[str(place)] = result.value
        elif result.text != summary.messages[place]["content"]:
            summary.tool_values[str(place)] = value_literal(result.text, MAX_CHARACTERS)


def _without_secrets(result: ToolResult) -> ToolResult:
    """An HTTP client's error often has the URL with its key, which the model must not learn."""
    if not result.error:
        return result
    return result._replace(text=redact(result.text), value=redact(result.value))


def _merge_user_messages(messages: Messages) -> Messages:
    merged: list[dict[str, Any]] = []
    for message in messages:
        if merged and merged[-1]["role"] == message["role"] == "user":
            message = joined_messages([merged.pop(), message], "\n\n")
        merged.append(message)
    return merged
