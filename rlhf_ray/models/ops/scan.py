"""The recurrence of Mamba-2 and of the gated delta rule, and the convolution before it.

A head's state S [key, value] decays, and then gains k v'. With a `beta`, v is first replaced by beta (v - S' k).
The output is S' q. Every sequence starts from zero, so none sees another of its pack.
"""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from planner.engines.builtin import SCAN_CHUNK_TOKENS

from ..devices import upload
from ..kernels.fast_path import FastPath
from .attention import RepeatRows


class ScanInputs(NamedTuple):
    q: Tensor  # [tokens, heads, key]
    k: Tensor
    v: Tensor  # [tokens, heads, value]
    decay: Tensor  # float32 [tokens, heads], as a logarithm
    beta: Tensor | None  # float32 [tokens, heads]


def scan_step(state: Tensor, inputs: ScanInputs) -> Tensor:
    """One token for each float32 state [rows, heads, key, value], which is changed in place."""
    q, k, v = (x.float()[:, :, None] for x in inputs[:3])
    state.mul_(inputs.decay.exp()[..., None, None])
    if inputs.beta is not None:
        v = (v - k @ state) * inputs.beta[..., None, None]
    return (q @ state.addcmul_(k.mT, v))[:, :, 0].to(inputs.v.dtype)


