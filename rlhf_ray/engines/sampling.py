"""The distribution that a Sampling describes, and draws from it that depend on a key and a position alone."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from ..models.devices import upload
from ..models.kernels.compiling import compiled
from .messages import SamplingParams

EXCLUDED = -1e30  # a logit with probability 0; finite, so that 0 times it is still 0
RANKED_LOGITS = 2**22  # that top-k and top-p rank at once, since a sort takes about ten times their memory
_BLOCK = 256  # tokens that count as one in the first of the two draws
_GAMMA = 0x9E3779B97F4A7C15 - (1 << 64)


def softcapped(logits: Tensor, cap: float | None) -> Tensor:
    return logits if cap is None else logits.div_(cap).tanh_().mul_(cap)


def restrict_(logits: Tensor, vocab: range, sampling: SamplingParams, early: Tensor | None) -> Tensor:
    """Mask what is never drawn from logits [rows, vocab]. `early` rows [rows] may not stop yet."""
    if sampling.vocab is not None and sampling.vocab < vocab.stop:
        logits[:, max(0, sampling.vocab - vocab.start) :] = EXCLUDED
    for token in sampling.placeholder_ids:
        if token in vocab:
            logits[:, token - vocab.start] = EXCLUDED
    if early is not None:
        for stop in sampling.stop_ids:
            if stop in vocab:
                logits[:, stop - vocab.start].masked_fill_(early, EXCLUDED)
    return logits


def masks_any_token(sampling: SamplingParams, vocab: range) -> bool:
    """Whether any of these tokens may be masked."""
    spare_rows = sampling.vocab is not None and sampling.vocab < vocab.stop
    holds_back_stops = bool(sampling.min_new_tokens and sampling.stop_ids)
    return spare_rows or sampling.truncates or holds_back_stops or bool(sampling.placeholder_ids)


def count_kept(ranked: Tensor, sampling: SamplingParams) -> Tensor:
    """How many of the top-k logits [rows, k], largest first, top-p leaves."""
    if sampling.top_p >= 1:
        return torch.full(ranked.shape[:1], ranked.shape[1], device=ranked.device)
    probabilities = ranked.softmax(-1)
    return (probabilities.cumsum(-1) - probabilities < sampling.top_p).sum(-1).clamp(min=1)


def sample_tokens(logits: Tensor, sampling: SamplingParams, keys: Tensor, steps: Tensor) -> Tensor:
    """Draw response token `steps[r]` of the sample `keys[r]` from float32 logits [rows, vocab], overwritten.

    Gives float64 [rows, 3]: the token, its log-prob, and the size of the support under top-k and top-p.
    """
    width = logits.shape[1]
    if sampling.temperature not in (0, 1):
        logits.mul_(1 / sampling.temperature)
    restrict_(
        logits, range(width), sampling, steps < sampling.min_new_tokens if sampling.min_new_tokens else None
    )
    kept = None
    if sampling.truncates:
        most = min(sampling.top_k or width, width)
        blocks = logits.split(max(1, RANKED_LOGITS // most))
        kept = torch.cat([_truncate_(block, most, sampling) for block in blocks])
    counters = None if sampling.temperature == 0 else _counters(width, logits.device)
    return _draw(logits, keys[:, None], steps[:, None], counters, kept)


def _truncate_(logits: Tensor, most: int, sampling: SamplingParams) -> Tensor:
    """Masks what top-k and top-p drop, and gives how many tokens are left [rows, 1]."""
    ranked = logits.topk(most).values
    lowest = ranked.gather(1, count_kept(ranked, sampling)[:, None] - 1).clamp(min=EXCLUDED / 2)
    dropped = logits < lowest
    logits.masked_fill_(dropped, EXCLUDED)
    return logits.shape[1] - dropped.sum(-1, keepdim=True, dtype=torch.int32)


@compiled
def _draw(
    logits: Tensor, keys: Tensor, steps: Tensor, counters: Tensor | None, kept: Tensor | None
) -> Tensor:
    """Greedy without `counters`. The other arguments are [rows, 1]."""
    probabilities = logits.softmax(-1)
    if counters is None:
        tokens = logits.argmax(-1, keepdim=True)
    else:
        tokens = _gumbel_max(probabilities, _exponential(keys, steps, counters))
    logprobs = probabilities.gather(1, tokens).double().log()
    return torch.cat(
        [tokens.double(), logprobs, torch.zeros_like(logprobs) if kept is None else kept.double()], 1
    )


def _gumbel_max(probabilities: Tensor, noise: Tensor) -> Tensor:
    """Tokens [rows, 1], by the Gumbel-max trick with exponential noise: a block of tokens, then one inside it.

    Rounding changes the winner only in a near tie, where an inverse CDF would shift every later token.
    """
    width = probabilities.shape[1]
    if width % _BLOCK:
        probabilities = functional.pad(probabilities, (0, -width % _BLOCK))
    blocks = probabilities.unflatten(1, (-1, _BLOCK))
    block = (blocks.sum(-1) / noise[:, _BLOCK:]).argmax(-1, keepdim=True)
    inside = blocks.gather(1, block[:, :, None].expand(-1, 1, _BLOCK))[:, 0]
    return (block * _BLOCK + (inside / noise[:, :_BLOCK]).argmax(-1, keepdim=True)).clamp(max=width - 1)


@cache
def _counters(width: int, device: torch.device) -> Tensor:
    """One for each element of the noise. They overflow on purpose, which the compiler must not see in an `arange`."""
    return upload(torch.arange(1, _BLOCK + -(-width // _BLOCK) + 1) * _GAMMA, device)


def _exponential(keys: Tensor, steps: Tensor, counters: Tensor) -> Tensor:
    """float64 [rows, counters], the same on every device: SplitMix64 as a counter-based generator."""
    streams = _mix(_mix(keys + _GAMMA) + (steps + 1) * _GAMMA)
    return -((_shift(_mix(streams + counters), 12).double() + 0.5) * 2.0**-52).log()


def _mix(x: Tensor) -> Tensor:
    x = (x ^ _shift(x, 30)) * _signed(0xBF58476D1CE4E5B9)
    x = (x ^ _shift(x, 27)) * _signed(0x94D049BB133111EB)
    return x ^ _shift(x, 31)


def _shift(x: Tensor, bits: int) -> Tensor:
    """A logical shift to the right; torch's is arithmetic."""
    return (x >> bits) & ((1 << 64 - bits) - 1)


def _signed(value: int) -> int:
    return value - (1 << 64)
