"""How a call's sequences fall into micro-batches, and how their lengths spread."""

from functools import lru_cache
from math import ceil, exp, inf, log
from typing import NamedTuple

from .graph import CallWorkload

WORTH_SHARING = (
    32  # a prefix that saves under this fraction of the tokens saves less than its attention costs
)


class MicroBatchSizes(NamedTuple):
    """The micro-batches of the busiest DP rank in one mini-batch. Sizes are those of the mean one."""

    passes: int
    tokens: float
    scored: float  # tokens that reach the head
    pairs: float  # (query, key) pairs in attention
    peak_tokens: float  # of the largest one that may occur
    repeated: float  # prompt tokens whose keys and values are copied for a further sample of their group


def longest_lengths(work: CallWorkload) -> tuple[int, int]:
    """The longest prompt and response."""
    prompt = max(work.max_prompt_tokens, ceil(work.prompt_tokens), 1)
    return prompt, max(work.max_response_tokens, ceil(work.response_tokens))


@lru_cache(maxsize=1 << 14)
def pack_micro_batches(
    work: CallWorkload, sequences: int, budget: int, *, responses: bool = True, shared: bool = True
) -> MicroBatchSizes:
    """Packs one rank's sequences under a token budget.

    A micro-batch holds a group's prompt once, and the start that all prompts have in common too.
    """
    prompt, response = max(work.prompt_tokens, 1.0), work.response_tokens * responses
    max_prompt, max_response = longest_lengths(work)
    max_response *= responses
    group = min(work.group_size, sequences) if shared else 1
    groups = ceil(sequences / group)
    if prompt + group * response <= budget or not response:
        fit = max(1.0, budget / (prompt + group * response))
        # Sequences of one length waste the remainder of the budget; mixed lengths fill part of it.
        uniform = (prompt, response) == (max_prompt, max_response)
        count = ceil(groups / (int(fit) if uniform else max(1.0, fit - 0.25)))
        prompts = groups
    else:
        count = prompts = groups * ceil(group / max(1, int((budget - prompt) / response)))
        count = prompts = min(count, sequences)
    # The mean of a squared length exceeds the square of the mean, by up to 2 for an exponential spread.
    spread = 2 - response / max_response if response else 1.0
    pairs = prompts * prompt**2 / 2 + sequences * response * (prompt + spread * response / 2)
    most = groups * max_prompt + sequences * max_response
    peak = max(max_prompt + max_response, min(budget, most))
    scored = sequences * max(response, 1.0)
    tokens = prompts * prompt + sequences * response
    saved = (prompts - count) * min(work.common_tokens, prompt) * shared
    tokens -= saved if saved * WORTH_SHARING >= tokens else 0
    repeated = (sequences - prompts) * prompt if response else 0.0
    return MicroBatchSizes(count, tokens / count, scored / count, pairs / count, peak, repeated / count)


class LengthDistribution(NamedTuple):
    """Response lengths: exponential with mean `scale`, cut off at `limit`."""

    scale: float
    limit: int

    def surviving(self, tokens: float) -> float:
        """The share of responses that reach this length."""
        return exp(-tokens / self.scale)

    def longest_of(self, count: float) -> float:
        return min(self.limit, self.scale * (log(count) + 0.577 + 0.423 / count))


@lru_cache(maxsize=256)
def length_distribution(mean: float, limit: int) -> LengthDistribution:
    """The one such distribution with that mean and limit."""
    if mean >= 0.999 * limit:
        return LengthDistribution(inf, limit)
    low, high = max(mean, 1.0), 1000.0 * limit
    for _ in range(40):
        scale = (low * high) ** 0.5
        low, high = (scale, high) if scale * (1 - exp(-limit / scale)) < mean else (low, scale)
    return LengthDistribution(low, limit)
