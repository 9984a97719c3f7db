"""One episode of the user's own agent: its requests, as turns on exact tokens.

A request that sends back an earlier conversation with our answer to it goes on from the tokens that were sampled
then. Any other opens a fresh context in the same sample.
"""

import asyncio
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from ..data.example import BrokenRow, Messages
from ..openai_api.app import ApiError, Events, Handler, Json, parse_body
from ..openai_api.chat import FinishedTurn, TokenUsage, chat_answer
from ..openai_api.protocol import ChatCompletionRequest, refusal_of
from ..openai_api.responses import ResponsesRequest, response_answer
from .episode import Episode, EpisodeFailure
from .process_pool import UserProcess

RETRYING = ContextVar("retrying", default=False)  # whether the request at hand says that it is a repeat


@dataclass(frozen=True)
class _Exchange:
    messages: Messages  # of the request
    kwargs: dict[str, Any]
    history: list[tuple]  # what identifies those messages, and then the answer
    context: list[int]  # with the answer


class AgentSession:
    healthy = True

    def __init__(self, episode: Episode, model: str) -> None:
        self._episode, self._model = episode, model
        self._requests: asyncio.Queue[tuple[ChatCompletionRequest, asyncio.Future]] = asyncio.Queue()
        self._exchanges: list[_Exchange] = []
        self._open: dict[bytes, asyncio.Future] = {}  # by body, the answers that are awaited
        self._refusals = 0  # of turns beyond a limit
        self.routes: dict[str, tuple[str, Handler]] = {
            "/v1/models": ("GET", self._models),
            "/v1/chat/completions": ("POST", self._chat_completions),
            "/v1/responses": ("POST", self._responses),
        }

    async def serve(self, agent: asyncio.Task, process: UserProcess, timeout: float) -> None:
        """Answers one request at a time, until the agent returns. Only its own time between them is limited."""
        request: asyncio.Task | None = None
        try:
            while not agent.done():
                request = asyncio.create_task(self._requests.get())
                await asyncio.wait([agent, request], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
                if not request.done() and not agent.done():
                    agent.cancel()
                    raise EpisodeFailure(await process.time_out("The agent", timeout))
                if request.done():
                    asked, answer = request.result()
                    try:
                        answer.set_result(await self._take_turn(asked))
                    except ApiError as error:
                        answer.set_result(error)
                        if self._refusals > self._episode.limits.turns:
                            return  # it does not give up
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
        if not (RETRYING.get() and body in self._open):  # a client may tire of waiting for a paused episode
            self._open[body] = asyncio.get_running_loop().create_future()
            self._requests.put_nowait((request, self._open[body]))
        await asyncio.wait([awaited := self._open[body]])
        answer = ApiError("This episode has ended.") if awaited.cancelled() else awaited.result()
        if isinstance(answer, ApiError):
            raise answer
        return answer

    async def _take_turn(self, request: ChatCompletionRequest) -> tuple[FinishedTurn, TokenUsage]:
        episode, messages = self._episode, request.conversation()
        kwargs = {key: value for key, value in episode.example.template_kwargs.items() if key != "tools"}
        kwargs |= request.template_kwargs
        history = [_identity(message) for message in messages]
        try:
            _ = request.schemas and episode.dialogue.parser
            fits = not episode.exhausted and self._show(messages, kwargs, history)
        except BrokenRow as error:
            raise refusal_of(error, "messages") from None
        if not fits:
            return self._at_limit()
        reply, drawn, cut = await episode.sample(request.schemas, request.token_limit, request.stop)
        turn, context = FinishedTurn.of(reply, cut), episode.context
        episode.truncated = cut
        self._exchanges.append(_Exchange(messages, kwargs, [*history, _identity(turn.message)], context))
        return turn, TokenUsage(len(context) - drawn, drawn)

    def _show(self, messages: Messages, kwargs: dict[str, Any], history: list[tuple]) -> bool:
        episode, dialogue = self._episode, self._episode.dialogue
        matching = (
            one
            for one in reversed(self._exchanges)
            if (one.kwargs, one.history) == (kwargs, history[: len(one.history)])
        )
        earlier = max(matching, key=lambda one: len(one.history), default=None)
        most = episode.limits.observation

        def shortened(shown: Messages) -> Messages:
            return [
                one | {"content": dialogue.shortened(one["content"], most)} if one["role"] == "tool" else one
                for one in shown
            ]

        if earlier is None or messages[-1]["role"] == "assistant":
            ids = dialogue.opening(whole := shortened(messages), kwargs)
            if self._exchanges:
                return episode.show(ids, whole, fresh=True)
            episode.begin(ids, whole)
            return True
        new = shortened(messages[len(earlier.history) :])
        opening = next(
            one for one in self._exchanges if one.history == earlier.history[: len(one.history)]
        ).messages
        ids = dialogue.observation(opening, kwargs, earlier.context[-1], new)
        if earlier is self._exchanges[-1]:
            return episode.show(ids, new)
        return episode.show(earlier.context + ids, messages[: len(earlier.history)] + new, fresh=True)

    def _at_limit(self) -> tuple[FinishedTurn, TokenUsage]:
        """First an empty answer, with which most agents end and give their reward. Then errors."""
        self._episode.truncated = True
        self._refusals += 1
        if self._refusals > 1:
            raise ApiError(
                "This episode has reached its limit of turns or tokens.", code="context_length_exceeded"
            )
        return FinishedTurn({"role": "assistant", "content": ""}, True), TokenUsage(0, 0)


def _identity(message: dict[str, Any]) -> tuple:
    """Clients drop the reasoning of our answers, and spell their calls in their own way, but keep the calls' ids."""
    if ids := tuple(call.get("id") for call in message.get("tool_calls") or ()):
        return message["role"], ids
    content = (
        message["content"].rpartition("</think>")[2] if message["role"] == "assistant" else message["content"]
    )
    return message["role"], content.strip()
