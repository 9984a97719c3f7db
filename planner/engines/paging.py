"""The paged KV cache, as both engines keep it: in blocks, with a prompt's full blocks shared by its group."""

from math import ceil

from ..dataflow.graph import CallWorkload
from ..dataflow.lengths import longest_lengths
from ..geometry.rank_sizes import StageSizes
from ..shapes.model import ModelShape

BLOCK_TOKENS = 16
LOOKAHEAD_TOKENS = 32  # the least growth that the scheduler leaves room for when it starts a sample


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def tokens_per_state(longest: int) -> int:
    """A recurrent model's cache has one running sample's state for each so many of its tokens."""
    return max(1, longest // 2)


def kv_bytes_per_token(stage: StageSizes, dtype_bytes: int, longest: int) -> float:
    """With its share of the recurrent states, where sequences have up to `longest` tokens."""
    return stage.cached * dtype_bytes + 4 * stage.state / tokens_per_state(longest)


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
    longest = sum(longest_lengths(work))
    return max(tokens, longest, shape.recurrent * sequences * tokens_per_state(longest))
