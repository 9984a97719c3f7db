"""Keeps DP replicas in step while they generate, where each holds experts that the others need.

Every pass is a pass of all replicas. One with nothing to decode only runs the tokens that it is sent.
"""

import torch

from ..replica import Replica


class ExpertLockstep:
    """One replica's part in those passes. It does nothing in a layout whose replicas share no experts."""

    def __init__(self, replica: Replica) -> None:
        self._mesh = replica.mesh
        # A stock model has none.
        banks = getattr(replica.model, "banks", {})
        self._banks = list(banks.values()) if self._mesh.layout.shares_experts else []

    def begin_pass(self) -> None:
        if self._banks:
            self._count_unfinished(is_unfinished=True)

    def serve_idle_pass(self) -> None:
        """Lets the others take a pass while this replica waits for an episode."""
        self.begin_pass()
        self._serve_experts()

    def serve_until_all_finish(self) -> None:
        """Returns once all replicas have called it."""
        while self._banks and self._count_unfinished(is_unfinished=False).item():
            self._serve_experts()

    def _count_unfinished(self, is_unfinished: bool) -> torch.Tensor:
        own = torch.full((1,), int(is_unfinished), device=self._mesh.device)
        return self._mesh.stage.sum_(own)

    @torch.inference_mode()
    def _serve_experts(self) -> None:
        for bank in self._banks:
            bank.serve()
