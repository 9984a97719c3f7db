"""The kinds of batch that use the KV cache.

A slot of the cache is a block's number times `BLOCK_TOKENS`, plus a token's place in that block. In each layer, a batch
writes the keys and values of all its tokens before a joining sample reads any. So samples can share a block in the very
pass that fills it.
"""

from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from planner.engines.builtin import QUERY_BLOCK
from planner.engines.paging import BLOCK_TOKENS, blocks_for

from ...images.tokens import ImageIndex
from ...models.devices import upload
from ...models.forward_constants import AttentionConfig
from ...models.layers.pack import PackedBatch
from ...models.ops.attention import causal_bias, masked_attention
from ...models.ops.flash import varlen_attention
from ...models.ops.paged_attention import KVCache, decode_attention
from ...models.ops.recurrent_step import convolve_token, scan_token
from ...models.ops.scan import ScanInputs
from ...models.parallel.context import ContextSplit
from ...models.vision.rows import PassImages, attend_across_image
from ..batching import PrefixGroup, common_prefix_length
from .recurrent_states import RecurrentStates
from .samples import SampleState

# Of a decode step's row, before its block table: token, position, rotary position, key, place in the response, and row
# of the states.
FIELDS = 6


class PrefillBatch(PackedBatch):
    """All the tokens of some samples, each prompt once. It writes their keys and values to their blocks."""

    def __init__(
        self, cache: KVCache, samples: Sequence[SampleState], flash: bool, states: RecurrentStates
    ) -> None:
        device = cache.data.device
        prompts = []
        prefix_groups = []
        for prompt, members in groupby(samples, key=attrgetter("prompt")):
            sequences = [sample.sequence for sample in members]
            shared_tokens = len(prompt.tokens) if len(sequences) > 1 else 0
            prompts.append(prompt.tokens)
            prefix_groups.append((shared_tokens, sequences))
        each_alone = [PrefixGroup((number,)) for number in range(len(prompts))]
        common_prefix = common_prefix_length(prompts, each_alone)
        super().__init__(prefix_groups, device, flash, common_prefix, images=_images_of(samples))
        self.read_at([[-1]] * len(samples))

        rows = []
        slots = []
        written_prompts = set()
        for sample, places in zip(samples, self.places, strict=True):
            start = 0
            if sample.prompt in written_prompts:
                # An earlier sample writes the full blocks of its prompt, which they share.
                start = len(sample.prompt.tokens) // BLOCK_TOKENS * BLOCK_TOKENS
            written_prompts.add(sample.prompt)
            rows.append(places[start:])
            slots.append(_cache_slots(sample, start))
        # One copy to the device takes both.
        self._rows, self._slots = upload(np.stack([np.concatenate(rows), np.concatenate(slots)]), device)
        self._cache = cache
        self._states = states
        self._state_rows = upload(np.array([sample.seat + 1 for sample in samples]), device)

    def store(self, slot: int, k: Tensor, v: Tensor) -> None:
        self._cache.write(slot, self._slots, k.index_select(0, self._rows), v.index_select(0, self._rows))

    def convolve(self, slot: int, x: Tensor, weight: Tensor) -> Tensor:
        self._states.write("inputs", slot, self._state_rows, self._scan.tails(x, len(weight) - 1))
        return super().convolve(slot, x, weight)

    def scan(self, slot: int, inputs: ScanInputs) -> Tensor:
        output, last = self._scan(inputs)
        self._states.write("state", slot, self._state_rows, self._scan.for_each_sequence(last))
        return output


