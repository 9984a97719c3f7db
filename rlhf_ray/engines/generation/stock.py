"""Generation on the stock path: transformers' own loop and cache, with our draws."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...models.layers.block import ForwardOptions
from ...models.stock import quiet_transformers
from ...util.progress import note_progress
from ..replica import Replica
from .protocol import GenerationRequest, SampledToken, check_request
from .runner import draw_tokens
from .samples import SampleState, samples_of


class StockEngine:
    """A step runs a batch of up to `max_samples` to its end.

    Only prompts of one length share a batch: padding on the left is wrong for some recurrent layers.
    """

    def __init__(self, replica: Replica, max_samples: int, max_tokens: int) -> None:
        replica.onload()
        self.max_tokens = max_tokens
        self._replica, self._max_samples = replica, max_samples
        self._waiting: dict[int, SampleState] = {}

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def add(self, request: GenerationRequest) -> None:
        check_request(request, self.max_tokens)
        self._waiting |= {sample.id: sample for sample in samples_of(request, self.max_tokens)}

    def step(self) -> list[SampledToken]:
        """The oldest sample, and those that can share its batch."""
        if not self._waiting:
            return []
        oldest = next(iter(self._waiting.values()))
        alike = [id for id, sample in self._waiting.items() if sample.length == oldest.length]
        return _batch(self._replica, [self._waiting.pop(id) for id in alike[: self._max_samples]])

    def cancel(self, id: int) -> None:
        self._waiting.pop(id, None)

    def close(self) -> None:
        """It holds no cache between steps."""


@torch.no_grad()
def _batch(replica: Replica, rows: Sequence[SampleState]) -> list[SampledToken]:
    from transformers import GenerationConfig

    tokens: list[SampledToken] = []
    running = list(range(len(rows)))

    def choose(ids: Tensor, logits: Tensor) -> Tensor:
        draws = draw_tokens(logits[running].float(), [rows[number] for number in running]).tolist()
        new = [rows[number].accept(*values) for number, values in zip(running, draws, strict=True)]
        tokens.extend(new)
        note_progress()  # a step is a whole batch, which may take an hour
        running[:] = [number for number, token in zip(running, new, strict=True) if not token.finish]
        chosen = torch.tensor([[row.tokens[-1]] for row in rows], device=logits.device)
        return torch.zeros_like(logits).scatter_(1, chosen, 1.0)  # for the greedy loop to pick

    def done(ids: Tensor, *_: Any, **__: Any) -> Tensor:
        return torch.full(ids.shape[:1], not running, device=ids.device)

    stock: Any = replica.model
    stock.options = ForwardOptions()
    stock.model.generation_config = GenerationConfig()  # the checkpoint's may hold penalties
    prompts = np.stack([row.sequence for row in rows])
    ids = torch.as_tensor(prompts, dtype=torch.long, device=replica.mesh.device)
    with quiet_transformers():
        stock.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=max(row.limit - len(row.tokens) for row in rows),
            logits_processor=[choose],
            stopping_criteria=[done],
            use_cache=True,
            synced_gpus=False,
        )
    return tokens
