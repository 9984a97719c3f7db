"""The kinds of batch that use the KV cache."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from planner.engines.builtin import QUERY_BLOCK
from planner.engines.paging import BLOCK_TOKENS, blocks_for

from ...models.devices import upload
from ...models.forward_constants import AttentionConfig
from ...models.layers.pack import PackedBatch
from ...models.ops.attention import causal_bias, masked_attention
from ...models.ops.flash import varlen_attention
from ...models.ops.paged_attention import KVCache, decode_attention
from ...models.ops.scan import ScanInputs, scan_step
from ...models.parallel.context import ContextSplit
from ..batching import PrefixGroup, common_prefix_length
from .samples import SampleState

# Of a decode step's row, before its block table: token, position, key, place in the response, and row of the states.
FIELDS = 5


class RecurrentStates:
    """What the recurrent layers remember of each running sample, in the row after its seat.

    Row 0 takes what the padding of a CUDA graph writes. A table is made by the first prefill.
    """

    def __init__(self, seats: int) -> None:
        self._seats, self._tables = seats, dict[tuple[str, int], Tensor]()

    def read(self, kind: str, slot: int, seats: Tensor) -> Tensor:
        return self._tables[kind, slot].index_select(0, seats)

    def write(self, kind: str, slot: int, seats: Tensor, values: Tensor) -> None:
        if (kind, slot) not in self._tables:
            self._tables[kind, slot] = values.new_zeros(self._seats + 1, *values.shape[1:])
        self._tables[kind, slot].index_copy_(0, seats, values)

    def release(self) -> None:
        self._tables = {}


class PrefillBatch(PackedBatch):
    """All the tokens of some samples, each prompt once. It writes their keys and values to their blocks."""

    def __init__(
        self, cache: KVCache, samples: Sequence[SampleState], flash: bool, states: RecurrentStates
    ) -> None:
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
        self._cache, self._states = cache, states
        self._seats = upload(np.array([sample.seat + 1 for sample in samples]), self.tokens.device)

    def store(self, slot: int, k: Tensor, v: Tensor) -> None:
        self._cache.write(slot, self._slots, k.index_select(0, self._rows), v.index_select(0, self._rows))

    def convolve(self, slot: int, x: Tensor, weight: Tensor) -> Tensor:
        self._states.write("inputs", slot, self._seats, self._scan.tails(x, len(weight) - 1))
        return super().convolve(slot, x, weight)

    def scan(self, slot: int, inputs: ScanInputs) -> Tensor:
        output, last = self._scan(inputs)
        self._states.write("state", slot, self._seats, self._scan.for_each_sequence(last))
        return output


class DecodeBatch:
    """One token for each row of `inputs`, which `decode_inputs` gives."""

    reads_cache, context = True, ContextSplit()

    def __init__(
        self, cache: KVCache, inputs: Tensor, static: bool, states: RecurrentStates | None = None
    ) -> None:
        self.tokens, self.positions, self.keys, self.steps, self._seats = inputs[:, :FIELDS].unbind(1)
        self.rows: Tensor | None = None
        self.static, self._states = static, states
        self._attend = decode_attention(cache, inputs[:, FIELDS:], self.positions)

    def attend(self, slot: int, q: Tensor, k: Tensor, v: Tensor, how: AttentionConfig) -> Tensor:
        return self._attend(slot, q, k, v, how)

    def convolve(self, slot: int, x: Tensor, weight: Tensor) -> Tensor:
        assert self._states
        states, seats = self._states, self._seats
        window = torch.cat([states.read("inputs", slot, seats), x[:, None]], 1)
        states.write("inputs", slot, seats, window[:, 1:])
        return (window * weight.float()).sum(1)

    def scan(self, slot: int, inputs: ScanInputs) -> Tensor:
        assert self._states
        states, seats = self._states, self._seats
        output = scan_step(state := states.read("state", slot, seats), inputs)
        states.write("state", slot, seats, state)
        return output


class MixedBatch:
    """One token for each of the `decoding` samples, and then the tokens of each `joining` one that are not cached."""

    static, reads_cache, context = False, True, ContextSplit()

    def __init__(
        self,
        cache: KVCache,
        decoding: Sequence[SampleState],
        joining: Sequence[SampleState],
        table: np.ndarray,
        flash: bool,
    ) -> None:
        device, self._cache, self._flash = cache.data.device, cache, flash and cache.kernel
        self._count = len(decoding)
        if decoding:
            self._decode = DecodeBatch(cache, upload(decode_inputs(decoding, table), device), False)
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

    def attend(self, slot: int, q: Tensor, k: Tensor, v: Tensor, how: AttentionConfig) -> Tensor:
        count = self._count
        outputs = [self._decode.attend(slot, q[:count], k[:count], v[:count], how)] if count else []
        self._cache.write(slot, self._written, k[count:], v[count:])
        sides = self._cache.data[slot].index_select(2, self._read)
        keys, values = sides[0], sides[-1]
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
    fields = np.array([(s.tokens[-1], s.length - 1, s.key, s.step, s.seat + 1) for s in samples], np.int64)
    width = blocks_for(fields[:, 1].max() + 1)
    return np.concatenate([fields, table[[sample.seat for sample in samples], :width]], 1)
