"""The paged KV cache's memory, and three ways to decode against it.

Each way is built once for a step, from block tables [rows, blocks] and the new tokens' positions [rows]. It is then
called for each layer with q [rows, heads, width] and the new k and v, which it stores before it attends.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from planner.engines.builtin import GATHERED_TOKENS
from planner.engines.paging import BLOCK_TOKENS

from ..devices import upload
from ..forward_constants import AttentionConfig
from ..kernels.compiling import MetaLaunches
from ..kernels.fast_path import FastPath
from .attention import masked_attention, softmax_beside

_PROGRAMS = 512  # that keep an H100's 132 multiprocessors busy; fewer rows are split along their tokens
_MOST_SPLITS = 32
_TILE_BYTES = 2**14  # of keys, in one turn of the kernel's loop


class KVCache:
    """`data` is [layers, keys and values, KV heads, slots, width]. Block b is the slots from b * BLOCK_TOKENS on.

    It has memory only between `allocate` and `release`. Nothing reads a slot before it has been written.
    A `latent` is key and value in one. Without `kernel`, the Triton kernels may not read it.
    """

    def __init__(
        self,
        layers: int,
        kv_heads: int,
        width: int,
        dtype: torch.dtype,
        device: torch.device,
        latent: bool = False,
        kernel: bool = True,
    ) -> None:
        self.kernel = kernel
        self.data = torch.empty(layers, 2 - latent, kv_heads, 0, width, dtype=dtype, device=device)
        self.pool = torch.zeros(2, dtype=torch.long, device=device)  # where the Triton kernels find `data`

    def allocate(self, blocks: int) -> None:
        layers, sides, kv_heads, _, width = self.data.shape
        self.data = self.data.new_empty(layers, sides, kv_heads, 0, width)  # the old memory goes first
        self.data = self.data.new_empty(layers, sides, kv_heads, blocks * BLOCK_TOKENS, width)
        where = torch.tensor([self.data.data_ptr(), blocks * BLOCK_TOKENS])
        self.pool.copy_(upload(where, self.pool.device))

    def release(self) -> None:
        self.allocate(0)

    def write(self, layer: int, slots: Tensor, k: Tensor, v: Tensor) -> None:
        """k and v are [slots, KV heads, width]."""
        for stored, new in zip(self.data[layer], (k, v), strict=False):
            stored.index_copy_(1, slots, new.transpose(0, 1))


DecodeAttention = Callable[[int, Tensor, Tensor, Tensor, AttentionConfig], Tensor]


def decode_attention(cache: KVCache, tables: Tensor, positions: Tensor) -> DecodeAttention:
    """The fastest way that works on the cache's device."""
    if cache.kernel and PAGED_ATTENTION.usable(tables.device):
        return TritonDecoding(cache, tables, positions)
    sparse = cache.data.is_cpu and cache.data.dtype == torch.float32
    return (SparseDecoding if sparse else GatheredDecoding)(cache, tables, positions)


