"""One episode of the user's own agent: its requests, as turns on exact tokens.

A request that sends back an earlier conversation with our answer to it goes on from the tokens that were sampled
then. Any other opens a fresh context in the same sample.
"""

import asyncio
import hashlib
import time
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from ..data.example import BrokenRow, Messages
from ..data.responses.dialogue import MAX_TOKEN_CHARACTERS
from ..data.templates.messages import message_text
from ..openai_api.app import ApiError, Events, Handler, Json, parse_body
from ..openai_api.chat import FinishedTurn, TokenUsage, chat_answer
from ..openai_api.protocol import ChatCompletionRequest, refusal_of
from ..openai_api.responses import ResponsesRequest, response_answer
from .episode import Episode, EpisodeFailure
from .process_pool import UserCodeFailure, UserProcess

RETRYING = ContextVar("retrying", default=False)  # whether the request at hand says that it is a repeat


@dataclass(frozen=True)
class _Exchange:
    prompt: Messages  # with which its context was opened
    kwargs: dict[str, Any]
    history: list[tuple]  # what identifies the request's messages, and then the answer
    context: list[int]  # with the answer


class AgentSession:
    healthy = True

    def __init__(self, episode: Episode, model: str) -> None:
        self._episode, self._model = episode, model
        self._requests: asyncio.Queue[tuple[ChatCompletionRequest, asyncio.Future]] = asyncio.Queue()
        self._exchanges: list[_Exchange] = []
        self._open: dict[bytes, asyncio.Future] = {}  # by a body's digest, the answers that are awaited
        self._refusals = 0  # of turns beyond a limit
        self.routes: dict[str, tuple[str, Handler]] = {
            "/v1/models": ("GET", self._models),
            "/v1/chat/completions": ("POST", self._chat_completions),
            "/v1/responses": ("POST", self._responses),
        }

    async def serve(self, agent: asyncio.Task, process: UserProcess, timeout: float) -> None:
        """Answers one request at a time, until the agent returns.

        Only its own time from one turn to the next is limited. A request that is refused as wrong gains it none.
        """
        request: asyncio.Task | None = None
        deadline = time.monotonic() + timeout
        refused = ""
        try:
            while not agent.done():
                request = asyncio.create_task(self._requests.get())
                left = deadline - time.monotonic()
                await asyncio.wait(
                    [agent, request], timeout=max(0, left), return_when=asyncio.FIRST_COMPLETED
                )
                if not agent.done() and (left <= 0 or not request.done()):
                    agent.cancel()
                    raise UserCodeFailure(await process.time_out("The agent", timeout) + refused)
                if not request.done():
                    continue
                asked, answer = request.result()
                try:
                    answer.set_result(await self._take_turn(asked))
                    refused = ""
                except ApiError as error:
                    answer.set_result(error)
                    if not self._refusals:
                        refused = f"\nIts last request was refused: {error}"
                        continue
                    self._refusals += 1
                    if self._refusals > self._episode.limits.turns:
                        return  # it does not give up
                deadline = time.monotonic() + timeout
            self._episode.add_reward(agent.result())
        except EpisodeFailure:
            if not (self._refusals and agent.done() and not agent.cancelled() and process.alive):
                raise  # but an agent may well raise when we refuse it a turn
        finally:
            for pending in (agent, request, *self._open.values()):
                if pending:
                    pending.cancel()

    async def _models(self, _: bytes) -> Json:
        return {
            "object": "list",
            "data": [{"id": self._model, "object": "model", "created": 0, "owned_by": "rlhf-ray"}],
        }

    async def _chat_completions(self, body: bytes) -> Json | Events:
        request = parse_body(ChatCompletionRequest, body)
        turn, usage = await self._ask(request, body)
        return chat_answer(request, self._model, [turn], usage)

    async def _responses(self, body: bytes) -> Json | Events:
        request = parse_body(ResponsesRequest, body)
        turn, usage = await self._ask(request.as_chat(), body)
        return response_answer(
            request, self._model, turn._replace(cut=False), usage
        )  # SDKs raise on `incomplete`

    async def _ask(self, request: ChatCompletionRequest, body: bytes) -> tuple[FinishedTurn, TokenUsage]:
        if request.n != 1:
            raise ApiError("n must be 1. Set generation.samples_per_prompt instead.", "n")
        digest = hashlib.sha256(body).digest()
        if not (RETRYING.get() and digest in self._open):  # a client may tire of waiting for a paused episode
            self._open[digest] = asyncio.get_running_loop().create_future()
            self._requests.put_nowait((request, self._open[digest]))
        awaited = self._open[digest]
        await asyncio.wait([awaited])
        answer = ApiError("This episode has ended.") if awaited.cancelled() else awaited.result()
        if isinstance(answer, ApiError):
            raise answer
        return answer

    async def _take_turn(self, request: ChatCompletionRequest) -> tuple[FinishedTurn, TokenUsage]:
        episode = self._episode
        messages = request.conversation()
        kwargs = {key: value for key, value in episode.example.template_kwargs.items() if key != "tools"}
        kwargs |= request.template_kwargs
        history = [self._identity(message) for message in messages]
        try:
            _ = request.schemas and episode.dialogue.reader.call_format
            prompt = None if episode.exhausted else self._show(messages, kwargs, history)
        except BrokenRow as error:
            raise refusal_of(error, "messages") from None
        if prompt is None:
            return self._at_limit()
        reply, drawn, cut = await episode.sample(request.schemas, request.token_limit, request.stop)
        turn = FinishedTurn.of(reply, cut)
        context = episode.context
        episode.truncated = cut
        self._exchanges.append(_Exchange(prompt, kwargs, [*history, self._identity(turn.message)], context))
        return turn, TokenUsage(len(context) - drawn, drawn)

    def _show(self, messages: Messages, kwargs: dict[str, Any], history: list[tuple]) -> Messages | None:
        """Gives the model what is new in a request. Returns what opened its context, or None if it does not fit."""
        episode = self._episode
        matching = (
            one
            for one in reversed(self._exchanges)
            if (one.kwargs, one.history) == (kwargs, history[: len(one.history)])
        )
        earlier = max(matching, key=lambda one: len(one.history), default=None)
        if earlier is None or messages[-1]["role"] == "assistant":
            return self._show_fresh(self._shortened(messages), kwargs)

        new = self._shortened(messages[len(earlier.history) :])
        if self._cannot_fit(new):
            return None
        try:
            ids = episode.dialogue.observation(earlier.prompt, kwargs, earlier.context[-1], new)
        except BrokenRow:
            if not any(message["role"] == "system" for message in new):
                raise
            # The template takes a system message only at the start, so the context changes from there.
            return self._show_fresh(self._shortened(messages[: len(earlier.history)]) + new, kwargs)
        if earlier is self._exchanges[-1]:
            fits = episode.show(ids, new)
        else:
            known = self._shortened(messages[: len(earlier.history)])
            fits = episode.show(earlier.context + ids, known + new, fresh=True)
        return earlier.prompt if fits else None

    def _show_fresh(self, messages: Messages, kwargs: dict[str, Any]) -> Messages | None:
        episode = self._episode
        if self._cannot_fit(messages):
            if self._exchanges:
                return None
            raise EpisodeFailure(
                f"Its first prompt is far longer than the model's {episode.limits.context:,} tokens."
            )
        ids = episode.dialogue.opening(messages, kwargs)
        if self._exchanges:
            return messages if episode.show(ids, messages, fresh=True) else None
        episode.begin(ids, messages)
        return messages

    def _shortened(self, messages: Messages) -> Messages:
        return [
            one | {"content": self._episode.shortened(one["content"])} if one["role"] == "tool" else one
            for one in messages
        ]

    def _cannot_fit(self, messages: Messages) -> bool:
        """By its characters alone, so that a huge text is never tokenized."""
        characters = sum(len(message_text(message)) for message in messages)
        return characters > MAX_TOKEN_CHARACTERS * self._episode.limits.context

    def _at_limit(self) -> tuple[FinishedTurn, TokenUsage]:
        """First an empty answer, with which most agents end and give their reward. Then errors."""
        self._episode.truncated = True
        if self._refusals:
            raise ApiError(
                "This episode has reached its limit of turns or tokens.", code="context_length_exceeded"
            )
        self._refusals = 1
        return FinishedTurn({"role": "assistant", "content": ""}, True), TokenUsage(0, 0)

    def _identity(self, message: dict[str, Any]) -> tuple:
        """Clients drop the reasoning of our answers, and spell their calls in their own way, but keep the ids."""
        if ids := tuple(call.get("id") for call in message.get("tool_calls") or ()):
            return message["role"], ids
        content = message["content"]
        if message["role"] == "assistant":
            content = content.rpartition(self._episode.dialogue.reader.syntax.closing)[2]
        return message["role"], hashlib.sha256(content.strip().encode(errors="replace")).digest()
