"""Which samples each DP replica of a generate call draws. Loads no torch.

The samples are cut into pieces, each of one group. Every replica starts with as many as its cache can hold, and the
rest wait in one queue. Invariants:

- Each piece goes to exactly one replica.
- The queue is a counter in a store that all replicas reach, so none ever waits for another.
- The last replica to leave a round clears its keys from the store.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, chain, groupby
from math import ceil
from typing import Any, NamedTuple, Protocol

import numpy as np

from planner.engines.rollouts import QueueSizes

from ...images.tokens import ImageInput
from ...util.progress import note_progress
from ..batching import PrefixGroup, deal_to_ranks
from ..messages import Response, SamplingParams
from .episodes import AskFirstRank, EngineTurn, EpisodeAccess, EpisodeLoop
from .protocol import GenerationRequest

# Of a prompt token, in generated tokens.
_PREFILL_COST = 0.1
_COUNTERS = ("taken", "ended", "pause", "left")


class CounterStore(Protocol):
    """The part of torch.distributed's store that a queue needs."""

    def add(self, key: str, amount: int, /) -> int: ...
    def check(self, keys: list[str], /) -> bool: ...
    def delete_key(self, key: str, /) -> bool: ...


@dataclass(frozen=True)
class GenerationRound:
    """One run of a generate call's replicas. By default all samples are dealt out in advance, and run to their end."""

    name: str = ""  # of its keys in the store, which no other round has
    sizes: QueueSizes | None = None
    replicas: tuple[int, ...] | None = None  # the DP replicas that take part, if not all do
    leave: int = 0  # it stops once no more samples than this are unfinished
    budgets: Mapping[int, int] | None = None  # by index: only these samples run, for at most that many tokens
    drawn: Mapping[int, np.ndarray] = field(default_factory=dict)  # by index, what they have already
    # By a prompt's index, where its responses end elsewhere than the call's own do.
    samplings: Mapping[int, SamplingParams] = field(default_factory=dict)
    store: CounterStore | None = None
    episodes: EpisodeAccess | None = None
    images: Mapping[int, Sequence[ImageInput]] = field(default_factory=dict)  # by a prompt's index


class QueueAnswer(NamedTuple):
    """What a replica is to do next: take these pieces of the queue, or else pause all its samples."""

    pieces: range
    pause: bool


class _RoundQueue:
    """A round's counters in the store, as one replica's first rank uses them."""

    def __init__(self, round: GenerationRound, *, samples: int, pieces: int, replicas: int) -> None:
        """The round has that many `samples`, the queue that many `pieces`, and that many `replicas` will ask."""
        self._round = round
        self._samples = samples
        self._pieces = pieces
        self._replicas = replicas
        self._is_empty = pieces == 0

    def report_and_ask(self, ended: int, holding: int) -> QueueAnswer:
        """That many of the replica's samples have `ended` since it last asked, and it is `holding` so many more."""
        pause = self._round.leave > 0 and self._should_pause(ended)
        pieces = range(0) if pause else self._take_pieces(holding)
        if pause or not (holding or pieces):
            self._leave_round()
        return QueueAnswer(pieces, pause)

    @property
    def _store(self) -> CounterStore:
        assert self._round.store
        return self._round.store

    def _key(self, counter: str) -> str:
        return f"{self._round.name}/{counter}"

    def _should_pause(self, ended: int) -> bool:
        if ended:
            unfinished = self._samples - self._store.add(self._key("ended"), ended)
            if unfinished <= self._round.leave:
                self._store.add(self._key("pause"), 1)
        return self._store.check([self._key("pause")])

    def _take_pieces(self, holding: int) -> range:
        sizes = self._round.sizes
        if sizes is None or self._is_empty or holding >= sizes.refill:
            return range(0)
        count = ceil((sizes.refill - holding) / sizes.piece)
        stop = self._store.add(self._key("taken"), count)
        self._is_empty = stop >= self._pieces
        return range(self._pieces)[stop - count : stop]

    def _leave_round(self) -> None:
        if self._store.add(self._key("left"), 1) == self._replicas:
            for counter in _COUNTERS:
                self._store.delete_key(self._key(counter))


def _ask_alone(ask: Callable[[], Any]) -> Any:
    """The `AskFirstRank` of a replica that has one rank."""
    return ask()


