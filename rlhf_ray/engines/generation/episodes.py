"""Samples of many turns. Loads no torch.

Episodes are played elsewhere, by a source that asks for one turn at a time. Invariants:

- An engine sees only those turns, each as a request whose prompt it has mostly cached.
- An episode that waits for a tool holds up no other.
- Only a replica's first rank talks to the source, and it tells the other ranks, so all give their engines the same.
"""

from array import array
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, Protocol

import numpy as np

from ...images.tokens import ImageInput
from ..messages import EpisodeState, Response
from .protocol import MAX_STOP_TOKENS, GenerationRequest

# Between two messages to a replica's other ranks, while all its episodes wait.
_IDLE_SECONDS = 1.0
# The same, where other replicas wait for each of its passes.
_LOCKSTEP_IDLE_SECONDS = 0.001
_NO_BUDGET = 2**31

# Adds requests to an engine, runs it for a while, and gives the responses that have ended.
EngineTurn = Callable[[list[GenerationRequest]], list[Response]]
# Has a replica's first rank call a function, and gives its result to every rank.
AskFirstRank = Callable[[Callable[[], Any]], Any]
EncodeImages = Callable[[Sequence[ImageInput]], Sequence[ImageInput]]


class EpisodeSource(Protocol):
    """Where episodes are played."""

    def advance(
        self, row: int, key: int, drawn: np.ndarray, seen: np.ndarray | None, pause: bool
    ) -> Future[EpisodeState]:
        """Gives an episode all tokens ever drawn for it, so that any replica may ask, and ask again.

        An episode that the source does not know is played from its start. It keeps the drawn tokens for as long as
        it agrees with the tokens that it had `seen` before. With `pause`, no more will come for a while.
        """

    def release(self, key: int) -> None:
        """Forgets an ended episode, for which nobody will ask again."""


class EpisodeAccess(NamedTuple):
    """What a round needs to play its samples as episodes."""

    source: EpisodeSource
    max_tokens: int  # after a row's prompt
    rows: Sequence[int] = ()  # by a sample's index
    seen: Mapping[int, np.ndarray] = {}  # likewise, of samples that resume
    plain_rows: frozenset[int] = frozenset()  # whose samples are no episodes, and go straight to the engine
    # Gives the images that episodes bring their features, which later calls then have too.
    encode_images: EncodeImages | None = None


@dataclass
class _PlayingEpisode:
    request: GenerationRequest  # as the call made it
    key: int
    budget: int  # what it may still draw in this round
    drawn: array  # all its tokens, with those of earlier rounds
    turns: list[Response] = field(default_factory=list)  # of this round
    last_state: EpisodeState | None = None  # on the first rank, once it leaves
    images: tuple[ImageInput, ...] = ()  # on the first rank: those that it has brought


class _LoopNews(NamedTuple):
    """What has come back from the source."""

    turns: list[GenerationRequest]  # to draw
    leaving: list[int]  # the samples that have ended or used up their budget


