"""A policy behind OpenAI's API: /v1/models, /v1/completions, /v1/chat/completions and /v1/responses."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..data import stop_token_ids
from ..data.dialects.formats import RawExample
from ..data.example import BrokenRow, Messages
from ..data.responses.dialogue import Dialogue
from ..data.responses.replies import ReplyStart
from ..data.rows.encode import ExampleEncoder
from ..data.templates.image_markup import image_inputs, markup_of, readable_ids
from ..data.templates.image_parts import images_of
from ..engines.generation.protocol import TokenScores
from ..engines.messages import SamplingParams, StopStrings
from ..images.tokens import ImageInput
from ..openai_api.app import ApiError, Events, Handler, Json, parse_body
from ..openai_api.chat import FinishedTurn, TokenUsage, answer_choice, answer_head, chat_answer
from ..openai_api.protocol import (
    MAX_CHOICES,
    ChatCompletionRequest,
    SamplingFields,
    refusal_of,
)
from ..openai_api.responses import response_answer
from .batcher import RequestBatcher
from .constraints.grammar import Unenforceable
from .constraints.guides import GrammarGuide, TokenVocabulary
from .constraints.replies import reply_grammar
from .logprobs import LogprobWriter
from .requests import ServedChat, ServedCompletion, ServedResponses
from .target import ServedModel
from .text import StreamedMessage, StreamedText

_COMPLETION_TOKENS = 16  # OpenAI's default; a chat's answer may fill the context
_LOWEST_TEMPERATURE = 1e-5  # below it the logits could overflow, and sampling is greedy anyway
_PROMPT_END_TOKENS = 32  # more than a closing tag and the blanks after it


@dataclass(frozen=True)
class _Work:
    request: SamplingFields
    prompts: Sequence[np.ndarray]
    sampling: SamplingParams
    stop_strings: StopStrings | None  # the request's own
    start: ReplyStart
    alternatives: int | None = None  # to list beside each token's log-prob; None for no log-probs
    guides: Sequence[GrammarGuide] = ()  # one for each choice, if they are constrained
    images: Sequence[ImageInput] = ()

    @property
    def is_json(self) -> bool:
        return isinstance(self.request, ServedChat) and self.request.answer_schema is not None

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
    texts: dict[str, str]  # by field: `content`, or in a chat also `reasoning_content`
    finish: str | None
    token: int
    scores: list[TokenScores]  # of the token, if they are wanted and it is no stop token


class PolicyService:
    def __init__(self, target: ServedModel, tokenizer: Any, batcher: RequestBatcher) -> None:
        self._target, self._tokenizer, self._batcher = target, tokenizer, batcher
        self._encoder = ExampleEncoder(tokenizer, pairs=False)
        habits = target.habits
        self._dialogue = Dialogue(tokenizer, stop_token_ids(tokenizer, target.stop_ids), habits.tool_format)
        self._reader = self._dialogue.reader
        self._run_stops = self._stop_strings(habits.stop)
        # A chat's text keeps the markup that tells its reasoning from its answer, until those have been dealt.
        markup = self._reader.own_syntax.tags if self._reader.own_syntax else ()
        self._skipped_in_chat = {id for id, text in self._reader.skipped.items() if text not in markup}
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

    @cached_property
    def _vocabulary(self) -> TokenVocabulary:
        return TokenVocabulary(self._tokenizer, self._vocab, self._dialogue.end_token)

    async def _models(self, body: bytes) -> Json:
        return {"object": "list", "data": [await self._model(body)]}

    async def _model(self, _: bytes) -> Json:
        return self._card | {"max_model_len": self._target.context}

    async def _completions(self, body: bytes) -> Json | Events:
        return await self._answer(await asyncio.to_thread(self._read_completion, body))

    async def _chat_completions(self, body: bytes) -> Json | Events:
        request = await asyncio.to_thread(parse_body, ServedChat, body)
        work = await asyncio.to_thread(self._read_chat, request)
        if request.stream and not request.schemas:
            return await self._answer(work)
        return chat_answer(request, self._target.name, *await self._turns(request, work))

    async def _responses(self, body: bytes) -> Json | Events:
        request = await asyncio.to_thread(parse_body, ServedResponses, body)
        chat = await asyncio.to_thread(request.as_chat)
        (turn,), usage = await self._turns(chat, await asyncio.to_thread(self._read_chat, chat))
        return response_answer(request, self._target.name, turn, usage)

    async def _turns(
        self, request: ChatCompletionRequest, work: _Work
    ) -> tuple[list[FinishedTurn], TokenUsage]:
        """Each is read as a whole, as in training."""
        pieces, turns = await self._all_pieces(work), []
        for own in pieces:
            ids = [piece.token for piece in own if piece.token not in work.sampling.stop_ids]
            reply = self._reader.read(ids, work.start, request.schemas, uuid.uuid4().hex, request.stop)
            turn = FinishedTurn.of(reply, own[-1].finish == "length")
            only_calls = "tool_calls" in turn.message and not turn.message["content"]
            if work.is_json and not only_calls:
                # The reader would take a tag in one of its strings for markup.
                turn = turn._replace(message=_joined_message(own))
            scores = [each for piece in own for each in piece.scores]
            turns.append(turn._replace(logprobs=self._logprobs(work, self._logprob_writer(), scores)))
        return turns, work.usage(sum(map(len, pieces)))

    def _read_completion(self, body: bytes) -> _Work:
        request = parse_body(ServedCompletion, body)
        self._check_model(request)
        if (choices := len(request.prompt) * request.n) > MAX_CHOICES:
            raise ApiError(
                f"Prompts times n is {choices}, and a request may have {MAX_CHOICES} choices.", "n"
            )
        prompts = [
            self._fitted(
                self._encode_text(one) if isinstance(one, str) else one, request.max_tokens, "prompt"
            )
            for one in request.prompt
        ]
        sampling = self._sampling(request, request.max_tokens or _COMPLETION_TOKENS)
        work = _Work(request, prompts, sampling, self._stop_strings(request.stop), ReplyStart(continues=True))
        return self._with_logprobs(work, request.logprobs)

    def _read_chat(self, request: ServedChat) -> _Work:
        self._check_model(request)
        if not self._tokenizer.chat_template:
            raise ApiError(f"{self._target.name} has no chat template. Use /v1/completions.", "messages")
        try:
            _ = request.schemas and self._reader.call_format
        except BrokenRow as error:
            raise refusal_of(error, "tools") from None
        messages = request.conversation()
        ids = self._encode_chat(messages, request.template_kwargs)
        prompt = self._fitted(ids, request.token_limit, "messages")
        sampling = self._sampling(request, request.token_limit or self._target.context)
        start = self._reader.start_after(ids, messages)
        images = image_inputs(self._tokenizer, images_of(messages))
        work = _Work(request, [prompt], sampling, self._stop_strings(request.stop), start, images=images)
        if request.forces_call or request.response_format:
            work = self._with_guides(work, request)
        return self._with_logprobs(work, request.alternatives)

    def _with_logprobs(self, work: _Work, alternatives: int | None) -> _Work:
        if alternatives is not None:
            # This takes a while, and may refuse the request.
            _ = self._vocabulary
        return replace(work, alternatives=alternatives)

    def _with_guides(self, work: _Work, request: ServedChat) -> _Work:
        """Only the end of the turn ends such a reply, since the run's other stops could cut it short."""
        reader = self._reader
        param = "tools" if request.forces_call else "response_format"
        prompt_end = reader.decode(work.prompts[0][-_PROMPT_END_TOKENS:].tolist())
        try:
            grammar = reply_grammar(request, reader, self._vocabulary.markers, work.start, prompt_end)
        except Unenforceable as error:
            raise ApiError(f"{param} cannot be enforced: {error}.", param) from None
        ends = {*reader.ends, self._dialogue.end_token, reader.call_end if request.schemas else None}
        stop_ids = tuple(id for id in work.sampling.stop_ids if id in ends)
        if not stop_ids:
            raise ApiError(f"{param} cannot be enforced: the model has no token that ends a turn.", param)
        guides = self._vocabulary.make_guides(grammar, request.n, stop_ids, param)
        sampling = replace(work.sampling, stop_ids=stop_ids, stop_strings=None)
        return replace(work, sampling=sampling, guides=guides)

    def _logprob_writer(self) -> LogprobWriter:
        return LogprobWriter(lambda token: self._vocabulary.token_bytes(token), self._reader.skipped)

    def _logprobs(self, work: _Work, writer: LogprobWriter, scores: list[TokenScores]) -> Json | None:
        if work.alternatives is None:
            return None
        return writer.for_chat(scores) if work.chat else writer.for_completion(scores)

    def _check_model(self, request: SamplingFields) -> None:
        if request.model not in (None, self._target.name):
            message = f"There is no model {request.model!r:.200}. This server has {self._target.name!r}."
            raise ApiError(message, "model", status=404, code="model_not_found")

    def _encode_text(self, prompt: str) -> list[int]:
        """Through the encoder of training data, so that the model sees the special tokens it was trained on."""
        try:
            _, marked = self._encoder.mark(RawExample(prompt, (), {}, {}))
        except BrokenRow as error:
            raise refusal_of(error, "prompt") from None
        return self._encoder.encode(marked)[0].ids.tolist()

    def _encode_chat(self, messages: Messages, template_kwargs: dict[str, Any]) -> list[int]:
        """What a request leaves open is as the run had it."""
        habits = self._target.habits
        if habits.system_prompt is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": habits.system_prompt}, *messages]
        try:
            return self._dialogue.opening(messages, habits.template_kwargs | template_kwargs)
        except BrokenRow as error:
            raise refusal_of(error, "messages") from None

    def _stop_strings(self, strings: Sequence[str]) -> StopStrings | None:
        return StopStrings(*self._dialogue.stop_finder.pieces(strings)) if strings else None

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
        # Only our own encoding of messages may have an image's ids, which are negative.
        if (param != "messages" and min(ids) < 0) or max(ids) >= self._vocab:
            raise ApiError(f"{param} has a token id outside 0 to {self._vocab - 1}.", param)
        return np.array(ids, np.int32)

    def _sampling(self, request: SamplingFields, max_new_tokens: int) -> SamplingParams:
        markup = markup_of(self._tokenizer)
        ends = []
        if isinstance(request, ChatCompletionRequest):
            ends = [self._reader.turn_end, self._reader.call_end if request.schemas else None]
        return SamplingParams(
            max_new_tokens,
            temperature=request.temperature if request.temperature >= _LOWEST_TEMPERATURE else 0.0,
            top_k=max(request.top_k, 0),
            top_p=request.top_p,
            stop_ids=stop_token_ids(self._tokenizer, self._target.stop_ids, ends),
            vocab=self._vocab,
            placeholder_ids=markup.placeholder_ids if markup else (),
            stop_strings=self._run_stops,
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
        """Of a completion."""
        pieces, choices = await self._all_pieces(work), []
        for index, own in enumerate(pieces):
            text = "".join(piece.texts.get("content", "") for piece in own)
            scores = [each for piece in own for each in piece.scores]
            logprobs = self._logprobs(work, self._logprob_writer(), scores)
            choices.append(answer_choice(index, {"text": text}, own[-1].finish, logprobs))
        return {"choices": choices, "usage": work.usage(sum(map(len, pieces))).to_json()}

    async def _stream(self, work: _Work, head: Json) -> Events:
        for index in range(work.choices if work.chat else 0):
            yield head | {
                "choices": [answer_choice(index, {"delta": {"role": "assistant", "content": ""}}, None)]
            }
        drawn = 0
        writers = [self._logprob_writer() for _ in range(work.choices)]
        async with aclosing(self._pieces(work)) as pieces:
            async for index, texts, finish, _, scores in pieces:
                drawn += 1
                if texts or finish or scores:
                    texts = texts or {"content": ""}
                    content = {"delta": texts} if work.chat else {"text": texts["content"]}
                    logprobs = self._logprobs(work, writers[index], scores)
                    yield head | {"choices": [answer_choice(index, content, finish, logprobs)]}
        if work.request.stream_options.include_usage:
            yield head | {"choices": [], "usage": work.usage(drawn).to_json()}

    async def _pieces(self, work: _Work) -> AsyncGenerator[_Piece, None]:
        request = work.request
        seed = None if request.seed is None else request.seed % 2**64
        keys = np.random.SeedSequence(seed).generate_state(request.n, np.uint64).tolist()
        leads: list[list[int]] = [
            readable_ids(self._tokenizer, prompt) if work.start.continues else [] for prompt in work.prompts
        ]
        skipped = self._skipped_in_chat if work.chat else self._reader.skipped
        answers = [StreamedText(self._tokenizer, request.stop, lead, skipped) for lead in leads for _ in keys]
        messages = [StreamedMessage(self._reader, work.start, work.is_json) for _ in answers]
        with self._batcher.generating(
            work.prompts, keys, work.sampling, work.stop_strings, work.guides, work.alternatives, work.images
        ) as samples:
            while samples.running:
                index, token = await samples.next()
                answer = answers[index]
                is_stop = token.token in work.sampling.stop_ids
                if is_stop and work.guides and work.guides[index].failure:
                    raise ApiError(f"The schema could not be enforced: {work.guides[index].failure}.")
                text = "" if is_stop else answer.add(token.token)
                finish = "stop" if answer.stopped else token.finish
                if finish:
                    samples.end(index)
                    text += answer.finish()
                    finish = "stop" if answer.stopped else finish
                texts = {"content": text} if text else {}
                if work.chat:
                    texts = messages[index].add(text, is_last=bool(finish))
                scores = [token.scores] if token.scores and not is_stop else []
                yield _Piece(index, texts, finish, token.token, scores)


def _joined_message(pieces: Sequence[_Piece]) -> Json:
    message = {"role": "assistant", "content": ""}
    for piece in pieces:
        for field, text in piece.texts.items():
            message[field] = message.get(field, "") + text
    return message
