"""The built-in generation engine: a scheduler, a block allocator and a model runner.

Invariants:

- A sample's tokens depend on its key, its prompt and the weights alone, and so not on any drafts.
- Every rank of a DP replica makes the same calls, and gets the same tokens.
- A replica runs one engine at a time.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from planner.engines.builtin import STEPS_BETWEEN_JOINS
from planner.engines.drafting import DraftSchedule, DraftTally
from planner.engines.paging import BLOCK_TOKENS, blocks_for, group_blocks, tokens_per_state
from planner.geometry.layout import Placement

from ..messages import Response, SamplingParams
from ..replica import Replica
from .blocks import BlockAllocator
from .draft_model import ModelDrafter, SmallModel
from .lockstep import ExpertLockstep
from .protocol import GenerationRequest, SampledToken, check_request
from .queue import GenerationRound, ReplicaShare
from .relay import ReplicaRelay
from .runner import ModelRunner
from .samples import samples_of
from .scheduler import BatchScheduler, ScheduledBatch
from .session import EngineSession
from .speculation import Speculation, SuffixDrafter, TokenDrafter
from .stock import StockEngine

# What each sample draws between two looks at the queue.
TURN_TOKENS = 4
_ANY_POSITIONS = 2**62


@dataclass(frozen=True)
class Drafting:
    """How an engine speculates. It adds what it sees of its drafts to `tally`."""

    schedule: DraftSchedule
    has_model: bool = False  # otherwise it drafts from suffixes
    model: Replica | None = None  # on the replica's first rank
    tally: DraftTally = field(default_factory=DraftTally)


class BuiltinEngine:
    """Decodes up to `max_samples` at once. Its cache has `cache_tokens`, or room for one longest sample.

    Give a `sampling` if all requests will have it, which `drafting` needs. With a `prefix_cache`, a request reuses what
    earlier ones left.
    """

    @torch.inference_mode()
    def __init__(
        self,
        replica: Replica,
        *,
        max_samples: int,
        max_tokens: int,
        cache_tokens: int,
        prefill_tokens: int = 4096,
        sampling: SamplingParams | None = None,
        prefix_cache: bool = False,
        drafting: Drafting | None = None,
    ) -> None:
        shape = replica.spec.shape
        if replica.sharded or shape.labels or not shape.splittable:
            raise ValueError(
                "Decoding needs a language model of a known family, in a replica that is not sharded."
            )
        if drafting and (shape.recurrent or sampling is None):
            raise ValueError("Drafts need one sampling, and a model with no recurrent state to roll back.")
        replica.onload()
        self.replica = replica
        self.max_tokens = min(max_tokens, shape.max_positions or max_tokens)
        blocks = max(cache_tokens // BLOCK_TOKENS, blocks_for(self.max_tokens))
        if shape.recurrent:
            state_count = cache_tokens // tokens_per_state(self.max_tokens)
            max_samples = min(max_samples, max(1, state_count))
        # A recurrent state is that after a sample's last token, and so no other can reuse it.
        reuses = prefix_cache and not shape.recurrent
        self._runner = ModelRunner(replica, blocks, max_samples, self.max_tokens, sampling)
        spaces_joins = prefix_cache and self._runner.has_graphs
        self.scheduler = BatchScheduler(
            BlockAllocator(blocks, max_samples, self.max_tokens, reuses=reuses),
            lanes=replica.mesh.pp.size,
            prefill_tokens=prefill_tokens,
            steps_between_joins=STEPS_BETWEEN_JOINS if spaces_joins else 0,
        )
        self._speculation = None
        if drafting:
            drafter = self._make_drafter(drafting, blocks, max_samples)
            self._speculation = Speculation(drafter, drafting.schedule, drafting.tally)
        # By lane, the pass that is crossing the pipeline, with its draws on the last stage.
        self._under_way: dict[int, tuple[ScheduledBatch, Tensor | None]] = {}
        self._lane = 0
        self._idle_steps = 0

    @property
    def busy(self) -> bool:
        return self.scheduler.busy

    def add(self, request: GenerationRequest) -> None:
        check_request(request, self.max_tokens)
        if self._runner.sampling not in (None, request.sampling):
            raise ValueError(f"This engine draws from {self._runner.sampling}, not {request.sampling}.")
        is_served = self._runner.sampling is None and self.replica.mesh.pp.size == 1
        if (request.guides or request.alternatives is not None) and not is_served:
            raise ValueError("Guides and alternatives need an engine of one stage, with no fixed sampling.")
        self.replica.check_tokens(request.prompt)
        self.scheduler.add_samples(samples_of(request, self.max_tokens))

    @torch.inference_mode()
    def step(self) -> list[SampledToken]:
        """Starts one lane's pass, and gives the tokens of the next lane's, which has crossed the pipeline."""
        scheduler = self.scheduler
        speculation = self._speculation
        start = time.perf_counter()
        graph_count = self._runner.graph_count
        started = scheduler.schedule_pass(self._lane)
        if started is not None:
            if speculation:
                started = speculation.add_drafts(started, scheduler)
            self._under_way[self._lane] = started, self._runner.launch(started, scheduler.allocator.table)
        self._refuse_endless_idling()

        self._lane = (self._lane + 1) % len(scheduler.lanes)
        tokens = []
        if self._lane in self._under_way:
            batch, draws = self._under_way.pop(self._lane)
            tokens = scheduler.finish_pass(self._lane, batch, self._runner.collect(batch, draws))
            if speculation and batch.drafts:
                speculation.count_verdicts(batch)
        # To record a graph takes as long as hundreds of passes.
        if speculation and started and started.only_decodes and graph_count == self._runner.graph_count:
            speculation.count_pass(started, scheduler, time.perf_counter() - start)
        if not self.busy:
            self._runner.wait_for_sends()
        return tokens

    def cancel(self, id: int) -> None:
        self.scheduler.cancel_sample(id)

    @torch.inference_mode()
    def close(self) -> None:
        """Frees the cache."""
        self._runner.close()
        if self._speculation:
            self._speculation.drafter.close()

    def _make_drafter(self, drafting: Drafting, blocks: int, seats: int) -> TokenDrafter:
        if not drafting.has_model:
            return SuffixDrafter()
        small = None
        if drafting.model:
            assert self._runner.sampling
            small = SmallModel(
                drafting.model,
                self._runner.sampling,
                target_vocab=self.replica.spec.shape.vocab,
                blocks=blocks,
                seats=seats,
                max_tokens=self.max_tokens,
                prefill_tokens=self.scheduler.prefill_tokens,
            )
        return ModelDrafter(self.replica.mesh, small)

    def _refuse_endless_idling(self) -> None:
        """Every step counts as progress, so steps that do nothing must not follow one another for ever."""
        if self._under_way or not self.busy:
            self._idle_steps = 0
            return
        self._idle_steps += 1
        if self._idle_steps > len(self.scheduler.lanes):
            raise RuntimeError("The scheduler has samples waiting, and can start none of them.")


def generate(
    replica: Replica,
    prompts: Sequence[np.ndarray],
    samples: int,
    keys: np.ndarray,
    sampling: SamplingParams,
    placement: Placement,
    round: GenerationRound | None = None,
    drafting: Drafting | None = None,
) -> Iterator[Response]:
    """Yields responses as they end. Each prompt has that many `samples`, and each sample one of the `keys`.

    Every rank of the mesh gets all prompts and must exhaust the iterator. The first rank of each DP replica yields
    that replica's share. A response also ends, as truncated, at the model's last position.
    """
    if len(keys) != len(prompts) * samples or not all(map(len, prompts)):
        raise ValueError("Generation needs a key for each sample, and a token or more in each prompt.")
    for prompt in prompts:
        replica.check_tokens(prompt)

    mesh = replica.mesh
    round = round or GenerationRound()
    share = ReplicaShare(
        prompts, samples, keys, sampling, round, replicas=mesh.layout.dp, number=mesh.replica
    )
    replica.onload()
    lockstep = ExpertLockstep(replica)
    requests = share.possible
    if requests:
        episode_tokens = round.episodes.max_tokens if round.episodes else None
        with closing(_make_engine(replica, requests, placement, episode_tokens, drafting)) as engine:
            session = EngineSession(engine)
            relay = ReplicaRelay(mesh)
            turn = partial(session.turn, steps=TURN_TOKENS * mesh.pp.size, eager=round.episodes is not None)
            idle = lockstep.serve_idle_pass if mesh.layout.shares_experts else None
            yield from share.draw(
                turn, session.withdraw, agree=relay.ask_first_rank, leads=mesh.leads, idle=idle
            )
            relay.wait_for_sends()
    lockstep.serve_until_all_finish()


def _make_engine(
    replica: Replica,
    requests: Sequence[GenerationRequest],
    placement: Placement,
    episode_tokens: int | None,
    drafting: Drafting | None,
) -> BuiltinEngine | StockEngine:
    """One with the plan's cache, or with all that these requests can fill if that is less."""
    shape = replica.spec.shape
    positions = shape.max_positions or _ANY_POSITIONS
    sample_count = 0
    longest_tokens = 0
    worst_blocks = 0
    for request in requests:
        prompt_tokens = len(request.prompt)
        room = min(episode_tokens, positions - prompt_tokens) if episode_tokens else request.room(positions)
        sample_count += len(request.ids)
        longest_tokens = max(longest_tokens, prompt_tokens + room)
        worst_blocks += group_blocks(prompt_tokens, room, len(request.ids))

    if not shape.splittable:
        cache_tokens = placement.kv_cache_tokens or sample_count * longest_tokens
        max_samples = max(1, cache_tokens // longest_tokens)
        return StockEngine(replica, max_samples=max_samples, max_tokens=longest_tokens)
    worst_tokens = worst_blocks * BLOCK_TOKENS
    if shape.recurrent:
        worst_tokens = max(worst_tokens, sample_count * tokens_per_state(longest_tokens))
    return BuiltinEngine(
        replica,
        max_samples=sample_count,
        max_tokens=longest_tokens,
        cache_tokens=min(worst_tokens, placement.kv_cache_tokens or worst_tokens),
        prefill_tokens=placement.micro_batch_tokens,
        sampling=requests[0].sampling,
        prefix_cache=bool(episode_tokens),
        drafting=drafting,
    )
