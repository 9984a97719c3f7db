"""A reward model behind /get_reward, in OpenRLHF's protocol."""

import asyncio
import math
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from planner.geometry.layout import Placement

from ..data.rows.encode import MAX_TEXT_CHARACTERS
from ..engines.infer import infer
from ..engines.messages import TokenBatch
from ..engines.replica import Replica
from ..openai_api.app import ApiError, Handler, Json, parse_body
from ..rewards.models import classifier_scores, fitted_ids, query_ids
from .target import ServedModel

MAX_QUERIES = 8192  # in one request


class _Request(BaseModel):
    model_config = ConfigDict(extra="forbid")

    query: list[Annotated[str, Field(max_length=MAX_TEXT_CHARACTERS)]]
    prompts: Any = None  # the protocol's, for rewards that compare: a query begins with its prompt
    labels: Any = None


class RewardService:
    """Requests that arrive while the model is busy share its next batch."""

    healthy = True

    def __init__(self, target: ServedModel, tokenizer: Any, replica: Replica) -> None:
        self._target, self._tokenizer, self._replica = target, tokenizer, replica
        self._waiting: deque[tuple[list[np.ndarray], Future[list[float]]]] = deque()
        self._thread = ThreadPoolExecutor(1, "scorer")
        self.routes: dict[str, tuple[str, Handler]] = {"/get_reward": ("POST", self._get_reward)}

    async def _get_reward(self, body: bytes) -> Json:
        result: Future[list[float]] = Future()
        whole = await asyncio.to_thread(self._read, body)
        context = self._target.context
        self._waiting.append((fitted_ids(whole, self._tokenizer, context), result))
        self._thread.submit(self._score_waiting)
        rewards = [score if math.isfinite(score) else None for score in await asyncio.wrap_future(result)]
        inputs_cut = [float(len(ids) > context) for ids in whole]
        return {"rewards": rewards, "scores": rewards, "extra_logs": {"inputs_cut": inputs_cut}}

    def _read(self, body: bytes) -> list[np.ndarray]:
        queries = parse_body(_Request, body).query
        if len(queries) > MAX_QUERIES:
            message = f"There are {len(queries)} queries, and a request may have {MAX_QUERIES}."
            raise ApiError(message, "query", status=413)
        sequences = query_ids(queries, self._tokenizer, self._target.spec.scores_at_turn_end)
        vocab = self._target.spec.shape.vocab or len(self._tokenizer)
        for index, ids in enumerate(sequences):
            if not len(ids) or ids.max() >= vocab:
                raise ApiError(f"Query {index} has no tokens, or one that the model lacks.", "query")
        return sequences

    def _score_waiting(self) -> None:
        taken = [self._waiting.popleft() for _ in range(len(self._waiting))]
        taken = [(own, result) for own, result in taken if result.set_running_or_notify_cancel()]
        try:
            scores = iter(self._score([ids for own, _ in taken for ids in own]))
        except Exception as error:
            for _, result in taken:
                result.set_exception(error)
        else:
            for own, result in taken:
                result.set_result([next(scores) for _ in own])

    def _score(self, tokens: list[np.ndarray]) -> list[float]:
        if not tokens:
            return []
        sequences = TokenBatch(tokens, [np.zeros(len(ids), bool) for ids in tokens], np.arange(len(tokens)))
        found = infer(self._replica, sequences, "scores", Placement(range(1)))
        assert self._target.label is not None
        return classifier_scores([found[index] for index in range(len(tokens))], self._target.label).tolist()
