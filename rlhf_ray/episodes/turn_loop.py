"""Plays an episode with tools, an environment or both: the model takes a turn, and reads what that brings."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..data.example import BrokenRow, Messages
from ..data.tool_calls import ToolCall
from ..rewards.conventions import openrlhf_label
from .episode import Episode, EpisodeFailure
from .process_pool import UserProcess
from .results import EnvironmentStep, EpisodeInterface, ToolResult
from .toolbox import Toolbox

log = logging.getLogger(__name__)

CLOSE_SECONDS = 10.0  # at least


@dataclass(frozen=True)
class TurnLoop:
    toolbox: Toolbox
    interface: EpisodeInterface
    timeout: float
    copies_environment: bool  # for reward functions

    async def __call__(self, episode: Episode) -> None:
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
        dialogue, opening = episode.dialogue, episode.summary.messages[:]
        while True:
            reply, _, cut = await episode.sample(self.interface.schemas)
            if reply.calls:
                step = EnvironmentStep(await self._call_tools(episode, process, reply.calls))
            elif process and self.interface.environment != "trl":
                step = await process.call("The environment's step", self.timeout, "step", reply.text)
            else:
                step = EnvironmentStep([], done=True)
            episode.add_reward(step.reward)
            if step.done or episode.exhausted:
                episode.truncated = step.truncated or cut or not step.done
                return
            most = episode.limits.observation
            messages = [one | {"content": dialogue.shortened(one["content"], most)} for one in step.messages]
            if step.raw is None:
                ids = dialogue.observation(
                    opening, episode.example.template_kwargs, episode.context[-1], messages
                )
            else:
                ids = dialogue.encode(messages[0]["content"])
            if not episode.show(ids, messages):
                episode.truncated = True
                return

    async def _call_tools(
        self, episode: Episode, process: UserProcess | None, calls: Sequence[ToolCall]
    ) -> Messages:
        """After the last turn nobody would read a result, so only the environment's tools run, for its reward."""
        owners, summary = self.interface.owners, episode.summary
        results = {n: ToolResult(f"Error: {call.problem}") for n, call in enumerate(calls) if call.problem}
        own = [n for n, call in enumerate(calls) if n not in results and owners[call.name] == "environment"]
        others = (
            [] if episode.exhausted else [n for n in range(len(calls)) if n not in results and n not in own]
        )

        async def call_own() -> None:
            if own and process:
                what = f"The environment's {calls[own[0]].name}"
                found = await process.call(what, self.timeout, "call_methods", [calls[n][:2] for n in own])
                results.update(zip(own, found, strict=True))

        async def call_other(number: int) -> None:
            seed = hash((episode.key, len(summary.texts), number))
            results[number] = await self.toolbox.call(
                self.interface, calls[number], episode.example.source, seed
            )

        for error in await asyncio.gather(call_own(), *map(call_other, others), return_exceptions=True):
            if error:
                raise error
        messages = []
        for number, result in sorted(results.items()):
            call = calls[number]
            if result.outage:
                raise EpisodeFailure(f"The tool {call.name} had an outage:\n{result.outage}")
            summary.tool_errors += result.error
            summary.tool_rewards += [] if result.reward is None else [result.reward]
            name = call.name if call.name in owners else "error"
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
