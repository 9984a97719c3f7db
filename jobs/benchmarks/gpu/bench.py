"""What the stages share: the device, models with random weights, and a clock."""

import json
import statistics
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar
from unittest.mock import patch

import torch
from torch import Tensor

from planner.geometry import shards
from planner.hardware.profiles import GIB
from planner.shapes.catalog import known_config
from planner.shapes.model import ModelShape
from rlhf_ray.engines import replica
from rlhf_ray.engines.training import trainer
from rlhf_ray.models.loading import piece_view
from rlhf_ray.models.spec import LoraSpec, ModelSpec

from ..speed_workloads import peak_bytes

Figures = Iterator[dict[str, Any]]
Stage = Callable[["Bench"], Figures]
Size = TypeVar("Size")

TINY = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "intermediate_size": 96,
    "vocab_size": 320,
}
TINY_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


@dataclass(frozen=True)
class Bench:
    device: torch.device
    ceilings: Mapping[str, Any]  # as that stage measured them

    @property
    def gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def dtype(self) -> torch.dtype:
        return self.size(torch.bfloat16, torch.float32)

    def size(self, real: Size, tiny: Size) -> Size:
        return real if self.gpu else tiny

    def spec(
        self, name: str, tiny: bool = False, labels: int = 0, lora_rank: int = 0, **changes: Any
    ) -> ModelSpec:
        """A model of the planner's catalog, which needs no files."""
        config = (known_config(name) or {}) | changes
        if tiny or not self.gpu:
            config |= TINY | (TINY_EXPERTS if "num_experts" in config else {})
        shape, lora = (
            ModelShape.from_config(config, labels, lora_rank),
            LoraSpec(lora_rank) if lora_rank else None,
        )
        return ModelSpec(name, shape, json.dumps(config), "value" if labels else "lm", lora=lora)

    def now(self) -> float:
        if self.gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def seconds(self, run: Callable[[], object], repeats: int = 1, runs: int = 3) -> float:
        """The median for one call, after one that warms up. Each run has `repeats` calls in a row."""
        run()
        times = []
        for _ in range(runs):
            start = self.now()
            for _ in range(repeats):
                run()
            times.append((self.now() - start) / repeats)
        return statistics.median(times)

    def memory(self) -> dict[str, float]:
        """The peak with the process's own share, as the planner predicts it; and that of tensors alone."""
        if not self.gpu:
            return {"peak_gib": peak_bytes() / GIB}
        free, total = torch.cuda.mem_get_info()
        process = total - free - torch.cuda.memory_reserved()
        return {
            "peak_gib": (process + torch.cuda.max_memory_reserved()) / GIB,
            "peak_tensors_gib": torch.cuda.max_memory_allocated() / GIB,
            "process_gib": process / GIB,
        }


@torch.no_grad()
def load_random(spec: ModelSpec, pieces: Iterable[shards.ShardPiece], into: Mapping[str, Tensor]) -> None:
    """Values of a usual size, which depend on a tensor's name alone. Zeros would draw less power."""
    dims = shards.logical_tensors(spec.shape)
    for piece in pieces:
        target = piece_view(into, piece)
        if piece.tensor.endswith(("norm", "lora_b")):
            target.fill_(piece.tensor.endswith("norm"))
            continue
        generator = torch.Generator(target.device).manual_seed(zlib.crc32(piece.tensor.encode()))
        whole = target.new_empty(dims[piece.tensor], dtype=torch.bfloat16).normal_(
            0, 0.02, generator=generator
        )
        target.copy_(whole[tuple(slice(*span) for span in piece.box)])


@contextmanager
def random_weights() -> Iterator[None]:
    """Writing and reading a large checkpoint would take much of the time that there is."""
    with patch.object(replica, "load_pieces", load_random), patch.object(trainer, "load_pieces", load_random):
        yield
