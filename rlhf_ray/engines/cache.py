"""The KV cache, and the two kinds of batch that use it. A sequence lives in one slot of fixed capacity."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from planner.shards import rank_heads, stage_layers

from ..models.attention import causal_bias, masked_attention
from ..models.families import Attention
from ..models.flash import FlashDecoding
from ..models.pack import Pack
from .batching import Bundle, stem
from .replica import Replica


class Cache:
    """`data` is [layers, 2, slots, capacity, KV heads, width], in the memory order that its kernel reads."""

    def __init__(self, replica: Replica, slots: int, capacity: int) -> None:
        shape, mesh = replica.spec.shape, replica.mesh
        layers = stage_layers(shape, mesh.pp.size, mesh.pp.rank)
        heads = len(rank_heads(shape, mesh.tp.size, mesh.tp.rank)[1])
        inner = (capacity, heads) if replica.flash else (heads, capacity)
        # Zeros, because a masked NaN would still spread.
        data = torch.zeros(
            len(layers), 2, slots, *inner, shape.head_dim, dtype=replica.dtype, device=mesh.device
        )
        self.data = data if replica.flash else data.transpose(3, 4)
        self.layers = {layer: tuple(pair) for layer, pair in zip(layers, self.data, strict=True)}
        self.capacity, self.flash = capacity, replica.flash

    def move(self, source: int, target: int, length: int) -> None:
        self.data[:, :, target, :length] = self.data[:, :, source, :length]


class Prefill(Pack):
    """Runs each prompt once, and writes its keys and values to all its `slots`, one for each sample."""

    def __init__(self, cache: Cache, prompts: Sequence[np.ndarray], slots: Sequence[range]) -> None:
        device, common = cache.data.device, stem(prompts, [Bundle((n,)) for n in range(len(prompts))])
        super().__init__([(0, [prompt]) for prompt in prompts], device, cache.flash, common)
        self.read_at([[-1]] * len(prompts))
        self.cache, self.slots = cache, slots
        self._unpacked = torch.as_tensor(np.concatenate(self.places), device=device)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, how: Attention) -> Tensor:
        for stored, new in zip(self.cache.layers[layer], (k, v), strict=True):
            prompts = new.index_select(0, self._unpacked).split([len(places) for places in self.places])
            for slots, prompt in zip(self.slots, prompts, strict=True):
                stored[slots.start : slots.stop, : len(prompt)] = prompt
        return super().attend(layer, q, k, v, how)


class Decode:
    """One token for each of the slots from `first` on, attending to the cache where it lies.

    `span` is the lowest and highest position; without it the step is static, and looks at whole slots.
    """

    def __init__(
        self, cache: Cache, first: int, tokens: Tensor, positions: Tensor, span: tuple[int, int] | None = None
    ) -> None:
        self.cache, self.tokens, self.positions, self.static = cache, tokens, positions, span is None
        self.rows: Tensor | None = None
        self._slots = slice(first, first + len(tokens))
        self._index = (torch.arange(len(tokens), device=tokens.device), positions)
        self._lowest, self._highest = span or (0, cache.capacity - 1)
        self._flash = FlashDecoding(positions, cache.capacity) if cache.flash else None
        self._biases: dict[int | None, Tensor] = {}

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, how: Attention) -> Tensor:
        keys, values = (stored[self._slots] for stored in self.cache.layers[layer])
        keys.index_put_(self._index, k)
        values.index_put_(self._index, v)
        if self._flash:
            return self._flash(q, keys, values, how)
        start, stop = 0 if how.window is None else max(0, self._lowest + 1 - how.window), self._highest + 1
        if self._lowest < self._highest and how.window not in self._biases:
            self._biases[how.window] = causal_bias(
                self.positions[:, None], range(start, stop), how.window, q.dtype
            )
        grouped = q.unflatten(1, (k.shape[1], -1))  # a KV head's query heads act as its queries
        keys, values = keys[:, start:stop].transpose(1, 2), values[:, start:stop].transpose(1, 2)
        return masked_attention(grouped, keys, values, self._biases.get(how.window), how).flatten(1, 2)
