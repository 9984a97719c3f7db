"""The distribution that a Sampling describes, and draws from it that depend on a key and a position alone."""

import torch
from torch import Tensor
from torch.nn import functional

from .messages import Sampling

EXCLUDED = -1e30  # a logit with probability 0; finite, so that 0 times it is still 0
_BLOCK = 256  # tokens that race as one in the first round


def softcapped(logits: Tensor, cap: float | None) -> Tensor:
    return logits if cap is None else logits.div_(cap).tanh_().mul_(cap)


def restrict_(logits: Tensor, vocab: range, sampling: Sampling, early: Tensor | None) -> Tensor:
    """Mask what is never drawn from logits [rows, vocab]. `early` rows [rows] may not stop yet."""
    if sampling.vocab is not None and sampling.vocab < vocab.stop:
        logits[:, max(0, sampling.vocab - vocab.start) :] = EXCLUDED
    if early is not None:
        for stop in sampling.stop_ids:
            if stop in vocab:
                logits[:, stop - vocab.start].masked_fill_(early, EXCLUDED)
    return logits


def truncates(sampling: Sampling) -> bool:
    return sampling.top_k > 0 or sampling.top_p < 1


def count_kept(ranked: Tensor, sampling: Sampling) -> Tensor:
    """How many of the top-k logits [rows, k], largest first, top-p leaves."""
    if sampling.top_p >= 1:
        return torch.full(ranked.shape[:1], ranked.shape[1], device=ranked.device)
    probabilities = ranked.softmax(-1)
    return (probabilities.cumsum(-1) - probabilities < sampling.top_p).sum(-1).clamp(min=1)


def sample(logits: Tensor, sampling: Sampling, keys: Tensor, steps: Tensor) -> Tensor:
    """Draw response token `steps[r]` of the sample `keys[r]` from float32 logits [rows, vocab], overwritten.

    Gives float64 [rows, 3]: the token, its log-prob, and the size of the support under top-k and top-p.
    """
    width = logits.shape[1]
    if sampling.temperature not in (0, 1):
        logits.mul_(1 / sampling.temperature)
    restrict_(
        logits, range(width), sampling, steps < sampling.min_new_tokens if sampling.min_new_tokens else None
    )
    kept = torch.zeros_like(steps)
    if truncates(sampling):
        ranked = logits.topk(min(sampling.top_k or width, width)).values
        lowest = ranked.gather(1, count_kept(ranked, sampling)[:, None] - 1).clamp(min=EXCLUDED / 2)
        dropped = logits < lowest
        logits.masked_fill_(dropped, EXCLUDED)
        kept = width - dropped.sum(-1)
    probabilities = logits.softmax(-1)
    tokens = logits.argmax(-1) if sampling.temperature == 0 else race(probabilities, keys, steps)
    logprobs = probabilities.gather(1, tokens[:, None])[:, 0].double().log()
    return torch.stack([tokens.double(), logprobs, kept.double()], 1)


def race(probabilities: Tensor, keys: Tensor, steps: Tensor) -> Tensor:
    """The Gumbel-max trick, as a race of exponential clocks: between blocks of tokens, then in the winner.

    Rounding changes the winner only in a near tie, where an inverse CDF would shift every later token.
    """
    rows, width = probabilities.shape
    if width % _BLOCK:
        probabilities = functional.pad(probabilities, (0, -width % _BLOCK))
    blocks = probabilities.view(rows, -1, _BLOCK)
    clocks = _exponential(keys, steps, _BLOCK + blocks.shape[1])
    block = (blocks.sum(-1) / clocks[:, _BLOCK:]).argmax(-1)
    inside = blocks[torch.arange(rows, device=block.device), block]
    return (block * _BLOCK + (inside / clocks[:, :_BLOCK]).argmax(-1)).clamp(max=width - 1)


def _exponential(keys: Tensor, steps: Tensor, count: int) -> Tensor:
    """float64 [rows, count], the same on every device: SplitMix64 as a counter-based generator."""
    gamma = _signed(0x9E3779B97F4A7C15)
    streams = _mix(_mix(keys + gamma) + (steps + 1) * gamma)
    bits = _mix(streams[:, None] + torch.arange(1, count + 1, device=keys.device) * gamma)
    return -((_shift(bits, 12).double() + 0.5) * 2.0**-52).log()


def _mix(x: Tensor) -> Tensor:
    x = (x ^ _shift(x, 30)) * _signed(0xBF58476D1CE4E5B9)
    x = (x ^ _shift(x, 27)) * _signed(0x94D049BB133111EB)
    return x ^ _shift(x, 31)


def _shift(x: Tensor, bits: int) -> Tensor:
    """A logical shift to the right; torch's is arithmetic."""
    return (x >> bits) & ((1 << 64 - bits) - 1)


def _signed(value: int) -> int:
    return value - (1 << 64)
