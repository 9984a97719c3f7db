"""Causal attention over packed tokens, where a segment may also see a prefix that it shares with others."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from planner.engines.builtin import QUERY_BLOCK, TILE_SCORES

from ..devices import upload
from ..forward_constants import AttentionConfig

_FREE_SCORES = 1 << 13  # padding that costs less than one more call


class AttentionSegment(NamedTuple):
    """Rows of a pack: its `own` queries, and the keys before them: the pack's `common_prefix`, then `prefix`."""

    own: range
    prefix: range = range(0)
    common_prefix: int = 0

    @property
    def keys(self) -> np.ndarray:
        return np.r_[
            : self.common_prefix, self.prefix.start : self.prefix.stop, self.own.start : self.own.stop
        ]

    @property
    def before(self) -> int:
        return self.common_prefix + len(self.prefix)

    @property
    def key_count(self) -> int:
        return self.before + len(self.own)


class RepeatRows(torch.autograd.Function):
    """`x[index]`, whose gradients are summed in float32: a shared row may have hundreds."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        ctx.shape = x.shape
        return x.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        (index,), total = ctx.saved_tensors, grads[0].new_zeros(ctx.shape, dtype=torch.float32)
        return total.index_add_(0, index, grads[0].float()).to(grads[0].dtype), None


def masked_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, how: AttentionConfig) -> Tensor:
    """q is [batch, heads, queries, width], k and v [batch, KV heads, keys, width]; `bias` adds to the scores."""
    if how.plain_scores:
        return scaled_dot_product_attention(
            q, k, v, bias, scale=how.scale, enable_gqa=q.shape[1] != k.shape[1]
        )
    folded = q.reshape(*k.shape[:2], -1, q.shape[-1])  # the query heads of one KV head, end to end
    scores = (folded @ k.mT).view(*q.shape[:3], -1).float()
    scores = (
        torch.tanh(scores * (how.scale / how.softcap)) * how.softcap if how.softcap else scores * how.scale
    )
    weights = softmax_beside(scores if bias is None else scores + bias, how.sinks, q.shape[1]).to(v.dtype)
    return (weights.view(*folded.shape[:3], -1) @ v).view(q.shape)


def softmax_beside(scores: Tensor, sinks: Tensor | None, heads: int) -> Tensor:
    """Of [..., heads, queries, keys]. There is a sink for each head, or for each query of each head."""
    if sinks is None:
        return scores.softmax(-1)
    return (
        scores - torch.logaddexp(scores.logsumexp(-1, keepdim=True), sinks.float().view(heads, -1, 1))
    ).exp()


def causal_bias(positions: Tensor, keys: range, window: int | None, dtype: torch.dtype) -> Tensor:
    """For queries at `positions` [batch, queries]: [batch, 1, queries, keys], 0 where seen and else -inf."""
    behind = positions[:, None, :, None] - torch.arange(keys.start, keys.stop, device=positions.device)
    hidden = behind < 0 if window is None else (behind < 0) | (behind >= window)
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)


class TiledAttention:
    """Runs segments of like size as one padded batch, so cost follows the segments and not the pack."""

    def __init__(self, segments: Sequence[AttentionSegment], device: torch.device) -> None:
        self.tiles = [_Tile(members, device) for members in _tiles(segments)]
        queries = np.concatenate([tile.queries.ravel() for tile in self.tiles])
        real = np.flatnonzero(np.concatenate([tile.real.ravel() for tile in self.tiles]))
        keys = np.concatenate([tile.keys.ravel() for tile in self.tiles])
        back = real[np.argsort(queries[real])]
        self.queries, self.keys, self.back = (
            _Rows(rows, len(real), device) for rows in (queries, keys, back)
        )

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, how: AttentionConfig) -> Tensor:
        """[tokens, heads or KV heads, width] each; gives the shape of q."""
        qs = self.queries(q).split([tile.queries.size for tile in self.tiles])
        ks, vs = (self.keys(x).split([tile.keys.size for tile in self.tiles]) for x in (k, v))
        outputs = [tile(q, k, v, how) for tile, q, k, v in zip(self.tiles, qs, ks, vs, strict=True)]
        return self.back(torch.cat(outputs) if len(outputs) > 1 else outputs[0])


class _Rows:
    """Picks rows, without a copy when they are all there in order."""

    def __init__(self, rows: np.ndarray, tokens: int, device: torch.device) -> None:
        self.index = upload(rows, device)
        self.in_order = np.array_equal(rows, np.arange(tokens))

    def __call__(self, x: Tensor) -> Tensor:
        return x if self.in_order and len(x) == len(self.index) else RepeatRows.apply(x, self.index)


class _Tile:
    """Segments padded on the right by repeating their last row, which causality hides from real queries."""

    def __init__(self, segments: Sequence[AttentionSegment], device: torch.device) -> None:
        self.offsets = np.array([[_first_query(segment)] for segment in segments])
        starts, stops = np.array([(segment.before, segment.key_count) for segment in segments]).T[:, :, None]
        positions = self.offsets + np.arange((stops - self.offsets).max())
        self.real = (starts <= positions) & (positions < stops)
        positions = np.minimum(positions, stops - 1)
        self.positions, self.first_positions = upload(positions, device), positions.min(0)
        self.keys = np.stack([segment.keys.take(np.arange(stops.max()), mode="clip") for segment in segments])
        self.queries = np.take_along_axis(self.keys, positions, 1)
        self._biases: dict[int | None, Tensor] = {}

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, how: AttentionConfig) -> Tensor:
        q, k, v = (x.unflatten(0, (len(self.real), -1)).transpose(1, 2) for x in (q, k, v))
        keys = k.shape[2]
        if how.plain_scores and not self.offsets.any() and (how.window is None or how.window >= keys):
            gqa = q.shape[1] != k.shape[1]
            output = scaled_dot_product_attention(q, k, v, is_causal=True, scale=how.scale, enable_gqa=gqa)
        elif q.shape[2] <= QUERY_BLOCK:
            if how.window not in self._biases:
                self._biases[how.window] = causal_bias(self.positions, range(keys), how.window, q.dtype)
            arguments = q, k, v, self._biases[how.window], how
            if torch.is_grad_enabled() and not how.plain_scores:  # or it would keep 10 bytes for each score
                output = checkpoint(masked_attention, *arguments, use_reentrant=False)
            else:
                output = masked_attention(*arguments)
        else:  # each block is computed again in the backward pass, so memory stays linear in the length
            blocks = [(block, k, v, n * QUERY_BLOCK, how) for n, block in enumerate(q.split(QUERY_BLOCK, 2))]
            if torch.is_grad_enabled():
                output = torch.cat([checkpoint(self._block, *one, use_reentrant=False) for one in blocks], 2)
            else:
                output = torch.cat([self._block(*one) for one in blocks], 2)
        return output.transpose(1, 2).flatten(0, 1)

    def _block(self, q: Tensor, k: Tensor, v: Tensor, start: int, how: AttentionConfig) -> Tensor:
        stop = start + q.shape[2]
        low = 0 if how.window is None else max(0, int(self.first_positions[start]) - how.window + 1)
        high = min(k.shape[2], stop + int(self.offsets.max()))
        bias = causal_bias(self.positions[:, start:stop], range(low, high), how.window, q.dtype)
        return masked_attention(q, k[:, :, low:high], v[:, :, low:high], bias, how)


def _first_query(segment: AttentionSegment) -> int:
    """A long segment runs the queries of a short prefix again, and drops them, so as to need no mask."""
    return 0 if len(segment.own) > max(QUERY_BLOCK, 4 * segment.before) else segment.before


def _tiles(segments: Sequence[AttentionSegment]) -> list[list[AttentionSegment]]:
    tiles: list[list[AttentionSegment]] = []
    queries = needed = 0
    for segment in sorted(segments, key=lambda segment: (bool(_first_query(segment)), -segment.key_count)):
        count = segment.key_count - _first_query(segment)
        scores = count * segment.key_count
        queries, needed = max(queries, count), needed + scores
        if tiles and bool(_first_query(tiles[-1][0])) == bool(_first_query(segment)):
            padded = (len(tiles[-1]) + 1) * queries * tiles[-1][0].key_count
            if padded <= min(1.3 * needed + _FREE_SCORES, TILE_SCORES):
                tiles[-1].append(segment)
                continue
        tiles.append([segment])
        queries, needed = count, scores
    return tiles
