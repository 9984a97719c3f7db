"""A policy behind OpenAI's API: /v1/models, /v1/completions, /v1/chat/completions and /v1/responses."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..data import stop_token_ids
from ..data.dialogue import Dialogue
from ..data.encode import ExampleEncoder, refuse_losses
from ..data.example import BrokenRow, Messages
from ..data.formats import RawExample
from ..engines.messages import SamplingParams
from ..openai_api.app import ApiError, Events, Handler, Json, parse_body
from ..openai_api.chat import FinishedTurn, TokenUsage, answer_choice, answer_head, chat_answer
from ..openai_api.protocol import (
    MAX_CHOICES,
    ChatCompletionRequest,
    CompletionRequest,
    SamplingFields,
    refusal_of,
)
from ..openai_api.responses import ResponsesRequest, response_answer
from .batcher import RequestBatcher
from .target import ServedModel
from .text import StreamedText

_COMPLETION_TOKENS = 16  # OpenAI's default; a chat's answer may fill the context
_LOWEST_TEMPERATURE = 1e-5  # below it the logits could overflow, and sampling is greedy anyway


@dataclass(frozen=True)
class _Work:
    request: SamplingFields
    prompts: Sequence[np.ndarray]
    sampling: SamplingParams
    continues: bool  # whether the answer goes on with the prompt's text, or opens a message

    @property
    def chat(self) -> bool:
        return isinstance(self.request, ChatCompletionRequest)

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.request.n

    def usage(self, drawn: int) -> TokenUsage:
        return TokenUsage(sum(map(len, self.prompts)), drawn)


class _Piece(NamedTuple):
    """What one token adds to a choice."""

    choice: int
    text: str
    finish: str | None
    token: int


class PolicyService:
    def __init__(self, target: ServedModel, tokenizer: Any, batcher: RequestBatcher) -> None:
        self._target, self._tokenizer, self._batcher = target, tokenizer, batcher
        self._encoder = ExampleEncoder(tokenizer, pairs=False)
        self._dialogue = Dialogue(tokenizer, stop_token_ids(tokenizer, target.stop_ids))
        self._vocab = min(len(tokenizer), target.spec.shape.vocab or len(tokenizer))
        self._card = {
            "id": target.name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "rlhf-ray",
        }
        self.routes: dict[str, tuple[str, Handler]] = {
            "/v1/models": ("GET", self._models),
            f"/v1/models/{target.name}".rstrip("/"): ("GET", self._model),
            "/v1/completions": ("POST", self._completions),
            "/v1/chat/completions": ("POST", self._chat_completions),
            "/v1/responses": ("POST", self._responses),
        }

    @property
    def healthy(self) -> bool:
        return self._batcher.alive

    async def _models(self, body: bytes) -> Json:
        return {"object": "list", "data": [await self._model(body)]}

    async def _model(self, _: bytes) -> Json:
        return self._card | {"max_model_len": self._target.context}

    async def _completions(self, body: bytes) -> Json | Events:
        return await self._answer(await asyncio.to_thread(self._read_completion, body))

    async def _chat_completions(self, body: bytes) -> Json | Events:
        request = await asyncio.to_thread(parse_body, ChatCompletionRequest, body)
        work = await asyncio.to_thread(self._read_chat, request)
        if not request.schemas:
            return await self._answer(work)
        return chat_answer(request, self._target.name, *await self._turns(request, work))

    async def _responses(self, body: bytes) -> Json | Events:
        request = await asyncio.to_thread(parse_body, ResponsesRequest, body)
        chat = await asyncio.to_thread(request.as_chat)
        (turn,), usage = await self._turns(chat, await asyncio.to_thread(self._read_chat, chat))
        return response_answer(request, self._target.name, turn, usage)

    async def _turns(
        self, request: ChatCompletionRequest, work: _Work
    ) -> tuple[list[FinishedTurn], TokenUsage]:
        """Calls are read from a whole turn, as in training."""
        pieces, turns = await self._all_pieces(work), []
        for own in pieces:
            reply = self._dialogue.reply(
                [piece.token for piece in own], request.schemas, uuid.uuid4().hex, request.stop
            )
            turns.append(FinishedTurn.of(reply, own[-1].finish == "length"))
        return turns, work.usage(sum(map(len, pieces)))

    def _read_completion(self, body: bytes) -> _Work:
        request = parse_body(CompletionRequest, body)
        self._check_model(request)
        if (choices := len(request.prompt) * request.n) > MAX_CHOICES:
            raise ApiError(
                f"Prompts times n is {choices}, and a request may have {MAX_CHOICES} choices.", "n"
            )
        prompts = [
            self._fitted(self._encode(one, {}) if isinstance(one, str) else one, request.max_tokens, "prompt")
            for one in request.prompt
        ]
        return _Work(
            request, prompts, self._sampling(request, request.max_tokens or _COMPLETION_TOKENS), True
        )

    def _read_chat(self, request: ChatCompletionRequest) -> _Work:
        self._check_model(request)
        if not self._tokenizer.chat_template:
            raise ApiError(f"{self._target.name} has no chat template. Use /v1/completions.", "messages")
        messages, new = request.conversation(), request.token_limit
        try:
            _ = request.schemas and self._dialogue.parser
        except BrokenRow as error:
            raise refusal_of(error, "tools") from None
        prompt = self._fitted(self._encode(messages, request.template_kwargs), new, "messages")
        sampling = self._sampling(request, new or self._target.context)
        return _Work(request, [prompt], sampling, messages[-1]["role"] == "assistant")

    def _check_model(self, request: SamplingFields) -> None:
        if request.model not in (None, self._target.name):
            message = f"There is no model {request.model!r:.200}. This server has {self._target.name!r}."
            raise ApiError(message, "model", status=404, code="model_not_found")

    def _encode(self, prompt: str | Messages, switches: dict[str, Any]) -> list[int]:
        """Through the encoder of training data, so that the model sees the special tokens it was trained on."""
        try:
            _, marked = self._encoder.mark(RawExample(prompt, (), {}, switches))
            refuse_losses(marked)
        except BrokenRow as error:
            raise refusal_of(error, "prompt" if isinstance(prompt, str) else "messages") from None
        return self._encoder.encode(marked)[0].ids.tolist()

    def _fitted(self, ids: list[int], new: int | None, param: str) -> np.ndarray:
        context = self._target.context
        if not ids:
            raise ApiError(f"{param} has no tokens.", param)
        if len(ids) + (new or 1) > context:
            raise ApiError(
                f"The context has {context} tokens, but the prompt takes {len(ids)} and the answer "
                f"{new or 'at least 1'}. Shorten the prompt, or lower max_tokens.",
                param,
                code="context_length_exceeded",
            )
        if not 0 <= min(ids) <= max(ids) < self._vocab:
            raise ApiError(f"{param} has a token id outside 0 to {self._vocab - 1}.", param)
        return np.array(ids, np.int32)

    def _sampling(self, request: SamplingFields, max_new_tokens: int) -> SamplingParams:
        turn_end = self._encoder.turn_end.token if isinstance(request, ChatCompletionRequest) else None
        return SamplingParams(
            max_new_tokens,
            temperature=request.temperature if request.temperature >= _LOWEST_TEMPERATURE else 0.0,
            top_k=max(request.top_k, 0),
            top_p=request.top_p,
            stop_ids=stop_token_ids(self._tokenizer, self._target.stop_ids, [turn_end]),
            vocab=self._vocab,
        )

    async def _answer(self, work: _Work) -> Json | Events:
        head = answer_head(self._target.name, work.chat, work.request.stream)
        return self._stream(work, head) if work.request.stream else head | await self._whole(work)

    async def _all_pieces(self, work: _Work) -> list[list[_Piece]]:
        pieces: list[list[_Piece]] = [[] for _ in range(work.choices)]
        async for piece in self._pieces(work):
            pieces[piece.choice].append(piece)
        return pieces

    async def _whole(self, work: _Work) -> Json:
        pieces, choices = await self._all_pieces(work), []
        for index, own in enumerate(pieces):
            text = "".join(piece.text for piece in own)
            content = {"message": {"role": "assistant", "content": text}} if work.chat else {"text": text}
            choices.append(answer_choice(index, content, own[-1].finish))
        return {"choices": choices, "usage": work.usage(sum(map(len, pieces))).to_json()}

    async def _stream(self, work: _Work, head: Json) -> Events:
        for index in range(work.choices if work.chat else 0):
            yield head | {
                "choices": [answer_choice(index, {"delta": {"role": "assistant", "content": ""}}, None)]
            }
        drawn = 0
        async with aclosing(self._pieces(work)) as pieces:
            async for index, text, finish, _ in pieces:
                drawn += 1
                if text or finish:
                    content = {"delta": {"content": text}} if work.chat else {"text": text}
                    yield head | {"choices": [answer_choice(index, content, finish)]}
        if work.request.stream_options.include_usage:
            yield head | {"choices": [], "usage": work.usage(drawn).to_json()}

    async def _pieces(self, work: _Work) -> AsyncGenerator[_Piece, None]:
        request = work.request
        seed = None if request.seed is None else request.seed % 2**64
        keys = np.random.SeedSequence(seed).generate_state(request.n, np.uint64).tolist()
        leads: list[list[int]] = [prompt.tolist() if work.continues else [] for prompt in work.prompts]
        answers = [StreamedText(self._tokenizer, request.stop, lead) for lead in leads for _ in keys]
        with self._batcher.generating(work.prompts, keys, work.sampling) as samples:
            while samples.running:
                index, token = await samples.next()
                answer = answers[index]
                text = "" if token.finish == "stop" else answer.add(token.token)
                if token.finish or answer.stopped:
                    samples.end(index)
                    text += answer.finish()
                yield _Piece(index, text, "stop" if answer.stopped else token.finish, token.token)
