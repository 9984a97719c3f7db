"""Samples of many turns. Loads no torch.

Episodes are played elsewhere, by a source that asks for one turn at a time. An engine sees only those turns, each
as a request whose prompt it has mostly cached. So an episode that waits for a tool holds up no other.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..messages import EpisodeState, Response
from .protocol import MAX_STOP_TOKENS, GenerationRequest

IDLE_SECONDS = 1.0  # between two messages to a replica's other ranks, while all its episodes wait


class EpisodeSource(Protocol):
    def advance(
        self, row: int, key: int, drawn: np.ndarray, seen: np.ndarray | None, pause: bool
    ) -> Future[EpisodeState]:
        """Gives an episode all tokens ever drawn for it, so that any replica may ask, and ask again.

        An episode that the source does not know is played from its start. It keeps the drawn tokens for as long as
        it agrees with the tokens that it had `seen` before. With `pause`, no more will come for a while.
        """

    def release(self, key: int) -> None:
        """Nobody will ask for this ended episode again."""


class EpisodeAccess(NamedTuple):
    source: EpisodeSource
    max_tokens: int  # after a row's prompt
    rows: Sequence[int] = ()  # by a sample's index
    seen: Mapping[int, np.ndarray] = {}  # likewise, of samples that resume


@dataclass
class _Playing:
    request: GenerationRequest  # as the call made it
    key: int
    budget: int  # what it may still draw in this round
    turns: list[Response] = field(default_factory=list)


class EpisodeLoop:
    """Stands between a replica's share of the samples and its engine's session, with the methods of the latter.

    Only a rank that `leads` talks to the source and gives real responses. `agree` has it tell the others.
    """

    def __init__(
        self,
        access: EpisodeAccess,
        turn: Callable[[list[GenerationRequest]], list[Response]],
        withdraw: Callable[[], list[Response]],
        agree: Callable[[Callable[[], Any]], Any],
        leads: bool,
        idle: Callable[[], None] | None = None,
    ) -> None:
        self._access, self._turn, self._withdraw, self._agree, self._leads = (
            access,
            turn,
            withdraw,
            agree,
            leads,
        )
        self._idle = idle  # called when it has nothing to draw, if other replicas wait for that
        self._playing: dict[int, _Playing] = {}
        self._states: dict[int, EpisodeState] = {}  # of those that leave
        self._answers: SimpleQueue[tuple[int, Future[EpisodeState]]] = SimpleQueue()
        self._drawing = 0  # turns that the engine has

    def turn(self, requests: list[GenerationRequest]) -> list[Response]:
        for request in requests:
            for id, key in zip(request.ids, request.keys, strict=True):
                self._playing[id] = _Playing(request, key, request.budgets.get(id, 2**31))
                self._advance(id, self._access.seen.get(id))
        turns, leaving = self._agree(self._collect)
        self._drawing += len(turns)
        if self._idle and not self._drawing:
            self._idle()
        for drawn in self._turn(turns) if self._drawing else ():
            self._drawing -= 1
            self._playing[drawn.index].turns.append(drawn)
            self._playing[drawn.index].budget -= len(drawn.tokens)
            self._advance(drawn.index)
        return [self._response(id) for id in leaving]

    def withdraw(self) -> list[Response]:
        """A tool that is running goes on, and the next replica to ask gets its result."""
        for drawn in self._withdraw() if self._drawing else ():
            self._playing[drawn.index].turns.append(drawn)
        return [self._response(id) for id in list(self._playing)]

    def _advance(self, id: int, seen: np.ndarray | None = None) -> None:
        if self._leads:
            one, (source, _, rows, _) = self._playing[id], self._access
            drawn = np.concatenate([one.request.earlier(id), *(turn.tokens for turn in one.turns)])
            answer = source.advance(rows[id], one.key, drawn.astype(np.int32), seen, one.budget <= 0)
            answer.add_done_callback(lambda done: self._answers.put((id, done)))

    def _collect(self) -> tuple[list[GenerationRequest], list[int]]:
        """The turns to draw, and the samples that have ended or used up their budget."""
        turns, leaving = list[GenerationRequest](), list[int]()
        with suppress(Empty):
            while True:
                id, answer = self._answers.get(
                    not (self._drawing or turns or leaving), 0.001 if self._idle else IDLE_SECONDS
                )
                one, state = self._playing[id], answer.result()
                if room := min(state.room, one.budget):
                    begun = state.tokens[len(state.tokens) - min(state.begun, MAX_STOP_TOKENS) :]
                    turn = replace(
                        one.request,
                        prompt=state.context,
                        ids=[id],
                        keys=[one.key],
                        drawn={},
                        budgets={id: room},
                        sampled=int(state.trained.sum()),
                        stop_strings=state.stop_strings,
                        begun=begun.tolist(),
                    )
                    turns.append(turn)
                else:
                    self._states[id] = state
                    leaving.append(id)
        return turns, leaving

    def _response(self, id: int) -> Response:
        one, state = self._playing.pop(id), self._states.pop(id, None)
        if finished := state is not None and not state.room:
            self._access.source.release(one.key)

        def joined(name: str, dtype: type) -> np.ndarray:
            return np.concatenate([np.zeros(0, dtype), *(getattr(turn, name) for turn in one.turns)])

        kept = joined("kept", np.int32) if one.request.sampling.truncates else None
        tokens, logprobs = joined("tokens", np.int32), joined("logprobs", np.float32)
        routes = None
        if one.request.sampling.records_routes:
            routes = np.array(
                [row for turn in one.turns if turn.routes is not None for row in turn.routes], np.int16
            )
        return Response(id, tokens, logprobs, kept, bool(state and state.truncated), finished, state, routes)
