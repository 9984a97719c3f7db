"""Keeps DP replicas in step while they generate, where each holds experts that the others need."""

import torch

from ..replica import Replica


class ExpertLockstep:
    """Every pass is a pass of all replicas. One with nothing to decode only runs the tokens that it is sent."""

    def __init__(self, replica: Replica) -> None:
        self._mesh = replica.mesh
        banks = getattr(replica.model, "banks", {})  # a stock model has none
        self._banks = list(banks.values()) if self._mesh.layout.shares_experts else []

    def begin_pass(self) -> None:
        if self._banks:
            self._unfinished(1)

    def idle(self) -> None:
        """Lets the others take a pass while this replica waits for an episode."""
        self.begin_pass()
        self._serve()

    def finish(self) -> None:
        """Returns once all replicas have called it."""
        while self._banks and self._unfinished(0).item():
            self._serve()

    def _unfinished(self, mine: int) -> torch.Tensor:
        return self._mesh.stage.sum_(torch.full((1,), mine, device=self._mesh.device))

    @torch.inference_mode()
    def _serve(self) -> None:
        for bank in self._banks:
            bank.serve()
