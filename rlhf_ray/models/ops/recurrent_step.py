"""A decode step of a recurrent layer, on tables that hold a row for every running sample.

`seats` [rows] says which row of a table each token has. The tables are changed in place.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..kernels.compiling import MetaLaunches
from ..kernels.fast_path import FastPath
from .scan import ScanInputs, scan_step

_CHANNEL_TILE = 1024
_STATE_TILE = 2**13  # elements of a state, which one program holds in its registers


def convolve_token(table: Tensor, seats: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """Float32, as `SequenceScan.convolve`. The table is [seats, kernel - 1, channels]."""
    way = _fused_convolve if RECURRENT_STEP.usable(x.device) else _plain_convolve
    return way(table, seats, x, weight)


def scan_token(table: Tensor, seats: Tensor, inputs: ScanInputs) -> Tensor:
    """As `scan_step`. The table is float32 [seats, heads, key, value]."""
    way = _fused_scan if RECURRENT_STEP.usable(table.device) else _plain_scan
    return way(table, seats, inputs)


def _plain_convolve(table: Tensor, seats: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    window = torch.cat([table.index_select(0, seats), x[:, None]], 1)
    table.index_copy_(0, seats, window[:, 1:])
    return (window * weight.float()).sum(1)


def _plain_scan(table: Tensor, seats: Tensor, inputs: ScanInputs) -> Tensor:
    state = table.index_select(0, seats)
    output = scan_step(state, inputs)
    table.index_copy_(0, seats, state)
    return output


def _fused_convolve(table: Tensor, seats: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    rows, channels = x.shape
    out = x.new_empty(rows, channels, dtype=torch.float32)
    grid = (rows, -(-channels // _CHANNEL_TILE))
    tensors = (table, seats, x.contiguous(), weight.contiguous(), out)
    _launch(
        "convolve", grid, *tensors, seats.stride(0), channels=channels, kernel=len(weight), tile=_CHANNEL_TILE
    )
    return out


def _fused_scan(table: Tensor, seats: Tensor, inputs: ScanInputs) -> Tensor:
    _, heads, key, value = table.shape
    q, k, v, decay = (x.contiguous() for x in inputs[:4])
    beta = decay if inputs.beta is None else inputs.beta.contiguous()
    out = torch.empty_like(v)
    padded_key = _power_of_two(key)
    tile = min(_power_of_two(value), max(1, _STATE_TILE // padded_key))
    _launch(
        "scan",
        (len(q), heads, -(-value // tile)),
        *(table, seats, q, k, v, decay, beta, out, seats.stride(0)),
        delta_rule=inputs.beta is not None,
        heads=heads,
        key=key,
        padded_key=padded_key,
        value=value,
        tile=tile,
    )
    return out


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _launch(name: str, grid: tuple[int, ...], table: Tensor, *args: Any, **constants: Any) -> None:
    if table.is_meta:
        touched = table[: grid[0]]
        MetaLaunches.run(_moves, touched, touched, *args)
        return
    from ..kernels import triton_recurrence

    getattr(triton_recurrence, name)[grid](table, *args, **constants)


def _moves(*arguments: Any) -> None:
    """Stands for a kernel on meta tensors. A trace counts what it is given, so a state that changes comes twice."""


def check(
    device: torch.device, dtype: torch.dtype = torch.bfloat16, key: int = 128, value: int = 128
) -> None:
    """Compares outputs and whole tables with the plain path, under both rules, for seats out of order."""
    generator = torch.Generator().manual_seed(0)

    def normal(*size: int) -> Tensor:
        return torch.randn(size, generator=generator).to(device)

    seats = torch.tensor([[3, 0], [1, 0], [4, 0]], device=device)[:, 0]
    q, k = (functional.normalize(normal(3, 2, key), dim=-1).to(dtype) for _ in range(2))
    delta = ScanInputs(q, k, normal(3, 2, value).to(dtype), -normal(3, 2).abs(), normal(3, 2).sigmoid())
    channels = _CHANNEL_TILE + key
    windows, x, weight = (normal(*size, channels).to(dtype) for size in ((5, 3), (3,), (4,)))
    states = normal(5, 2, key, value)
    results = []
    for convolve, scan in ((_fused_convolve, _fused_scan), (_plain_convolve, _plain_scan)):
        tables = [windows.clone(), states.clone()]
        outputs = [convolve(tables[0], seats, x, weight)]
        outputs += [scan(tables[1], seats, inputs) for inputs in (delta, delta._replace(beta=None))]
        results.append(outputs + tables)
    tolerance = 1e-5 if dtype == torch.float32 else 0.02
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


RECURRENT_STEP = FastPath("recurrent_step", check)
