"""The kinds of batch that use the KV cache."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from planner.engines.paging import BLOCK_TOKENS, blocks_for

from ...models.attention import QUERY_BLOCK, causal_bias, masked_attention
from ...models.devices import upload
from ...models.flash import varlen_attention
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
            rows.append(places[start:])
            slots.append(_slots(sample, start))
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


class MixedBatch:
    """One token for each of the `decoding` samples, and then the tokens of each `joining` one that are not cached."""

    static = False

    def __init__(
        self,
        cache: KVCache,
        first_layer: int,
        decoding: Sequence[SampleState],
        joining: Sequence[SampleState],
        table: np.ndarray,
        flash: bool,
    ) -> None:
        device, self._cache, self._first_layer, self._flash = cache.data.device, cache, first_layer, flash
        self._count = len(decoding)
        if decoding:
            self._decode = DecodeBatch(
                cache, first_layer, upload(decode_inputs(decoding, table), device), False
            )
        tokens: list = [
            [one.tokens[-1] for one in decoding],
            *(one.sequence[one.cached :] for one in joining),
        ]
        positions: list = [
            [one.length - 1 for one in decoding],
            *(np.arange(one.cached, one.length) for one in joining),
        ]
        self.tokens, self.positions = upload(
            np.stack([np.concatenate(tokens), np.concatenate(positions)]).astype(np.int64), device
        )
        self._queries, self._keys = (
            [one.length - one.cached for one in joining],
            [one.length for one in joining],
        )
        self.rows: Tensor | None = upload(np.cumsum([1] * len(decoding) + self._queries) - 1, device)
        self._written = upload(np.concatenate([_slots(one, one.cached) for one in joining]), device)
        self._read = upload(np.concatenate([_slots(one, 0) for one in joining]), device)
        self._starts = [
            upload(np.cumsum([0, *each]), device, torch.int32) for each in (self._queries, self._keys)
        ]

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, how: AttentionConfig) -> Tensor:
        count, stage_layer = self._count, layer - self._first_layer
        outputs = [self._decode.attend(layer, q[:count], k[:count], v[:count], how)] if count else []
        self._cache.write(stage_layer, self._written, k[count:], v[count:])
        keys, values = (stored.index_select(1, self._read) for stored in self._cache.data[stage_layer])
        if self._flash:
            packed = (x.contiguous() for x in (q[count:], keys.transpose(0, 1), values.transpose(0, 1)))
            bounds = (*self._starts, max(self._queries), max(self._keys))
            return torch.cat([*outputs, varlen_attention(*packed, *bounds, how=how)])
        queries, positions = q[count:].split(self._queries), self.positions[count:].split(self._queries)
        for *own, key, value in zip(
            queries, positions, keys.split(self._keys, 1), values.split(self._keys, 1), strict=True
        ):
            for block, at in zip(*(each.split(QUERY_BLOCK) for each in own), strict=True):
                bias = causal_bias(at[None], range(key.shape[1]), how.window, q.dtype)
                output = masked_attention(block.transpose(0, 1)[None], key[None], value[None], bias, how)
                outputs.append(output[0].transpose(0, 1))
        return torch.cat(outputs)


def _slots(sample: SampleState, start: int) -> np.ndarray:
    """Of its tokens from `start` on."""
    positions = np.arange(start, sample.length)
    return np.take(sample.blocks, positions // BLOCK_TOKENS) * BLOCK_TOKENS + positions % BLOCK_TOKENS


def decode_inputs(samples: Sequence[SampleState], table: np.ndarray) -> np.ndarray:
    """int64 [samples, FIELDS + blocks]: all that a decode step needs, so that it takes one copy to the device."""
    fields = np.array([(s.tokens[-1], s.length - 1, s.key, s.step) for s in samples], np.int64)
    width = blocks_for(fields[:, 1].max() + 1)
    return np.concatenate([fields, table[[sample.seat for sample in samples], :width]], 1)
