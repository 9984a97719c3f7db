"""The API as one episode's agent sees it.

Invariants:

- Requests are answered one at a time, in the order that they came.
- Only the agent's own time from one turn to the next is limited. A request that is refused as wrong gains it none.
- A client's retry gets the answer to its first try, and takes no second turn.
"""

import asyncio
import hashlib
import time
from contextvars import ContextVar
from typing import NamedTuple

from ..openai_api.app import ApiError, Events, Handler, Json
from ..openai_api.chat import FinishedTurn, TokenUsage, chat_answer
from ..openai_api.protocol import ChatCompletionRequest
from ..openai_api.responses import ResponsesRequest, response_answer
from .agent_requests import AgentRequest, RequestReader
from .agent_turns import AgentTurns
from .episode import Episode
from .process_pool import UserCodeFailure, UserProcess
from .results import AgentResult
from .summary import OWN_LIMIT

# Whether the request at hand says that it is a repeat.
RETRYING = ContextVar("retrying", default=False)


class _WaitingRequest(NamedTuple):
    kind: type[AgentRequest]
    body: bytes
    answer: asyncio.Future  # of an _Answer or an ApiError


class _Answer(NamedTuple):
    request: AgentRequest
    turn: FinishedTurn
    usage: TokenUsage


class AgentSession:
    """The service behind one episode's API key."""

    healthy = True

    def __init__(self, episode: Episode, model: str, title: str) -> None:
        """`title` names the agent in a message."""
        self._title = title
        self._episode = episode
        self._model = model
        self._reader = RequestReader(episode.dialogue.reader.syntax.closing)
        self._turns = AgentTurns(episode, self._reader)
        self._requests: asyncio.Queue[_WaitingRequest] = asyncio.Queue()
        # By the digest of a request's body.
        self._answers: dict[bytes, asyncio.Future] = {}
        self._refusals_at_limit = 0
        self.routes: dict[str, tuple[str, Handler]] = {
            "/v1/models": ("GET", self._list_models),
            "/v1/chat/completions": ("POST", self._create_chat_completion),
            "/v1/responses": ("POST", self._create_response),
        }

    async def serve_agent(self, agent: asyncio.Task, process: UserProcess, timeout: float) -> None:
        """Answers requests until the agent returns. Raises EpisodeFailure if it fails or takes too long."""
        try:
            await self._answer_requests(agent, process, timeout)
        except UserCodeFailure:
            # An agent may well raise when we refuse it a turn.
            has_raised = agent.done() and not agent.cancelled() and process.alive
            if not (self._refusals_at_limit and has_raised):
                raise
        finally:
            agent.cancel()
            for answer in self._answers.values():
                answer.cancel()

    async def _answer_requests(self, agent: asyncio.Task, process: UserProcess, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        last_refusal = ""
        while True:
            waiting = await self._next_request(agent, deadline)
            if waiting is None:
                break
            try:
                waiting.answer.set_result(await self._answer_request(waiting))
                last_refusal = ""
            except ApiError as error:
                waiting.answer.set_result(error)
                if not self._refusals_at_limit:
                    last_refusal = f"\nIts last request was refused: {error}"
                    continue
                self._refusals_at_limit += 1
                if self._refusals_at_limit > self._episode.limits.turns:
                    # The agent does not give up.
                    return
            deadline = time.monotonic() + timeout
        if not agent.done():
            agent.cancel()
            raise UserCodeFailure(await process.time_out(self._title, timeout) + last_refusal)
        result: AgentResult = agent.result()
        self._episode.add_reward(result.reward)
        if result.truncated and not self._episode.summary.cut_by:
            self._episode.summary.cut_by = OWN_LIMIT
        self._episode.summary.metrics = dict(result.metrics)
        self._episode.summary.group_state = result.group_state
        self._episode.summary.rubric_error = result.rubric_error

    async def _next_request(self, agent: asyncio.Task, deadline: float) -> _WaitingRequest | None:
        """None if the agent has returned, or the deadline has passed."""
        seconds_left = deadline - time.monotonic()
        if agent.done() or seconds_left <= 0:
            return None
        request = asyncio.create_task(self._requests.get())
        try:
            await asyncio.wait([agent, request], timeout=seconds_left, return_when=asyncio.FIRST_COMPLETED)
            return request.result() if request.done() else None
        finally:
            request.cancel()

    async def _answer_request(self, waiting: _WaitingRequest) -> _Answer:
        conversation = self._reader.read_request(waiting.kind, waiting.body)
        turn, usage = await self._turns.take_turn(conversation) or self._turn_at_limit()
        return _Answer(conversation.request, turn, usage)

    def _turn_at_limit(self) -> tuple[FinishedTurn, TokenUsage]:
        """First an empty answer, with which most agents end and give their reward. Then errors."""
        self._episode.summary.cut_by = self._episode.reached_limit or self._episode.full_limit
        if self._refusals_at_limit:
            message = "This episode has reached its limit of turns or tokens."
            raise ApiError(message, code="context_length_exceeded")
        self._refusals_at_limit = 1
        return FinishedTurn({"role": "assistant", "content": ""}, True), TokenUsage(0, 0)

    async def _list_models(self, _: bytes) -> Json:
        model = {"id": self._model, "object": "model", "created": 0, "owned_by": "rlhf-ray"}
        return {"object": "list", "data": [model]}

    async def _create_chat_completion(self, body: bytes) -> Json | Events:
        request, turn, usage = await self._wait_for_answer(ChatCompletionRequest, body)
        assert isinstance(request, ChatCompletionRequest)
        return chat_answer(request, self._model, [turn], usage)

    async def _create_response(self, body: bytes) -> Json | Events:
        request, turn, usage = await self._wait_for_answer(ResponsesRequest, body)
        assert isinstance(request, ResponsesRequest)
        # SDKs raise on a response that is `incomplete`.
        return response_answer(request, self._model, turn._replace(cut=False), usage)

    async def _wait_for_answer(self, kind: type[AgentRequest], body: bytes) -> _Answer:
        digest = hashlib.sha256(body).digest()
        # A client may tire of waiting for a paused episode.
        is_retry = RETRYING.get() and digest in self._answers
        if not is_retry:
            self._answers[digest] = asyncio.get_running_loop().create_future()
            self._requests.put_nowait(_WaitingRequest(kind, body, self._answers[digest]))
        awaited = self._answers[digest]
        await asyncio.wait([awaited])
        if awaited.cancelled():
            raise ApiError("This episode has ended.")
        answer = awaited.result()
        if isinstance(answer, ApiError):
            raise answer
        return answer
