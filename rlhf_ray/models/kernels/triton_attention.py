"""Triton kernels for one query a sequence against a paged KV cache. `paged_attention.py` launches them.

torch's flash kernel takes no block table in 2.11, and in later releases only with blocks of 256 tokens.

The kernels are not given the cache, but `pool`: its address and its slots for each head, in device memory. So a
CUDA graph of them stays right when the cache is freed and allocated somewhere else.
"""

import triton
import triton.language as tl


@triton.jit
def _plane(pool: tl.tensor, like: tl.tensor, number: tl.tensor, width: tl.constexpr) -> tl.tensor:
    """Where the keys, or the values, of one head of one layer start."""
    start = tl.load(pool).to(tl.pointer_type(like.dtype.element_ty))
    return tl.multiple_of(start, 16) + number * tl.load(pool + 1) * width


@triton.jit(do_not_specialize=["layer"])
def store(
    k: tl.tensor,  # [rows, KV heads, width]
    v: tl.tensor,
    pool: tl.tensor,
    tables: tl.tensor,  # [rows, blocks]
    positions: tl.tensor,  # [rows]
    table_stride: int,
    position_stride: int,
    layer: int,
    kv_heads: tl.constexpr,
    width: tl.constexpr,
    padded_width: tl.constexpr,
    block_tokens: tl.constexpr,
) -> None:
    """One program for each row and KV head writes the new token's key and value to its slot."""
    row, head = tl.program_id(0), tl.program_id(1)
    position = tl.load(positions + row * position_stride)
    block = tl.load(tables + row * table_stride + position // block_tokens)
    features = tl.arange(0, padded_width)
    inside = features < width
    source = (row * kv_heads + head) * width + features
    target = (block * block_tokens + position % block_tokens) * width + features
    keys = _plane(pool, k, 2 * layer * kv_heads + head, width)
    values = _plane(pool, k, (2 * layer + 1) * kv_heads + head, width)
    tl.store(keys + target, tl.load(k + source, mask=inside), mask=inside)
    tl.store(values + target, tl.load(v + source, mask=inside), mask=inside)


@triton.jit(do_not_specialize=["layer"])
def attend(
    q: tl.tensor,  # [rows, heads, width]
    out: tl.tensor,  # [rows, heads, splits, width]
    log_masses: tl.tensor,  # [rows, heads, splits], written if there are several splits
    pool: tl.tensor,
    tables: tl.tensor,
    positions: tl.tensor,
    table_stride: int,
    position_stride: int,
    layer: int,
    scale: float,
    softcap: tl.constexpr,  # 0 for none
    window: tl.constexpr,  # 0 for none
    kv_heads: tl.constexpr,
    group: tl.constexpr,  # query heads for each KV head
    padded_group: tl.constexpr,
    width: tl.constexpr,
    padded_width: tl.constexpr,
    block_tokens: tl.constexpr,
    tile: tl.constexpr,
    splits: tl.constexpr,
) -> None:
    """One program for each row, KV head and split of the row's tokens, with an online softmax.

    The query heads of a KV head are the rows of its products, so each key and value is read once.
    """
    row, head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    length = tl.load(positions + row * position_stride).to(tl.int32) + 1
    first = tl.maximum(length - window, 0) if window else 0
    each = tl.cdiv(tl.cdiv(length - first, splits), tile) * tile
    start = first + split * each
    stop = tl.minimum(start + each, length)

    members, features = tl.arange(0, padded_group), tl.arange(0, padded_width)
    heads = (row * kv_heads + head) * group + members
    real = (members < group)[:, None] & (features < width)[None, :]
    queries = tl.load(q + heads[:, None] * width + features[None, :], mask=real, other=0.0)
    keys = _plane(pool, q, 2 * layer * kv_heads + head, width)
    values = _plane(pool, q, (2 * layer + 1) * kv_heads + head, width)

    peak = tl.full([padded_group], float("-inf"), tl.float32)
    mass = tl.zeros([padded_group], tl.float32)
    total = tl.zeros([padded_group, padded_width], tl.float32)
    for at in range(start, stop, tile):
        tokens = at + tl.arange(0, tile)
        seen = tokens < stop
        blocks = tl.load(tables + row * table_stride + tokens // block_tokens, mask=seen, other=0)
        offsets = (blocks * block_tokens + tokens % block_tokens)[:, None] * width + features[None, :]
        present = seen[:, None] & (features < width)[None, :]
        k = tl.load(keys + offsets, mask=present, other=0.0)
        v = tl.load(values + offsets, mask=present, other=0.0)
        scores = tl.dot(queries, tl.trans(k), input_precision="ieee") * scale
        if softcap > 0:
            scores = softcap * (2 * tl.sigmoid(scores * (2 / softcap)) - 1)  # tanh
        scores = tl.where(seen[None, :], scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        mass = mass * fade + tl.sum(weights, 1)
        total = total * fade[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        peak = higher

    mass = tl.maximum(mass, 1.0)  # it is less only in a split without tokens, whose peak stays -inf
    results = heads * splits + split
    result = (total / mass[:, None]).to(out.dtype.element_ty)
    tl.store(out + results[:, None] * width + features[None, :], result, mask=real)
    if splits > 1:
        tl.store(log_masses + results, peak + tl.log(mass), mask=members < group)


@triton.jit
def merge(
    parts: tl.tensor,  # float32 [rows, heads, splits, width]
    log_masses: tl.tensor,
    out: tl.tensor,  # [rows, heads, width]
    width: tl.constexpr,
    padded_width: tl.constexpr,
    splits: tl.constexpr,
) -> None:
    """One program for each row and head weighs the splits by their share of the softmax."""
    head, features = tl.program_id(0), tl.arange(0, padded_width)
    results, inside = head * splits + tl.arange(0, splits), features < width
    logs = tl.load(log_masses + results)
    shares = tl.exp(logs - tl.max(logs, 0))
    found = tl.load(parts + results[:, None] * width + features[None, :], mask=inside[None, :], other=0.0)
    merged = tl.sum(found * shares[:, None], 0) / tl.sum(shares, 0)
    tl.store(out + head * width + features, merged.to(out.dtype.element_ty), mask=inside)