class TritonDecoding:
    """On a GPU. Its launches depend on the number of rows alone, so a CUDA graph can hold them."""

    def __init__(self, cache: KVCache, tables: Tensor, positions: Tensor) -> None:
        self._where = (cache.pool, tables, positions, tables.stride(0), positions.stride(0))

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, how: AttentionConfig) -> Tensor:
        (rows, heads, width), kv_heads = q.shape, k.shape[1]
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        sizes = {"width": width, "padded_width": _padded(width)}
        paged = {**sizes, "kv_heads": kv_heads, "block_tokens": BLOCK_TOKENS}
        _launch("store", (rows, kv_heads), k, v, *self._where, layer, **paged)

        splits = min(_MOST_SPLITS, 1 << (_PROGRAMS // (rows * kv_heads)).bit_length() >> 1 or 1)
        out = torch.empty_like(q)
        parts = out if splits == 1 else q.new_empty(rows, heads, splits, width, dtype=torch.float32)
        log_masses = q.new_empty(rows, heads, splits, dtype=torch.float32)
        _launch(
            "attend",
            (rows, kv_heads, splits),
            *(q, parts, log_masses, *self._where, layer, how.scale),
            softcap=how.softcap or 0,
            window=how.window or 0,
            group=heads // kv_heads,
            padded_group=_padded(heads // kv_heads),
            tile=min(64, max(16, _TILE_BYTES // (_padded(width) * q.element_size()))),
            splits=splits,
            **paged,
        )
        if splits > 1:
            _launch("merge", (rows * heads,), parts, log_masses, out, splits=splits, **sizes)
        return out


class GatheredDecoding:
    """Anywhere: copies each row's keys and values side by side, padded to the longest row."""

    def __init__(self, cache: KVCache, tables: Tensor, positions: Tensor) -> None:
        self.cache, self._positions = cache, positions[:, None]
        self._places = torch.arange(tables.shape[1] * BLOCK_TOKENS, device=tables.device)
        at = torch.minimum(self._places, self._positions)  # padding repeats a slot that has been written
        self.slots = tables.gather(1, at // BLOCK_TOKENS) * BLOCK_TOKENS + at % BLOCK_TOKENS
        self.newest = self.slots[:, -1].contiguous()

    def seen(self, window: int | None) -> Tensor:
        """bool, in the shape of `slots`."""
        behind = self._positions - self._places
        return behind >= 0 if window is None else (behind >= 0) & (behind < window)

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, how: AttentionConfig) -> Tensor:
        self.cache.write(layer, self.newest, k, v)
        bias = torch.where(self.seen(how.window), 0.0, -torch.inf).to(q.dtype)[:, None, None]
        grouped = q.unflatten(1, (k.shape[1], -1))  # a KV head's query heads act as its queries
        rows, outputs = max(1, GATHERED_TOKENS // self.slots.shape[1]), []
        for queries, slots, added in zip(*(x.split(rows) for x in (grouped, self.slots, bias)), strict=True):
            sides = [stored[:, slots].transpose(0, 1) for stored in self.cache.data[layer]]
            outputs.append(masked_attention(queries, sides[0], sides[-1], added, how))
            del sides
        return torch.cat(outputs).flatten(1, 2)


class SparseDecoding(GatheredDecoding):
    """On a CPU in float32: two sparse products read the cache where it lies, and compute no padding."""

    def __init__(self, cache: KVCache, tables: Tensor, positions: Tensor) -> None:
        super().__init__(cache, tables, positions)
        self._patterns: dict[int | None, tuple[Tensor, Tensor]] = {}  # by window

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, how: AttentionConfig) -> Tensor:
        self.cache.write(layer, self.newest, k, v)
        if how.window not in self._patterns:
            self._patterns[how.window] = self._pattern(q.shape[1], how.window)
        pattern, cells = self._patterns[how.window]
        keys, values = (self.cache.data[layer, side].flatten(0, 1) for side in (0, -1))
        scores = torch.sparse.sampled_addmm(pattern, q.flatten(0, 1), keys.T, alpha=how.scale).values()
        if how.softcap:
            scores = scores.div_(how.softcap).tanh_().mul_(how.softcap)
        padded = scores.new_full((len(pattern), self.slots.shape[1]), -torch.inf)
        padded.view(-1).index_copy_(0, cells, scores)
        weights = softmax_beside(padded.view(*q.shape[:2], 1, -1), how.sinks, q.shape[1])
        return functional.embedding_bag(
            pattern.col_indices(),
            values,
            pattern.crow_indices(),
            mode="sum",
            per_sample_weights=weights.view(-1).index_select(0, cells),
            include_last_offset=True,
        ).view(q.shape)

    def _pattern(self, heads: int, window: int | None) -> tuple[Tensor, Tensor]:
        """Which keys each query head sees, as a sparse matrix of zeros; and those scores' cells when padded."""
        _, _, kv_heads, slots, _ = self.cache.data.shape
        ordered = torch.where(self.seen(window), self.slots, slots).sort().values  # CSR wants rising columns
        columns = ordered[:, None] + (torch.arange(heads) // (heads // kv_heads) * slots)[:, None]
        seen = (ordered < slots)[:, None].expand_as(columns).flatten(0, 1)
        cells, starts = seen.flatten().nonzero()[:, 0], functional.pad(seen.sum(1).cumsum(0), (1, 0))
        with warnings.catch_warnings(action="ignore"):  # that sparse tensors are in beta
            pattern = torch.sparse_csr_tensor(
                starts, columns.flatten()[cells], torch.zeros(len(cells)), (len(seen), kv_heads * slots)
            )
        return pattern, cells


def _padded(size: int) -> int:
    """Triton's tiles are powers of two, and its products take none under 16."""
    return max(16, 1 << (size - 1).bit_length())


def _launch(name: str, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    if args[0].is_meta:
        MetaLaunches.run(_nothing)
        return
    from ..kernels import triton_attention

    getattr(triton_attention, name)[grid](*args, **constants)


def _nothing() -> None:
    """A Triton kernel allocates nothing, so on meta tensors there is nothing to do."""


def check(
    device: torch.device,
    dtype: torch.dtype = torch.bfloat16,
    width: int = 128,
    lengths: tuple[int, ...] = (1, 16, 17, 150),
) -> None:
    """Compares the Triton kernels with gathering, on scattered blocks."""
    generator, rows, blocks = torch.Generator().manual_seed(0), len(lengths), -(-max(lengths) // BLOCK_TOKENS)
    normal = partial(torch.randn, generator=generator)
    cache = KVCache(2, 2, width, dtype, device)
    cache.allocate(rows * blocks)
    cache.data.copy_(normal(cache.data.shape))
    tables = torch.randperm(rows * blocks, generator=generator).view(rows, blocks).to(device)
    positions = torch.tensor(lengths, device=device) - 1
    for how in (AttentionConfig(width**-0.5), AttentionConfig(width**-0.5, window=20, softcap=2.0)):
        q, k, v = (normal(rows, heads, width).to(device, dtype) for heads in (6, 2, 2))
        found = [way(cache, tables, positions)(1, q, k, v, how) for way in (TritonDecoding, GatheredDecoding)]
        tolerance = 1e-4 if dtype == torch.float32 else 0.05
        torch.testing.assert_close(*found, atol=tolerance, rtol=tolerance)


PAGED_ATTENTION = FastPath("paged_attention", check)
