"""Generation on the stock path: transformers' own loop and cache, with our draws.

Its greedy loop is made to pick the token that our sampler has drawn, so a key gives the same tokens as in any engine.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...models.layers.block import ForwardOptions
from ...models.quiet import quiet_transformers
from ...util.progress import note_progress
from ..replica import Replica
from .draws import draw_tokens
from .protocol import GenerationRequest, SampledToken, check_request
from .samples import SampleState, samples_of


class StockEngine:
    """An engine whose step runs a batch of up to `max_samples` to its end.

    Only prompts of one length share a batch: padding on the left is wrong for some recurrent layers.
    """

    def __init__(self, replica: Replica, max_samples: int, max_tokens: int) -> None:
        replica.onload()
        self.max_tokens = max_tokens
        self._replica = replica
        self._max_samples = max_samples
        self._waiting: dict[int, SampleState] = {}

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def add(self, request: GenerationRequest) -> None:
        check_request(request, self.max_tokens)
        self._waiting |= {sample.id: sample for sample in samples_of(request, self.max_tokens)}

    def step(self) -> list[SampledToken]:
        """Runs the oldest sample, and those that can share its batch."""
        if not self._waiting:
            return []
        oldest = next(iter(self._waiting.values()))
        alike = [id for id, sample in self._waiting.items() if sample.length == oldest.length]
        samples = [self._waiting.pop(id) for id in alike[: self._max_samples]]
        return _generate_batch(self._replica, samples)

    def cancel(self, id: int) -> None:
        self._waiting.pop(id, None)

    def close(self) -> None:
        """It holds no cache between steps."""


@torch.no_grad()
def _generate_batch(replica: Replica, samples: Sequence[SampleState]) -> list[SampledToken]:
    from transformers import GenerationConfig

    tokens: list[SampledToken] = []
    running_rows = list(range(len(samples)))

    def force_draws(ids: Tensor, logits: Tensor) -> Tensor:
        """Gives scores of which the greedy loop picks our draws."""
        rows = list(running_rows)
        draws = draw_tokens(logits[rows].float(), [samples[row] for row in rows]).tolist()
        running_rows.clear()
        for row, draw in zip(rows, draws, strict=True):
            token = samples[row].accept_draw(*draw)
            tokens.append(token)
            if not token.finish:
                running_rows.append(row)
        # The engine's step is a whole batch, which may take an hour.
        note_progress()
        chosen = torch.tensor([[sample.tokens[-1]] for sample in samples], device=logits.device)
        return torch.zeros_like(logits).scatter_(1, chosen, 1.0)

    def all_have_ended(ids: Tensor, *_: Any, **__: Any) -> Tensor:
        return torch.full(ids.shape[:1], not running_rows, device=ids.device)

    stock: Any = replica.model
    stock.options = ForwardOptions()
    # The checkpoint's own may hold penalties.
    stock.model.generation_config = GenerationConfig()
    prompts = np.stack([sample.sequence for sample in samples])
    ids = torch.as_tensor(prompts, dtype=torch.long, device=replica.mesh.device)
    inputs = {"input_ids": ids}
    images = [image for sample in samples for image, _ in sample.prompt.images]
    if images:
        inputs |= stock.image_inputs(ids, ids < 0, images)
    with quiet_transformers():
        stock.model.generate(
            **inputs,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=max(sample.limit - len(sample.tokens) for sample in samples),
            logits_processor=[force_draws],
            stopping_criteria=[all_have_ended],
            use_cache=True,
            synced_gpus=False,
        )
    return tokens