class EpisodeLoop:
    """Stands between a replica's share of the samples and its engine's session, with the methods of the latter.

    Only a rank that `leads` gives real responses. It calls `idle` when it has nothing to draw, if other replicas wait
    for that.
    """

    def __init__(
        self,
        access: EpisodeAccess,
        *,
        turn: EngineTurn,
        withdraw: Callable[[], list[Response]],
        ask_first_rank: AskFirstRank,
        leads: bool,
        idle: Callable[[], None] | None,
    ) -> None:
        self._access = access
        self._turn_engine = turn
        self._withdraw_from_engine = withdraw
        self._ask_first_rank = ask_first_rank
        self._leads = leads
        self._idle = idle
        self._playing: dict[int, _PlayingEpisode] = {}
        self._answers: SimpleQueue[tuple[int, Future[EpisodeState]]] = SimpleQueue()
        self._turns_in_engine = 0

    def turn(self, requests: list[GenerationRequest]) -> list[Response]:
        plain = []
        for request in requests:
            if self._access.rows[request.ids[0]] in self._access.plain_rows:
                plain.append(request)
                self._turns_in_engine += len(request.ids)
            else:
                self._begin_episodes(request)
        news: _LoopNews = self._ask_first_rank(self._collect_news)
        self._turns_in_engine += len(news.turns)
        ended = []
        if self._turns_in_engine:
            for turn in self._turn_engine(plain + news.turns):
                self._turns_in_engine -= 1
                if turn.index in self._playing:
                    self._finish_turn(turn)
                else:
                    ended.append(turn)
        elif self._idle:
            self._idle()
        return ended + [self._take_response(id) for id in news.leaving]

    def withdraw(self) -> list[Response]:
        """Pauses every episode. A tool that is running goes on, and the next replica to ask gets its result."""
        plain = []
        if self._turns_in_engine:
            for turn in self._withdraw_from_engine():
                if turn.index in self._playing:
                    self._playing[turn.index].turns.append(turn)
                else:
                    plain.append(turn)
        return plain + [self._take_response(id) for id in list(self._playing)]

    def _begin_episodes(self, request: GenerationRequest) -> None:
        for id, key in zip(request.ids, request.keys, strict=True):
            budget = request.budgets.get(id, _NO_BUDGET)
            self._playing[id] = _PlayingEpisode(request, key, budget, drawn=array("i", request.earlier(id)))
            self._advance_episode(id, seen=self._access.seen.get(id))

    def _finish_turn(self, turn: Response) -> None:
        episode = self._playing[turn.index]
        episode.turns.append(turn)
        episode.drawn.extend(turn.tokens.tolist())
        episode.budget -= len(turn.tokens)
        self._advance_episode(turn.index, seen=None)

    def _advance_episode(self, id: int, seen: np.ndarray | None) -> None:
        if not self._leads:
            return
        episode = self._playing[id]
        drawn = np.array(episode.drawn, np.int32)
        pause = episode.budget <= 0
        answer = self._access.source.advance(self._access.rows[id], episode.key, drawn, seen, pause)
        answer.add_done_callback(lambda done: self._answers.put((id, done)))

    def _collect_news(self) -> _LoopNews:
        """Takes the source's answers. It waits for one only while there is nothing else to do."""
        news = _LoopNews(turns=[], leaving=[])
        wait_seconds = _LOCKSTEP_IDLE_SECONDS if self._idle else _IDLE_SECONDS
        while True:
            has_work = bool(self._turns_in_engine or news.turns or news.leaving)
            try:
                id, answer = self._answers.get(block=not has_work, timeout=wait_seconds)
            except Empty:
                return news
            episode = self._playing[id]
            state = self._with_features(episode, answer.result())
            if state.room and episode.budget:
                news.turns.append(_request_turn(id, episode, state))
            else:
                episode.last_state = state
                news.leaving.append(id)

    def _with_features(self, episode: _PlayingEpisode, state: EpisodeState) -> EpisodeState:
        """An episode's images are only ever added to."""
        new = state.images[len(episode.images) :]
        if new and self._access.encode_images:
            new = tuple(self._access.encode_images(new))
        episode.images += new
        return replace(state, images=episode.images)

    def _take_response(self, id: int) -> Response:
        episode = self._playing.pop(id)
        state = episode.last_state
        finished = state is not None and not state.room
        if finished:
            self._access.source.release(episode.key)
        turns = episode.turns
        kept = None
        if episode.request.sampling.truncates:
            kept = _join_arrays([turn.kept for turn in turns], np.int32)
        routes = None
        if episode.request.sampling.records_routes:
            routes = _join_routes(turns)
        return Response(
            index=id,
            tokens=_join_arrays([turn.tokens for turn in turns], np.int32),
            logprobs=_join_arrays([turn.logprobs for turn in turns], np.float32),
            kept=kept,
            truncated=state is not None and state.truncated,
            finished=finished,
            episode=state,
            routes=routes,
        )


def _request_turn(id: int, episode: _PlayingEpisode, state: EpisodeState) -> GenerationRequest:
    begun_tokens = min(state.begun, MAX_STOP_TOKENS)
    return replace(
        episode.request,
        prompt=state.context,
        ids=[id],
        keys=[episode.key],
        drawn={},
        budgets={id: min(state.room, episode.budget)},
        sampled=int(np.count_nonzero(state.trained)),
        stop_strings=state.stop_strings,
        begun=state.tokens[len(state.tokens) - begun_tokens :].tolist(),
        images=(*episode.request.images, *state.images),
    )


def _join_arrays(parts: list[Any], dtype: type) -> np.ndarray:
    return np.concatenate([np.zeros(0, dtype), *parts])


def _join_routes(turns: list[Response]) -> np.ndarray:
    rows: list[np.ndarray] = []
    for turn in turns:
        if turn.routes is not None:
            rows.extend(turn.routes)
    return np.array(rows, np.int16)
