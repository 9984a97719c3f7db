"""Continuous batching: requests join a running decoder as slots come free, and tokens leave as they are drawn."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from planner.shards import split

from ..models.decoder import Options
from ..models.matmul import linear
from .cache import Cache, Decode, Prefill
from .graphs import features, graphs_for
from .messages import Sampling
from .pipeline import Pipe
from .replica import Replica
from .sampling import sample, softcapped


@dataclass(frozen=True)
class Request:
    """Samples of one prompt, each with an id that its tokens carry and a key that fixes its random draws."""

    prompt: np.ndarray
    ids: Sequence[int]
    keys: Sequence[int]  # unsigned, 64 bits
    sampling: Sampling


class Token(NamedTuple):
    id: int
    token: int
    logprob: float
    kept: int  # as in Response; 0 when top-k and top-p are off
    finish: Literal["stop", "length"] | None


@dataclass(slots=True)
class Row:
    """A sample that is being decoded."""

    id: int
    key: int  # signed, as torch has no unsigned arithmetic
    sampling: Sampling
    prompt_length: int
    limit: int
    drawn: int = 0
    token: int = 0

    def accept(self, token: float, logprob: float, kept: float) -> Token:
        if logprob != logprob:
            raise FloatingPointError("The model's logits are not finite, so no token can be drawn.")
        self.token, self.drawn = int(token), self.drawn + 1
        stops = self.token in self.sampling.stop_ids
        finish: Any = "stop" if stops else "length" if self.drawn >= self.limit else None
        return Token(self.id, self.token, logprob, int(kept), finish)


@dataclass
class _Lane:
    """Slots that go through the pipeline as one batch. Its rows fill the first of them, without gaps."""

    slots: range
    rows: list[Row] = field(default_factory=list)
    awaited: list[Row] = field(default_factory=list)  # rows whose next token is on its way
    draws: Tensor | None = None

    @property
    def free(self) -> int:
        return len(self.slots) - len(self.rows)


class Decoder:
    """Decodes up to `slots` samples at once, each of up to `capacity` tokens with its prompt.

    Every rank of a DP replica makes the same calls, and gets the same tokens. Under PP the slots form one lane
    for each stage, so that all stages work at once.
    """

    @torch.inference_mode()
    def __init__(self, replica: Replica, slots: int, capacity: int, prefill_tokens: int = 4096) -> None:
        shape, stages = replica.spec.shape, replica.mesh.pp.size
        if replica.sharded or shape.labels or not shape.splittable:
            raise ValueError(
                "Decoding needs a language model of a known family, in a replica that is not sharded."
            )
        replica.onload()
        self.replica, self.mesh, self.prefill_tokens = replica, replica.mesh, prefill_tokens
        self.capacity = min(capacity, shape.max_positions or capacity)
        self._cache = Cache(replica, slots, capacity)
        self._lanes = deque(_Lane(split(slots, stages, lane)) for lane in range(min(stages, slots)))
        self._graphs = graphs_for(replica, self._cache, [lane.slots for lane in self._lanes])
        self._pipe = Pipe(self.mesh, depth=2 * stages)
        self._waiting: deque[Request] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._waiting) or any(lane.rows for lane in self._lanes)

    def add(self, request: Request) -> None:
        if not 0 < len(request.prompt) < self.capacity or request.sampling.max_new_tokens < 1:
            raise ValueError(
                f"A request needs 1 to {self.capacity - 1} prompt tokens and at least 1 new token, "
                f"but has {len(request.prompt)} and {request.sampling.max_new_tokens}."
            )
        self.replica.check_tokens(request.prompt)
        self._waiting.append(request)

    def cancel(self, id: int) -> None:
        """End a sample early: it gives at most one more token."""
        for row in (row for lane in self._lanes for row in lane.rows if row.id == id):
            row.limit = 0
        remaining = (
            _some(one, [n for n, other in enumerate(one.ids) if other != id]) for one in self._waiting
        )
        self._waiting = deque(request for request in remaining if len(request.ids))

    @torch.inference_mode()
    def step(self) -> list[Token]:
        """One forward pass, a prefill or a decode step, and the tokens that have come back meanwhile."""
        lane = self._lanes[0]
        if admitted := self._admit(lane):
            self._prefill(lane, admitted)
        elif lane.rows:
            self._decode(lane)
        self._lanes.rotate(-1)
        tokens = self._collect(self._lanes[0])
        if not self.busy:
            self._pipe.drain()
        return tokens

    def _admit(self, lane: _Lane) -> list[Request]:
        """A prompt's samples wait to start together, since each part of them costs a prefill."""
        admitted: list[Request] = []
        free, budget = lane.free, self.prefill_tokens
        while self._waiting and free and (not admitted or len(self._waiting[0].prompt) <= budget):
            request = self._waiting[0]
            count = len(request.ids)
            if count > free:
                elsewhere = sum(other.free for other in self._lanes) - lane.free
                never_whole = count > len(lane.slots) and 2 * free >= len(lane.slots)
                if not never_whole and (len(self._waiting) > 1 or count > free + elsewhere):
                    break
                self._waiting[0] = _some(request, range(free, count))
                request = _some(request, range(free))
            else:
                self._waiting.popleft()
            admitted.append(request)
            free, budget = free - len(request.ids), budget - len(request.prompt)
        return admitted

    def _prefill(self, lane: _Lane, requests: list[Request]) -> None:
        slots, before = [], len(lane.rows)
        for request in requests:
            slots.append(lane.slots[len(lane.rows) :][: len(request.ids)])
            lane.rows += rows_of(request, self.capacity)
        batch = Prefill(self._cache, [request.prompt for request in requests], slots)
        output, _ = self.replica.model(batch, self._receive(len(batch.tokens)), features, Options())
        self._pass_on(lane, lane.rows[before:], output, [len(request.ids) for request in requests])

    def _decode(self, lane: _Lane) -> None:
        positions = [row.prompt_length + row.drawn - 1 for row in lane.rows]
        inputs = torch.tensor([[row.token for row in lane.rows], positions], device=self.mesh.device)
        hidden = self._receive(len(positions))
        output = self._graphs.run(lane.slots.start, inputs, hidden) if self._graphs else None
        if output is None:
            batch = Decode(
                self._cache, lane.slots.start, inputs[0], inputs[1], (min(positions), max(positions))
            )
            output, _ = self.replica.model(batch, hidden, features, Options())
        self._pass_on(lane, list(lane.rows), output)

    def _receive(self, rows: int) -> Tensor | None:
        if self.mesh.first:
            return None
        return self._pipe.receive(
            (rows, self.replica.spec.shape.hidden), self.replica.dtype, self.mesh.pp.rank - 1
        )

    def _pass_on(
        self, lane: _Lane, rows: list[Row], output: Tensor, repeats: list[int] | None = None
    ) -> None:
        lane.awaited = rows
        if not self.mesh.last:
            self._pipe.send(output, self.mesh.pp.rank + 1)
            return
        logits = self._logits(output)
        if repeats:
            logits = logits.repeat_interleave(
                torch.tensor(repeats, device=logits.device), 0, output_size=len(rows)
            )
        lane.draws = draw(logits, rows)
        if not self.mesh.first:
            self._pipe.send(lane.draws, 0)

    def _logits(self, output: Tensor) -> Tensor:
        """Whole rows on every TP rank, so that all draw the same tokens."""
        spec, tp, model = self.replica.spec, self.mesh.tp, self.replica.model
        logits = linear(output, model.head_weight).contiguous()  # type: ignore[arg-type]
        if tp.size > 1:
            widths = [len(split(spec.shape.vocab, tp.size, rank)) for rank in range(tp.size)]
            parts = tp.gather(functional.pad(logits, (0, widths[0] - logits.shape[1]))[None])
            logits = torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)
        return softcapped(logits.float(), spec.numerics.logit_softcap)

    def _collect(self, lane: _Lane) -> list[Token]:
        """Tokens go from the last stage to the first, and on from there ahead of the lane's next pass."""
        if not lane.awaited:
            return []
        draws, stages = lane.draws, self.mesh.pp
        if draws is None:
            draws = self._pipe.receive((len(lane.awaited), 3), torch.float64, (stages.rank - 1) % stages.size)
            if stages.rank < stages.size - 2:
                self._pipe.send(draws, stages.rank + 1)
        tokens = [row.accept(*values) for row, values in zip(lane.awaited, draws.tolist(), strict=True)]
        first = len(lane.rows) - len(tokens)
        for place in reversed([first + number for number, token in enumerate(tokens) if token.finish]):
            last = lane.rows.pop()
            if place < len(lane.rows):  # the last row fills the gap: one copy for each sample that ends
                lane.rows[place] = last
                self._cache.move(
                    lane.slots[len(lane.rows)], lane.slots[place], last.prompt_length + last.drawn - 1
                )
        lane.awaited, lane.draws = [], None
        return tokens


def rows_of(request: Request, capacity: int) -> list[Row]:
    length, sampling = len(request.prompt), request.sampling
    keys = np.asarray(request.keys, np.uint64).view(np.int64).tolist()
    limit = min(sampling.max_new_tokens, capacity - length)
    return [Row(int(id), key, sampling, length, limit) for id, key in zip(request.ids, keys, strict=True)]


def draw(logits: Tensor, rows: Sequence[Row]) -> Tensor:
    """As `sample`, where each row has its own settings."""
    keys, steps = torch.tensor([[row.key for row in rows], [row.drawn for row in rows]], device=logits.device)
    if all(row.sampling is rows[0].sampling for row in rows):
        return sample(logits, rows[0].sampling, keys, steps)
    draws = logits.new_empty(len(rows), 3, dtype=torch.float64)
    for sampling in {row.sampling for row in rows}:
        index = [number for number, row in enumerate(rows) if row.sampling == sampling]
        draws[index] = sample(logits[index], sampling, keys[index], steps[index])
    return draws


def _some(request: Request, chosen: Sequence[int]) -> Request:
    return replace(request, ids=[request.ids[n] for n in chosen], keys=[request.keys[n] for n in chosen])
