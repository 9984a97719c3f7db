"""Plays an episode with tools, an environment or both: the model takes a turn, and reads what that brings."""

import logging
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from ..data.example import BrokenRow, Messages
from ..data.syntax.tool_calls import ToolCall
from ..rewards.conventions import openrlhf_label
from ..util.redaction import redact
from .episode import Episode, EpisodeFailure
from .episode_tools import EpisodeTools
from .process_pool import UserProcess, noting_fault
from .results import MAX_CHARACTERS, EnvironmentStep, EpisodeInterface, ToolResult
from .tool_values import value_literal
from .toolbox import Toolbox

log = logging.getLogger(__name__)

CLOSE_SECONDS = 10.0  # at least
STAND_IN_RESULT = "(a stand-in result: the tool was not called)"


@dataclass(frozen=True)
class TurnLoop:
    toolbox: Toolbox
    interface: EpisodeInterface
    timeout: float
    copies_environment: bool  # for reward functions
    calls_tools: bool  # otherwise each call gets a stand-in result

    async def __call__(self, episode: Episode) -> None:
        with noting_fault(episode):
            await self._play(episode)

    async def _play(self, episode: Episode) -> None:
        if not self.interface.environment:
            episode.begin(episode.example.sequences[0].ids.tolist(), _messages(episode))
            return await self._take_turns(episode, None)
        async with self.toolbox.processes.lease() as process:
            try:
                await self._reset(episode, process)
                await self._take_turns(episode, process)
                if self.interface.environment == "trl":
                    what = "The environment's get_reward"
                    reward, episode.environment = await process.call(
                        what, self.timeout, "result", self.copies_environment
                    )
                    episode.add_reward(reward)
            finally:
                await self._close(process)

    async def _reset(self, episode: Episode, process: UserProcess) -> None:
        example, dialogue, given = episode.example, episode.dialogue, _messages(episode)
        own = example.source.get("seed")
        seed = own if type(own) is int and own >= 0 else episode.seed
        label = openrlhf_label(example.columns)
        arguments = self.interface.environment, example.source, given, example.prompt_text, label, seed
        first: EnvironmentStep = await process.call(
            "The environment's reset", self.timeout, "reset", *arguments
        )
        if first.raw is not None:
            ids = dialogue.encode(first.raw)
        elif first.messages == given:
            ids = example.sequences[0].ids.tolist()
        else:
            try:
                ids = dialogue.opening(first.messages, example.template_kwargs)
            except BrokenRow:  # some templates want the roles to alternate
                first = first._replace(messages=_merged(first.messages))
                ids = dialogue.opening(first.messages, example.template_kwargs)
        episode.begin(ids, first.messages)

    async def _take_turns(self, episode: Episode, process: UserProcess | None) -> None:
        opening = episode.summary.messages[:]
        async with aclosing(EpisodeTools(self.toolbox, self.interface, episode, self.timeout)) as tools:
            while True:
                reply, _, cut = await episode.sample(self.interface.schemas)
                results: list[ToolResult] = []
                if reply.calls:
                    by_number = await self._run_calls(episode, tools, process, reply.calls)
                    results = list(by_number.values())
                    step = EnvironmentStep(self._count_results(episode, reply.calls, by_number))
                elif process and self.interface.environment != "trl":
                    step = await process.call("The environment's step", self.timeout, "step", reply.text)
                else:
                    step = EnvironmentStep([], done=True)
                episode.add_reward(step.reward)
                if step.done or episode.exhausted:
                    episode.truncated = step.truncated or cut or not step.done
                    return
                if not _show_step(episode, opening, step):
                    episode.truncated = True
                    return
                _keep_values(episode, results)

    async def _run_calls(
        self, episode: Episode, tools: EpisodeTools, process: UserProcess | None, calls: Sequence[ToolCall]
    ) -> dict[int, ToolResult]:
        """After the last turn nobody would read a result, so only the environment's tools run, for its reward."""
        results: dict[int, ToolResult] = {}
        wanted: dict[int, ToolCall] = {}
        for number, call in enumerate(calls):
            if call.problem:
                results[number] = ToolResult.of_problem(call.problem)
            elif not self.calls_tools:
                results[number] = ToolResult(STAND_IN_RESULT)
            elif not episode.exhausted or self.interface.owners[call.name] == "environment":
                wanted[number] = call
        results |= await tools.run_calls(wanted, process)
        return {number: _without_secrets(result) for number, result in sorted(results.items())}

    def _count_results(
        self, episode: Episode, calls: Sequence[ToolCall], results: dict[int, ToolResult]
    ) -> Messages:
        """Adds them to the episode's summary, and gives their messages. Raises EpisodeFailure for an outage."""
        messages = []
        for number, result in results.items():
            call = calls[number]
            if result.outage:
                raise EpisodeFailure(f"The tool {call.name} had an outage:\n{result.outage}")
            episode.summary.tool_errors += result.error
            if result.reward is not None:
                episode.summary.tool_rewards.append(result.reward)
            elif self.interface.has_verl_tools and (result.error or call.problem) and not episode.exhausted:
                episode.summary.tool_rewards.append(0.0)  # as in verl
            name = call.name if call.name in self.interface.owners else "error"
            messages.append({"role": "tool", "name": name, "tool_call_id": call.id, "content": result.text})
        return messages

    async def _close(self, process: UserProcess) -> None:
        """The episode has had its result by now, so a failure here changes nothing."""
        await process.interrupt()
        try:
            if process.alive:
                await process.call("An environment's close", max(self.timeout, CLOSE_SECONDS), "close")
        except EpisodeFailure as failure:
            log.warning("%s", failure)


def _show_step(episode: Episode, opening: Messages, step: EnvironmentStep) -> bool:
    """False if it would leave no room to answer."""
    dialogue = episode.dialogue
    messages = [one | {"content": episode.shortened(one["content"])} for one in step.messages]
    if step.raw is None:
        ids = dialogue.observation(opening, episode.example.template_kwargs, episode.context[-1], messages)
    else:
        ids = dialogue.encode(messages[0]["content"])
    return episode.show(ids, messages)


def _keep_values(episode: Episode, results: Sequence[ToolResult]) -> None:
    """Of the last messages, where TRL's rewards would get something else than the model has read."""
    summary = episode.summary
    for place, result in enumerate(results, len(summary.messages) - len(results)):
        if result.value:
            summary.tool_values[str(place)] = result.value
        elif result.text != summary.messages[place]["content"]:
            summary.tool_values[str(place)] = value_literal(result.text, MAX_CHARACTERS)


def _without_secrets(result: ToolResult) -> ToolResult:
    """An HTTP client's error often has the URL with its key, which the model must not learn."""
    if not result.error:
        return result
    return result._replace(text=redact(result.text), value=redact(result.value))


def _messages(episode: Episode) -> Messages:
    prompt = episode.example.prompt
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def _merged(messages: Messages) -> Messages:
    merged: list[dict[str, Any]] = []
    for message in messages:
        if merged and merged[-1]["role"] == message["role"] == "user":
            message = message | {"content": f"{merged.pop()['content']}\n\n{message['content']}"}
        merged.append(message)
    return merged
