"""The Ray actor that is one rank of a vLLM engine."""

from pathlib import Path

import ray
import torch

from ..engines.vllm.engine import VllmEngine
from ..engines.vllm.process import RankPlace, set_environment
from ..engines.vllm.settings import VllmSettings
from .world import ProcessWorld, Rendezvous


class VllmProcess(VllmEngine):
    """An engine's ranks form a world of their own, in the workers' way. vLLM's way listens on every address."""

    def take_place(self, settings: VllmSettings, place: RankPlace) -> Rendezvous | None:
        """The first of several ranks gives where they all meet."""
        set_environment(place)
        if settings.layout.size == 1:
            return None
        self._world = ProcessWorld(place.host, torch.device("cuda" if place.gpus else "cpu"))
        if place.rank > 0:
            return None
        return self._world.host_rendezvous(Path(ray.get_runtime_context().get_temp_dir()))

    def join_and_start(self, settings: VllmSettings, place: RankPlace, rendezvous: Rendezvous | None) -> None:
        if rendezvous:
            self._world.join(place.rank, settings.layout.size, rendezvous)
        self.start(settings, place)
