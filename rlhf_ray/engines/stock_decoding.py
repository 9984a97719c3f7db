"""Generation on the stock path: transformers' own loop and cache, with our draws."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..models.decoder import Options
from ..models.stock import quiet
from .decoding import Request, Row, Token, draw, rows_of
from .replica import Replica


def decode_stock(replica: Replica, requests: Sequence[Request], slots: int, capacity: int) -> Iterator[Token]:
    """Only prompts of one length share a batch: padding on the left is wrong for some recurrent layers."""
    replica.onload()
    samples = [(request.prompt, row) for request in requests for row in rows_of(request, capacity)]
    samples.sort(key=lambda pair: len(pair[0]))
    for _, run in groupby(samples, key=lambda pair: len(pair[0])):
        alike = list(run)
        for start in range(0, len(alike), slots):
            prompts, rows = zip(*alike[start : start + slots], strict=True)
            yield from _batch(replica, np.stack(prompts), rows)


@torch.no_grad()
def _batch(replica: Replica, prompts: np.ndarray, rows: Sequence[Row]) -> list[Token]:
    from transformers import GenerationConfig

    tokens: list[Token] = []
    running = list(range(len(rows)))

    def choose(ids: Tensor, logits: Tensor) -> Tensor:
        draws = draw(logits[running].float(), [rows[number] for number in running]).tolist()
        new = [rows[number].accept(*values) for number, values in zip(running, draws, strict=True)]
        tokens.extend(new)
        running[:] = [number for number, token in zip(running, new, strict=True) if not token.finish]
        chosen = torch.tensor([[row.token] for row in rows], device=logits.device)
        return torch.zeros_like(logits).scatter_(1, chosen, 1.0)  # for the greedy loop to pick

    def done(ids: Tensor, *_: Any, **__: Any) -> Tensor:
        return torch.full(ids.shape[:1], not running, device=ids.device)

    stock: Any = replica.model
    stock.options = Options()
    stock.model.generation_config = GenerationConfig()  # the checkpoint's may hold penalties
    ids = torch.as_tensor(prompts, dtype=torch.long, device=replica.mesh.device)
    with quiet():
        stock.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=rows[0].limit,
            logits_processor=[choose],
            stopping_criteria=[done],
            use_cache=True,
            synced_gpus=False,
        )
    return tokens