class ReplicaShare:
    """The samples of a round that replica `number` draws. Each of its ranks makes one, and they all find the same.

    Each prompt has that many `samples`, and each sample one of the `keys`.
    """

    def __init__(
        self,
        prompts: Sequence[np.ndarray],
        samples: int,
        keys: np.ndarray,
        sampling: SamplingParams,
        round: GenerationRound,
        replicas: int,
        number: int,
    ) -> None:
        self._prompts = prompts
        self._samples = samples
        self._keys = keys
        self._sampling = sampling
        self._round = round
        self._budgets = round.budgets or {}

        if round.replicas:
            replicas = len(round.replicas)
            number = round.replicas.index(number)
        wanted = range(len(keys)) if round.budgets is None else sorted(round.budgets)
        pieces = self._cut_pieces(wanted)
        dealt_samples = len(wanted)
        if round.sizes and replicas > 1:
            dealt_samples = round.sizes.first * replicas
        dealt_count = sum(total <= dealt_samples for total in accumulate(map(len, pieces)))
        dealt = [PrefixGroup(piece) for piece in pieces[:dealt_count]]
        shares = deal_to_ranks(dealt, self._estimate_cost, replicas, not round.sizes)
        self.first = self._make_requests(piece.members for piece in shares[number])
        self._queued = pieces[dealt_count:]

        asking_replicas = replicas if self._queued else sum(map(bool, shares))
        self._queue = _RoundQueue(
            round, samples=len(wanted), pieces=len(self._queued), replicas=asking_replicas
        )

    @property
    def possible(self) -> list[GenerationRequest]:
        """All that it may come to run."""
        return self.first + self._make_requests(self._queued)

    def draw(
        self,
        turn: EngineTurn,
        withdraw: Callable[[], list[Response]],
        agree: AskFirstRank = _ask_alone,
        leads: bool = True,
        idle: Callable[[], None] | None = None,
    ) -> Iterator[Response]:
        """Yields the responses as they end, on the rank that `leads`. Every rank must exhaust it.

        `turn` and `withdraw` are those of an `EngineSession`. `idle` is as for `EpisodeLoop`.
        """
        turn = partial(_turn_with_progress, turn, leads)
        if self._round.episodes:
            loop = EpisodeLoop(
                self._round.episodes,
                turn=turn,
                withdraw=withdraw,
                ask_first_rank=agree,
                leads=leads,
                idle=idle,
            )
            turn = loop.turn
            withdraw = loop.withdraw
        for responses in self._run_turns(turn, withdraw, agree, leads):
            if leads:
                yield from responses

    def _run_turns(
        self, turn: EngineTurn, withdraw: Callable[[], list[Response]], agree: AskFirstRank, leads: bool
    ) -> Iterator[list[Response]]:
        uses_queue = bool(self._queued or (self._round.leave and self.first))
        new = self.first
        holding = 0
        while True:
            holding += sum(len(request.ids) for request in new)
            ended = turn(new) if holding else []
            holding -= len(ended)
            if ended and leads:
                note_progress("samples", len(ended))
            yield ended
            new = []
            if uses_queue:
                answer: QueueAnswer = agree(partial(self._queue.report_and_ask, len(ended), holding))
                if answer.pause:
                    yield withdraw() if holding else []
                    return
                new = self._make_requests(self._queued[number] for number in answer.pieces)
            if not holding and not new:
                return

    def _row_of(self, index: int) -> int:
        return index // self._samples

    def _cut_pieces(self, indices: Iterable[int]) -> list[tuple[int, ...]]:
        size = self._round.sizes.piece if self._round.sizes else self._samples
        pieces = []
        for _, members in groupby(indices, self._row_of):
            group = tuple(members)
            for start in range(0, len(group), size):
                pieces.append(group[start : start + size])
        return pieces

    def _estimate_cost(self, piece: PrefixGroup) -> float:
        """In generated tokens."""
        row = self._row_of(piece.members[0])
        drawn = sum(len(self._round.drawn.get(index, ())) for index in piece.members)
        prefill = (len(self._prompts[row]) + drawn) * _PREFILL_COST
        return prefill + len(piece.members) * self._sampling_of(row).max_new_tokens

    def _sampling_of(self, row: int) -> SamplingParams:
        return self._round.samplings.get(row, self._sampling)

    def _make_requests(self, pieces: Iterable[tuple[int, ...]]) -> list[GenerationRequest]:
        """One for each row, so that pieces of one group share its prompt."""
        drawn = self._round.drawn
        requests = []
        for row, members in groupby(sorted(chain.from_iterable(pieces)), self._row_of):
            ids = list(members)
            request = GenerationRequest(
                prompt=self._prompts[row],
                ids=ids,
                keys=[int(self._keys[id]) for id in ids],
                sampling=self._sampling_of(row),
                drawn={id: drawn[id] for id in ids if id in drawn},
                budgets={id: self._budgets[id] for id in ids if id in self._budgets},
                interruptible=self._round.leave > 0,
                images=self._round.images.get(row, ()),
            )
            requests.append(request)
        return requests


def _turn_with_progress(turn: EngineTurn, leads: bool, requests: list[GenerationRequest]) -> list[Response]:
    """An engine gets a turn only while it has samples, so each turn that returns is a sign of life."""
    responses = turn(requests)
    tokens = sum(len(response.tokens) for response in responses)
    note_progress("tokens", tokens if leads else 0)
    return responses