class DecodeBatch:
    """One token for each row of `inputs`, which `decode_inputs` gives."""

    reads_cache = True
    context = ContextSplit()
    images: PassImages | None = None

    def __init__(
        self, cache: KVCache, inputs: Tensor, static: bool, states: RecurrentStates | None = None
    ) -> None:
        self.tokens, self.positions, _, self.keys, self.steps, self._state_rows = inputs[:, :FIELDS].unbind(1)
        self.rotary_positions: Tensor | None = inputs[:, 2:3]
        self.rows: Tensor | None = None
        self.static = static
        self._states = states
        self._attend = decode_attention(cache, inputs[:, FIELDS:], self.positions)

    def attend(self, slot: int, q: Tensor, k: Tensor, v: Tensor, how: AttentionConfig) -> Tensor:
        return self._attend(slot, q, k, v, how)

    def convolve(self, slot: int, x: Tensor, weight: Tensor) -> Tensor:
        assert self._states
        return convolve_token(self._states.table("inputs", slot), self._state_rows, x, weight)

    def scan(self, slot: int, inputs: ScanInputs) -> Tensor:
        assert self._states
        return scan_token(self._states.table("state", slot), self._state_rows, inputs)


class MixedBatch:
    """One token for each of the `decoding` samples, and then the tokens of each `joining` one that are not cached."""

    static = False
    reads_cache = True
    context = ContextSplit()

    def __init__(
        self,
        cache: KVCache,
        decoding: Sequence[SampleState],
        joining: Sequence[SampleState],
        table: np.ndarray,
        flash: bool,
    ) -> None:
        device = cache.data.device
        self._cache = cache
        self._flash = flash and cache.kernel
        self._decoding_count = len(decoding)
        if decoding:
            self._decode = DecodeBatch(cache, upload(decode_inputs(decoding, table), device), static=False)

        tokens = [np.array([sample.tokens[-1] for sample in decoding], np.int64)]
        positions = [np.array([sample.length - 1 for sample in decoding], np.int64)]
        for sample in joining:
            tokens.append(sample.sequence[sample.cached :])
            positions.append(np.arange(sample.cached, sample.length))
        # One copy to the device takes both. An image's rows embed token 0, which is then replaced.
        rows = np.stack([np.concatenate(tokens).clip(min=0), np.concatenate(positions)])
        self.tokens, self.positions = upload(rows, device)
        self.images: PassImages | None = None
        self.rotary_positions: Tensor | None = None
        if any(sample.prompt.images for sample in (*decoding, *joining)):
            self._place_images(decoding, joining, rows[1])

        # For each joining sample.
        self._query_counts = [sample.length - sample.cached for sample in joining]
        self._key_counts = [sample.length for sample in joining]
        last_rows = np.cumsum([1] * len(decoding) + self._query_counts) - 1
        self.rows: Tensor | None = upload(last_rows, device)
        written_slots = [_cache_slots(sample, sample.cached) for sample in joining]
        read_slots = [_cache_slots(sample, 0) for sample in joining]
        self._written_slots = upload(np.concatenate(written_slots), device)
        self._read_slots = upload(np.concatenate(read_slots), device)
        self._query_starts = upload(np.cumsum([0, *self._query_counts]), device, torch.int32)
        self._key_starts = upload(np.cumsum([0, *self._key_counts]), device, torch.int32)

    def attend(self, slot: int, q: Tensor, k: Tensor, v: Tensor, how: AttentionConfig) -> Tensor:
        count = self._decoding_count
        outputs = []
        if count:
            outputs.append(self._decode.attend(slot, q[:count], k[:count], v[:count], how))
        self._cache.write(slot, self._written_slots, k[count:], v[count:])
        # A latent cache has one side, which serves as both. Each is [heads, tokens, width].
        sides = self._cache.data[slot].index_select(2, self._read_slots)
        keys = sides[0]
        values = sides[-1]
        if self._flash:
            outputs.append(self._attend_packed(q[count:], keys, values, how))
        else:
            outputs += self._attend_in_blocks(q[count:], keys, values, how)
        output = torch.cat(outputs)
        for sample, positions in self.images.spans if self.images and how.whole_images else ():
            first_row = self._places[sample][positions[0]]
            rows = slice(first_row, first_row + len(positions))
            first_key = sum(self._key_counts[:sample])
            seen = slice(first_key, first_key + positions[-1] + 1)
            output[rows] = attend_across_image(q[rows], keys[:, seen], values[:, seen], positions, how)
        return output

    def _place_images(
        self, decoding: Sequence[SampleState], joining: Sequence[SampleState], positions: np.ndarray
    ) -> None:
        """A joining sample's images may be cached, wholly or in part."""
        device = self.tokens.device
        self._places = []
        row = len(decoding)
        for sample in joining:
            places = np.full(sample.length, -1)
            places[sample.cached :] = row + np.arange(sample.length - sample.cached)
            self._places.append(places)
            row = places[-1] + 1
        sequences = [sample.sequence for sample in joining]
        self.images = PassImages(
            sequences, self._places, _images_of(joining), ContextSplit(tokens=row), device
        )
        rotary = positions.copy()
        rotary[: len(decoding)] += np.array([sample.prompt.rotary_shift for sample in decoding], np.int64)
        axes = self.images.axes(rotary)
        self.rotary_positions = upload(rotary[:, None], device) if axes is None else axes

    def _attend_packed(self, queries: Tensor, keys: Tensor, values: Tensor, how: AttentionConfig) -> Tensor:
        """All joining samples in one kernel."""
        return varlen_attention(
            queries.contiguous(),
            keys.transpose(0, 1).contiguous(),
            values.transpose(0, 1).contiguous(),
            self._query_starts,
            self._key_starts,
            max(self._query_counts),
            max(self._key_counts),
            how=how,
        )

    def _attend_in_blocks(
        self, queries: Tensor, keys: Tensor, values: Tensor, how: AttentionConfig
    ) -> list[Tensor]:
        """Some queries of one joining sample at a time, which bounds the memory of their scores."""
        by_sample = zip(
            queries.split(self._query_counts),
            self.positions[self._decoding_count :].split(self._query_counts),
            keys.split(self._key_counts, 1),
            values.split(self._key_counts, 1),
            strict=True,
        )
        outputs = []
        for own_queries, own_positions, own_keys, own_values in by_sample:
            blocks = zip(own_queries.split(QUERY_BLOCK), own_positions.split(QUERY_BLOCK), strict=True)
            for block, positions in blocks:
                bias = causal_bias(positions[None], range(own_keys.shape[1]), how.window, queries.dtype)
                by_head = block.transpose(0, 1)
                output = masked_attention(by_head[None], own_keys[None], own_values[None], bias, how)
                outputs.append(output[0].transpose(0, 1))
        return outputs


