"""A call's options that concern no other call: micro-batches, recomputation, sequence parallelism, KV cache.

A device runs one task at a time, so once all meshes, layouts and residents are fixed, each call can take
the fastest options that fit in what is left. That keeps these out of the Markov chain.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from math import inf
from typing import Any, NamedTuple

from ..dataflow.graph import Call, DataflowModel
from ..dataflow.lengths import longest_lengths
from ..engines.paging import BLOCK_TOKENS, worst_case_tokens
from ..engines.rollouts import replica_samples
from ..estimator.call_time import call_seconds, micro_batches
from ..estimator.communicators import COMMUNICATOR_BYTES
from ..estimator.draft_costs import drafter_cache_bytes, drafter_weight_bytes
from ..estimator.engine_costs import ENGINE_COSTS
from ..estimator.machine import Machine
from ..estimator.memory import (
    cache_bytes_per_token,
    peak_working_bytes,
    rank_sizes_for,
    resident_bytes,
)
from ..geometry.layout import Placement
from ..hardware.profiles import GIB
from .space import BUDGETS, sequence_parallel_choices

WORTH_MEMORY = 0.03  # a CPU's memory is not the job's alone, so a larger micro-batch must save this much time


class PricedPlacement(NamedTuple):
    seconds: float
    working_bytes: float
    placement: Placement


class CallOptions:
    """The options of one call in one layout and ZeRO stage, priced as they are needed."""

    def __init__(
        self, machine: Machine, model: DataflowModel, call: Call, base: Placement, pinned: Mapping[str, Any]
    ):
        self.engine = ENGINE_COSTS[call.engine]
        machine = self.engine.machine_for(machine, call)
        self.machine, self.shape, self.call, self.base, self.pinned = machine, model.shape, call, base, pinned
        self.part = rank_sizes_for(machine, model.shape, base)
        averaged = model.follows is not None
        self.held = max(
            (resident_bytes(machine, call.kind, s, base, averaged) for s, _ in self.part.kinds), key=sum
        )
        self.engine_bytes = self.engine.kept_bytes(machine, call, model.shape, base)
        self.drafter_bytes = drafter_weight_bytes(machine, self.part, None)
        self._within: dict[float, PricedPlacement] = {}

    @cached_property
    def fastest(self) -> PricedPlacement:
        return self._option(*self._plain[0])

    @cached_property
    def alone(self) -> PricedPlacement:
        """The best on devices that hold nothing else."""
        return self.within(self.room)

    @cached_property
    def staging_bytes(self) -> float:
        return self.engine.staging_bytes(self.machine, self.call, self.shape, self.base)

    @property
    def room(self) -> float:
        groups = self.engine.communicators(self.call, self.shape, self.base)
        buffers = self.machine.gpu * len(groups) * COMMUNICATOR_BYTES
        processes = self.machine.hardware.reserved_gib * GIB + self.engine_bytes + buffers
        return self.machine.capacity_bytes - processes - sum(self.held) - self.drafter_bytes

    def within(self, free_bytes: float) -> PricedPlacement:
        """The fastest that fits; the smallest if none does."""
        if self.fastest.working_bytes <= free_bytes:
            return self.fastest
        if free_bytes not in self._within:
            options = [self._with_cache(option, free_bytes) for option in self._frugal]
            fitting = [option for option in options if option.working_bytes <= free_bytes]
            best = min(fitting, key=_seconds) if fitting else min(options, key=lambda option: option[1::-1])
            self._within[free_bytes] = best
        return self._within[free_bytes]

    def with_deferred_reduction(self, option: PricedPlacement, free_bytes: float) -> PricedPlacement:
        """That option with `defer_reduction`, if it is a GPU's, fits, and gains. It is tried for a final plan alone."""
        at = option.placement
        is_free = self.machine.gpu and "defer_reduction" not in self.pinned
        if self.call.kind != "train" or not at.shards_weights or not is_free:
            return option
        at = replace(at, defer_reduction=True)
        deferred = self._option(self._price(at), at)
        gains = deferred.seconds < 0.99 * option.seconds
        return deferred if gains and deferred.working_bytes <= free_bytes else option

    @cached_property
    def _plain(self) -> list[tuple[float, Placement]]:
        """Those without recomputation, fastest first. Of budgets that pack alike, the smallest stands."""
        call, base = self.call, self.base
        splits = sequence_parallel_choices(call, base.layout)
        if len(base.devices) > 8:  # at such sizes it saves memory, and costs no time
            splits = splits[-1:]
        cache = None
        if call.kind == "generate":
            cache = worst_case_tokens(self.shape, call.work, replica_samples(call.work, base.layout.dp))
        found: dict[tuple, Placement] = {}
        for budget in BUDGETS[self.machine.hardware.kind]:
            for split in splits:
                values = {
                    "micro_batch_tokens": budget * base.layout.cp,
                    "sequence_parallel": split,
                    "kv_cache_tokens": cache,
                }
                at = Placement(base.devices, base.layout, **{**values, "zero": base.zero, **self.pinned})
                found.setdefault((micro_batches(call.kind, self.shape, call.work, at)[:2], split), at)
        placements = list(found.values())
        if "draft_tokens" not in self.pinned and drafter_cache_bytes(self.machine, self.part, None):
            # Such a drafter costs memory and time even while it has no drafts to make.
            placements[:0] = [replace(at, draft_tokens=0) for at in placements]
        priced: list[tuple[float, Placement]] = []
        for at in placements:
            seconds = self._price(at)
            smaller = (time for time, other in priced if other.micro_batch_tokens < at.micro_batch_tokens)
            if self.machine.gpu or seconds < (1 - WORTH_MEMORY) * min(smaller, default=inf):
                priced.append((seconds, at))
        return sorted(priced, key=_seconds)

    @cached_property
    def _frugal(self) -> list[PricedPlacement]:
        """Those that no other beats in both time and memory."""
        priced = list(self._plain)
        if self.call.kind == "train" and "recompute" not in self.pinned:
            again = [replace(at, recompute=True) for _, at in priced]
            priced += [(self._price(at), at) for at in again]
        front: list[PricedPlacement] = []
        for seconds, at in sorted(priced, key=_seconds):
            if any(_no_larger(option.placement, at) for option in front):
                continue
            option = self._option(seconds, at)
            if not front or option.working_bytes < front[-1].working_bytes:
                front.append(option)
        return front

    def _with_cache(self, option: PricedPlacement, free_bytes: float) -> PricedPlacement:
        """A generate call gives up blocks of its KV cache until it fits."""
        at, over = option.placement, option.working_bytes - free_bytes
        if over <= 0 or not at.kv_cache_tokens or "kv_cache_tokens" in self.pinned:
            return option
        per_token = max(
            cache_bytes_per_token(self.machine, self.part, stage, self.call.work, at)
            for stage, _ in self.part.kinds
        )
        tokens = int((at.kv_cache_tokens - over / per_token) // BLOCK_TOKENS) * BLOCK_TOKENS
        at = replace(at, kv_cache_tokens=max(tokens, sum(longest_lengths(self.call.work))))
        return self._option(self._price(at), at)

    def _price(self, at: Placement) -> float:
        return call_seconds(self.machine, self.call.kind, self.shape, self.call.work, at)

    def _option(self, seconds: float, at: Placement) -> PricedPlacement:
        call = self.call
        working = peak_working_bytes(self.machine, call.kind, self.shape, call.work, at)
        if at.draft_tokens == 0:
            # Its drafter is not loaded after all.
            working -= self.drafter_bytes
        return PricedPlacement(seconds, working + self.staging_bytes, at)


def _no_larger(one: Placement, other: Placement) -> bool:
    """Whether `one` needs no more memory, as far as their options alone tell."""
    switches = one.recompute >= other.recompute and one.sequence_parallel >= other.sequence_parallel
    switches = switches and (one.draft_tokens == 0 or other.draft_tokens != 0)
    return switches and one.micro_batch_tokens <= other.micro_batch_tokens


def _seconds(priced: tuple) -> float:
    return priced[0]