class SequenceScan:
    """Over a pack, where `places[s]` are the rows of sequence s. A shared prefix is scanned for each that has it.

    Sequences that end in one row are the same, as a group's are in a prefill, and are scanned once.
    """

    def __init__(self, places: Sequence[np.ndarray], tokens: int, device: torch.device) -> None:
        last_rows = [rows[-1] for rows in places]
        _, firsts, copies = np.unique(last_rows, return_index=True, return_inverse=True)
        self._places = [places[first] for first in firsts]
        self._copies = copies  # for each sequence, its number among `_places`
        self._tokens = tokens
        self._device = device
        self._earlier: dict[int, Tensor] = {}

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        """Float32, from x [tokens, channels] and a weight [kernel, channels] whose last row is for the token itself."""
        padded, y = functional.pad(x, (0, 0, 0, 1)), x * weight[-1].float()
        for distance in range(1, len(weight)):
            y = y + padded.index_select(0, self._rows_before(distance)) * weight[-1 - distance].float()
        return y

    def tails(self, x: Tensor, count: int) -> Tensor:
        """[sequences, count, channels]: the last rows of each, which the next token's convolution reads."""
        rows = np.stack(
            [np.append([self._tokens] * count, places[-count:])[-count:] for places in self._places]
        )
        return functional.pad(x, (0, 0, 0, 1))[upload(rows[self._copies], self._device)]

    def for_each_sequence(self, states: Tensor) -> Tensor:
        """The last states that a scan gave, with one for each sequence."""
        return states.index_select(0, upload(self._copies, self._device))

    def __call__(self, inputs: ScanInputs) -> tuple[Tensor, Tensor]:
        """The outputs, in the shape of v, and each distinct sequence's last state."""
        kernels = MAMBA_KERNELS if inputs.beta is None else DELTA_KERNELS
        fused = inputs.v.dtype != torch.float32 and kernels.usable(self._device)
        return self.fused(inputs) if fused else self.chunked(inputs)

    def fused(self, inputs: ScanInputs) -> tuple[Tensor, Tensor]:
        """Through flash-linear-attention's kernels."""
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule
        from fla.ops.simple_gla import chunk_simple_gla

        rows, back, starts, starts_on_host = self._end_to_end
        q, k, v, g, *beta = (RepeatRows.apply(x, rows)[None] for x in inputs if x is not None)
        options = {"g": g, "scale": 1.0, "output_final_state": True, "cu_seqlens": starts}
        options["cu_seqlens_cpu"] = starts_on_host  # or it would wait for the device, to count the chunks
        if beta:
            output, states = chunk_gated_delta_rule(q, k, v, beta=beta[0].to(v.dtype), **options)
        else:
            output, states = chunk_simple_gla(q, k, v, **options)
        return output[0].index_select(0, back), states

    def chunked(self, inputs: ScanInputs) -> tuple[Tensor, Tensor]:
        """Products inside all chunks at once, and then the state from chunk to chunk (Yang et al., 2024)."""
        rows, back, counts = self._in_chunks

        def laid_out(x: Tensor) -> Tensor:
            """[chunks, heads, tokens, width]. The zeros after a sequence leave its state as it is."""
            padded = functional.pad(x.float().view(*x.shape[:2], -1), (0, 0, 0, 0, 0, 1))
            return padded.index_select(0, rows).unflatten(0, (-1, SCAN_CHUNK_TOKENS)).transpose(1, 2)

        q, k, v, decay = map(laid_out, inputs[:4])
        decay = decay.cumsum(2)
        later = torch.ones(SCAN_CHUNK_TOKENS, SCAN_CHUNK_TOKENS, dtype=torch.bool, device=self._device).triu(
            1
        )
        between = (decay - decay.mT).masked_fill(later, -torch.inf).exp()
        erased = torch.zeros_like(k[:, :, :0])
        if inputs.beta is not None:
            beta = laid_out(inputs.beta)
            solved = torch.linalg.solve_triangular(
                (beta * k @ k.mT * between).tril(-1),
                beta * torch.cat([v, k * decay.exp()], -1),
                upper=False,
                unitriangular=True,
            )
            v, erased = solved.split([v.shape[-1], k.shape[-1]], -1)
        total = decay[:, :, -1:]
        parts = q * decay.exp(), q @ k.mT * between, (k * (total - decay).exp()).mT, v, erased, total.exp()
        chunks, outputs, states = zip(*(part.unbind() for part in parts), strict=True), [], []
        for count in counts:
            state = k.new_zeros(k.shape[1], k.shape[3], v.shape[3])
            for _ in range(count):
                queries, scores, keys, values, erasing, kept = next(chunks)
                values = values if inputs.beta is None else values - erasing @ state
                outputs.append(queries @ state + scores @ values)
                state = state * kept + keys @ values
            states.append(state)
        output = torch.stack(outputs).transpose(1, 2).flatten(0, 1).index_select(0, back)
        return output.to(inputs.v.dtype), torch.stack(states)

    def _rows_before(self, distance: int) -> Tensor:
        """For each row, the one so far before it in its sequence; the row after the last where there is none."""
        if distance not in self._earlier:
            rows = np.full(self._tokens, self._tokens)
            for places in self._places:
                rows[places[distance:]] = places[:-distance]
            self._earlier[distance] = upload(rows, self._device)
        return self._earlier[distance]

    @cached_property
    def _end_to_end(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        starts = torch.as_tensor(np.cumsum([0, *map(len, self._places)]))
        return *self._there_and_back(self._places), upload(starts, self._device), starts

    @cached_property
    def _in_chunks(self) -> tuple[Tensor, Tensor, list[int]]:
        padded = [
            np.pad(one, (0, -len(one) % SCAN_CHUNK_TOKENS), constant_values=self._tokens)
            for one in self._places
        ]
        return *self._there_and_back(padded), [len(one) // SCAN_CHUNK_TOKENS for one in padded]

    def _there_and_back(self, places: Sequence[np.ndarray]) -> tuple[Tensor, Tensor]:
        rows = np.concatenate(places)
        return upload(rows, self._device), upload(
            np.unique(rows, return_index=True)[1][: self._tokens], self._device
        )


def _check(delta_rule: bool, device: torch.device) -> None:
    """Outputs, last states and gradients, on two sequences that share a prefix."""
    generator = torch.Generator().manual_seed(0)
    q, k, v = (functional.normalize(torch.randn(90, 2, 64, generator=generator), dim=-1) for _ in range(3))
    decay = -torch.rand(90, 2, generator=generator) / 4
    beta = torch.rand(90, 2, generator=generator)
    inputs = ScanInputs(
        q=q.to(device, torch.bfloat16),
        k=k.to(device, torch.bfloat16),
        v=v.to(device, torch.bfloat16),
        decay=decay.to(device),
        beta=beta.to(device) if delta_rule else None,
    )
    leaves = [x.requires_grad_() for x in inputs if x is not None]
    scan = SequenceScan([np.arange(80), np.r_[:9, 80:90]], 90, device)
    results = []
    for way in (scan.fused, scan.chunked):
        output, states = way(inputs)
        results.append([output, states, *torch.autograd.grad(output, leaves, inputs.v.detach())])
    torch.testing.assert_close(*results, atol=0.02, rtol=0.05)


def _fused_path(delta_rule: bool) -> FastPath:
    fallback = "recurrent layers run on torch's own products, far slower than with the extra `recurrent`"
    path = FastPath("flash-linear-attention", partial(_check, delta_rule), fallback)
    path.verdicts[torch.device("meta")] = False  # its kernels need real memory
    return path


# Each rule's kernels take minutes to compile, and a model needs those of one.
DELTA_KERNELS = _fused_path(delta_rule=True)
MAMBA_KERNELS = _fused_path(delta_rule=False)
