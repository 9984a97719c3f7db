"""The built-in generation engine: a scheduler, a block allocator and a model runner."""

from collections.abc import Iterator, Sequence
from contextlib import closing

import numpy as np
import torch
from torch import Tensor

from planner.engines.paging import BLOCK_TOKENS, blocks_for, group_blocks
from planner.geometry.layout import Placement

from ..batching import generation_share
from ..messages import Response, SamplingParams
from ..replica import Replica
from .blocks import BlockAllocator
from .protocol import GenerationRequest, SampledToken, check_request, run_to_end
from .runner import ModelRunner
from .samples import samples_of
from .scheduler import BatchScheduler, ScheduledBatch
from .stock import StockEngine


class BuiltinEngine:
    """Decodes up to `max_samples` at once. Its cache has `cache_tokens`, or room for one longest sample.

    Every rank of a DP replica makes the same calls, and gets the same tokens. A replica runs one engine at a time.
    Give a `sampling` if all requests will have it.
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
    ) -> None:
        shape, stages = replica.spec.shape, replica.mesh.pp.size
        if replica.sharded or shape.labels or not shape.splittable:
            raise ValueError(
                "Decoding needs a language model of a known family, in a replica that is not sharded."
            )
        replica.onload()
        self.replica, self.max_tokens = replica, min(max_tokens, shape.max_positions or max_tokens)
        blocks = max(cache_tokens // BLOCK_TOKENS, blocks_for(self.max_tokens))
        self.scheduler = BatchScheduler(
            BlockAllocator(blocks, max_samples, self.max_tokens), stages, prefill_tokens
        )
        self._runner = ModelRunner(replica, blocks, self.max_tokens, sampling)
        self._under_way: dict[int, tuple[ScheduledBatch, Tensor | None]] = {}  # by lane
        self._lane = 0

    @property
    def busy(self) -> bool:
        return self.scheduler.busy

    def add(self, request: GenerationRequest) -> None:
        check_request(request, self.max_tokens)
        if self._runner.sampling not in (None, request.sampling):
            raise ValueError(f"This engine draws from {self._runner.sampling}, not {request.sampling}.")
        self.replica.check_tokens(request.prompt)
        self.scheduler.add(samples_of(request, self.max_tokens))

    @torch.inference_mode()
    def step(self) -> list[SampledToken]:
        """Starts one lane's pass, and gives the tokens of the next lane's, which has crossed the pipeline."""
        scheduler, tokens = self.scheduler, []
        if work := scheduler.schedule(self._lane):
            self._under_way[self._lane] = work, self._runner.launch(work, scheduler.allocator.table)
        self._lane = (self._lane + 1) % len(scheduler.lanes)
        if self._lane in self._under_way:
            work, draws = self._under_way.pop(self._lane)
            tokens = scheduler.finish(self._lane, work, self._runner.collect(work, draws))
        if not self.busy:
            self._runner.drain()
        return tokens

    def cancel(self, id: int) -> None:
        self.scheduler.cancel(id)

    @torch.inference_mode()
    def close(self) -> None:
        """Frees the cache."""
        self._runner.close()


def generate(
    replica: Replica,
    prompts: Sequence[np.ndarray],
    samples: int,
    keys: np.ndarray,
    sampling: SamplingParams,
    placement: Placement,
) -> Iterator[Response]:
    """Yields responses as they end. A sample's tokens depend on its key, its prompt and the weights alone.

    Every rank of the mesh gets all prompts and must exhaust the iterator. One rank of each DP replica yields
    that replica's share. A response also ends, as truncated, at the model's last position.
    """
    mesh, last = replica.mesh, replica.spec.shape.max_positions or 1 << 62
    if len(keys) != len(prompts) * samples or not all(map(len, prompts)):
        raise ValueError("Generation needs a key for each sample, and a token or more in each prompt.")
    for prompt in prompts:
        replica.check_tokens(prompt)

    def room(prompt: np.ndarray) -> int:
        return min(sampling.max_new_tokens, last - len(prompt))

    share = generation_share(prompts, samples, room, mesh.dp.size, mesh.dp.rank)
    if not share:
        return
    count = sum(len(members) for _, members in share)
    longest = max(len(prompt) + room(prompt) for prompt, _ in share)
    engine: BuiltinEngine | StockEngine
    if replica.spec.shape.splittable:
        worst = BLOCK_TOKENS * sum(group_blocks(len(one), room(one), len(members)) for one, members in share)
        engine = BuiltinEngine(
            replica,
            max_samples=count,
            max_tokens=longest,
            cache_tokens=min(worst, placement.kv_cache_tokens or worst),
            prefill_tokens=placement.micro_batch_tokens,
            sampling=sampling,
        )
    else:
        engine = StockEngine(
            replica, max(1, (placement.kv_cache_tokens or count * longest) // longest), longest
        )
    requests = [
        GenerationRequest(prompt, members, [int(keys[n]) for n in members], sampling)
        for prompt, members in share
    ]
    with closing(engine):
        for ended in run_to_end(engine, requests):
            if mesh.reports:
                yield from ended