def _images_of(samples: Sequence[SampleState]) -> ImageIndex:
    return ImageIndex(image for sample in samples for image, _ in sample.prompt.images)


def _cache_slots(sample: SampleState, start: int) -> np.ndarray:
    """The slots of its tokens from `start` on."""
    positions = np.arange(start, sample.length)
    blocks = np.take(sample.blocks, positions // BLOCK_TOKENS)
    return blocks * BLOCK_TOKENS + positions % BLOCK_TOKENS


def decode_inputs(
    samples: Sequence[SampleState], table: np.ndarray, drafts: Sequence[Sequence[int]] = ()
) -> np.ndarray:
    """int64 [rows, FIELDS + blocks]: all that a decode step needs, so that it takes one copy to the device.

    A sample's row is followed by one for each of its `drafts`.
    """
    rows = []
    for number, sample in enumerate(samples):
        for ahead, token in enumerate((sample.tokens[-1], *(drafts[number] if drafts else ()))):
            position = sample.length - 1 + ahead
            rotary_position = position + sample.prompt.rotary_shift
            rows.append((token, position, rotary_position, sample.key, sample.step + ahead, sample.seat + 1))
    fields = np.array(rows, np.int64)
    last_position = fields[:, 1].max()
    seats = fields[:, FIELDS - 1] - 1
    return np.concatenate([fields, table[seats, : blocks_for(last_position + 1)]], 1)
