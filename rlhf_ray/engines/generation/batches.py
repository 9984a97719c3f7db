"""The two kinds of batch that use the KV cache."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
from torch import Tensor

from planner.engines.paging import BLOCK_TOKENS, blocks_for

from ...models.devices import upload
from ...models.forward_constants import AttentionConfig
from ...models.kernels.paged_attention import KVCache, decode_attention
from ...models.pack import PackedBatch
from ..batching import PrefixGroup, common_prefix_length
from .samples import SampleState

FIELDS = 4  # of a decode step's row, before its block table: token, position, key, and place in the response


class PrefillBatch(PackedBatch):
    """All the tokens of some samples, each prompt once. It writes their keys and values to their blocks."""

    def __init__(self, cache: KVCache, first_layer: int, samples: Sequence[SampleState], flash: bool) -> None:
        groups = [list(group) for _, group in groupby(samples, key=lambda sample: sample.prompt)]
        prompts = [group[0].prompt.tokens for group in groups]
        prefix_groups = []
        for prompt, group in zip(prompts, groups, strict=True):
            shared_tokens = len(prompt) if len(group) > 1 else 0
            prefix_groups.append((shared_tokens, [sample.sequence for sample in group]))
        common = common_prefix_length(prompts, [PrefixGroup((number,)) for number in range(len(prompts))])
        super().__init__(prefix_groups, cache.data.device, flash, common)
        self.read_at([[-1]] * len(samples))

        rows, slots, written = [], [], set()
        for sample, places in zip(samples, self.places, strict=True):
            start = len(sample.prompt.blocks) * BLOCK_TOKENS if sample.prompt in written else 0
            written.add(sample.prompt)
            positions = np.arange(start, sample.length)
            rows.append(places[start:])
            slots.append(
                np.take(sample.blocks, positions // BLOCK_TOKENS) * BLOCK_TOKENS + positions % BLOCK_TOKENS
            )
        self._rows, self._slots = upload(
            np.stack([np.concatenate(rows), np.concatenate(slots)]), self.tokens.device
        )
        self._cache, self._first_layer = cache, first_layer

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, how: AttentionConfig) -> Tensor:
        new = (each.index_select(0, self._rows) for each in (k, v))
        self._cache.write(layer - self._first_layer, self._slots, *new)
        return super().attend(layer, q, k, v, how)


class DecodeBatch:
    """One token for each row of `inputs`, which `decode_inputs` gives."""

    def __init__(self, cache: KVCache, first_layer: int, inputs: Tensor, static: bool) -> None:
        self.tokens, self.positions, self.keys, self.steps = inputs[:, :FIELDS].unbind(1)
        self.rows: Tensor | None = None
        self.static, self._first_layer = static, first_layer
        self._attend = decode_attention(cache, inputs[:, FIELDS:], self.positions)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, how: AttentionConfig) -> Tensor:
        return self._attend(layer - self._first_layer, q, k, v, how)


def decode_inputs(samples: Sequence[SampleState], table: np.ndarray) -> np.ndarray:
    """int64 [samples, FIELDS + blocks]: all that a decode step needs, so that it takes one copy to the device."""
    fields = np.array([(s.tokens[-1], s.length - 1, s.key, len(s.tokens)) for s in samples], np.int64)
    width = blocks_for(fields[:, 1].max() + 1)
    return np.concatenate([fields, table[[sample.seat for sample in samples], :width]], 1)
