"""The paged KV cache, as both engines keep it: in blocks, with a prompt's full blocks shared by its group."""

from functools import lru_cache
from math import ceil

from ..dataflow.graph import CallWorkload
from ..dataflow.workload import length_distribution, longest_lengths
from ..shapes.model import ModelShape

BLOCK_TOKENS = 16
LOOKAHEAD_TOKENS = 32  # the least growth that the scheduler leaves room for when it starts a sample


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def kv_bytes_per_token(layers: int, kv_width: int, dtype_bytes: int) -> int:
    """`kv_width` is a rank's KV heads times their size."""
    return 2 * layers * kv_width * dtype_bytes


def group_blocks(prompt: int, response: int, samples: int) -> int:
    """For that many samples of one prompt. The last token of a response is never cached."""
    shared = prompt // BLOCK_TOKENS
    return shared + samples * (blocks_for(prompt + max(0, response - 1)) - shared)


def worst_case_tokens(shape: ModelShape, work: CallWorkload, sequences: int) -> int:
    """A cache in which that many sequences all reach their longest at once. A stock model's shares nothing."""
    if not shape.splittable:
        return sequences * sum(longest_lengths(work))
    group = min(work.group_size, sequences)
    tokens = ceil(sequences / group) * group_blocks(*longest_lengths(work), group) * BLOCK_TOKENS
    return max(tokens, sum(longest_lengths(work)))


def concurrent_samples(
    shape: ModelShape, work: CallWorkload, sequences: int, cache_tokens: int | None
) -> int:
    """How many of a rank's sequences decode at once. A stock model's each hold room for their longest."""
    if cache_tokens is None or cache_tokens >= worst_case_tokens(shape, work, sequences):
        return sequences
    each: float = worst_case_tokens(shape, work, work.group_size) / work.group_size
    if shape.splittable:
        each = min(each, _tokens_per_sample(work))
    return max(1, min(sequences, int(cache_tokens / each)))


@lru_cache(maxsize=1 << 12)
def _tokens_per_sample(work: CallWorkload) -> float:
    """The cache that a running sample takes on average, with the room that is kept for its growth."""
    limit = longest_lengths(work)[1]
    # Samples that run to the limit start together and end together. Others are on average of the mean age.
    cut = length_distribution(work.response_tokens, limit).surviving(limit)
    own = cut * limit + (1 - cut) * min(limit, work.response_tokens + LOOKAHEAD_TOKENS)
    shared = work.prompt_tokens // BLOCK_TOKENS * BLOCK_TOKENS
    # A prompt stays until the last of its group ends, so on average it is shared by fewer than all.
    sharers = work.group_size / (cut + (1 - cut) * sum(1 / n for n in range(1, work.group_size + 1)))
    return shared / sharers + work.prompt_tokens - shared + own + BLOCK_TOKENS / 2
