"""Triton kernels for one token of each sample in a recurrent layer. `recurrent_step.py` launches them.

Each changes a table of all samples' states where it lies, so a state is read once and written once.
"""

import triton
import triton.language as tl


@triton.jit
def convolve(
    table: tl.tensor,  # [seats, kernel - 1, channels]: the tokens before, oldest first
    seats: tl.tensor,  # [rows]
    x: tl.tensor,  # [rows, channels]
    weight: tl.tensor,  # [kernel, channels]
    out: tl.tensor,  # float32 [rows, channels]
    seat_stride: int,
    channels: tl.constexpr,
    kernel: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """One program for each row and tile of channels. It moves the window on by the new token."""
    row = tl.program_id(0)
    columns = tl.program_id(1) * tile + tl.arange(0, tile)
    inside = columns < channels
    window = table + tl.load(seats + row * seat_stride) * (kernel - 1) * channels + columns
    later = tl.load(x + row * channels + columns, mask=inside)
    total = later.to(tl.float32) * tl.load(weight + (kernel - 1) * channels + columns, mask=inside)
    for distance in tl.static_range(1, kernel):
        offset = (kernel - 1 - distance) * channels
        earlier = tl.load(window + offset, mask=inside)
        total += earlier.to(tl.float32) * tl.load(weight + offset + columns, mask=inside)
        tl.store(window + offset, later, mask=inside)
        later = earlier
    tl.store(out + row * channels + columns, total, mask=inside)


@triton.jit
def scan(
    table: tl.tensor,  # float32 [seats, heads, key, value]
    seats: tl.tensor,  # [rows]
    q: tl.tensor,  # [rows, heads, key]
    k: tl.tensor,
    v: tl.tensor,  # [rows, heads, value]
    decay: tl.tensor,  # float32 [rows, heads], as a logarithm
    beta: tl.tensor,  # float32 [rows, heads], read only under the delta rule
    out: tl.tensor,  # as v
    seat_stride: int,
    delta_rule: tl.constexpr,
    heads: tl.constexpr,
    key: tl.constexpr,
    padded_key: tl.constexpr,
    value: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """One program for each row, head and tile of the state's columns, which do not depend on each other."""
    row = tl.program_id(0)
    head = row * heads + tl.program_id(1)
    features = tl.arange(0, padded_key)
    columns = tl.program_id(2) * tile + tl.arange(0, tile)
    is_feature = features < key
    is_column = columns < value
    inside = is_feature[:, None] & is_column[None, :]
    stored_head = tl.load(seats + row * seat_stride) * heads + tl.program_id(1)
    cells = table + (stored_head * key + features[:, None]) * value + columns[None, :]

    query = tl.load(q + head * key + features, mask=is_feature, other=0.0).to(tl.float32)
    keys = tl.load(k + head * key + features, mask=is_feature, other=0.0).to(tl.float32)
    values = tl.load(v + head * value + columns, mask=is_column, other=0.0).to(tl.float32)
    state = tl.load(cells, mask=inside, other=0.0) * tl.exp(tl.load(decay + head))
    if delta_rule:
        values = (values - tl.sum(state * keys[:, None], 0)) * tl.load(beta + head)
    state += keys[:, None] * values[None, :]
    tl.debug_barrier()  # several warps may read the same cells of a small state
    tl.store(cells, state, mask=inside)
    result = tl.sum(state * query[:, None], 0)
    tl.store(out + head * value + columns, result.to(out.dtype.element_ty), mask=is_column)
