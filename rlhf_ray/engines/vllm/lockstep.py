"""Keeps an engine's DP replicas in step, where each holds experts that the others need.

Every pass is a pass of all replicas. One with nothing to decode runs a dummy batch, and so serves its experts.
All draft as many tokens, since a head may have experts too.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .drafts import DraftControl


class _Others(NamedTuple):
    take_a_pass: bool
    are_unfinished: bool
    most_rows: int  # the samples that the fullest replica is decoding


class ReplicaLockstep:
    """One rank's part in those passes."""

    def __init__(self, llm_engine: Any, drafts: DraftControl | None) -> None:
        from vllm.distributed import get_dp_group

        self._core = llm_engine.engine_core
        self._scheduler = self._core.engine_core.scheduler
        self._drafts = drafts
        self._group = get_dp_group().cpu_group
        self._passes = 0  # the same on all replicas

    def steps_left(self, turn_steps: int) -> int:
        """Turns end at the same pass on all replicas, since all wait while one talks to its worker."""
        return turn_steps - self._passes % turn_steps

    def begin_pass(self) -> None:
        self._agree(takes_a_pass=True, is_unfinished=True)

    def serve_idle_passes(self, turn_steps: int) -> None:
        """Lets the others take a turn while this replica waits for an episode."""
        for _ in range(self.steps_left(turn_steps)):
            if not self._serve(is_unfinished=True).take_a_pass:
                return

    def serve_until_all_finish(self) -> None:
        """Returns once all replicas have called it."""
        while self._serve(is_unfinished=False).are_unfinished:
            pass

    def _serve(self, is_unfinished: bool) -> _Others:
        others = self._agree(takes_a_pass=False, is_unfinished=is_unfinished)
        if others.take_a_pass:
            self._core.execute_dummy_batch()
        return others

    def _agree(self, takes_a_pass: bool, is_unfinished: bool) -> _Others:
        own = [takes_a_pass, is_unfinished, len(self._scheduler.running)]
        most = torch.tensor(own, dtype=torch.int32, device="cpu")
        dist.all_reduce(most, dist.ReduceOp.MAX, self._group)
        others = _Others(bool(most[0]), bool(most[1]), int(most[2]))
        self._passes += others.take_a_pass
        if others.take_a_pass and self._drafts:
            self._drafts.begin_common_step(others.most_rows)
        return others
