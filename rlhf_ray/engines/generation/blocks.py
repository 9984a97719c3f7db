"""Which blocks of the KV cache each running sample holds."""

import heapq

import numpy as np

from planner.engines.paging import BLOCK_TOKENS, blocks_for

from .samples import SampleState


class BlockAllocator:
    """Hands out blocks 1 to `blocks`. Block 0 takes what the padding rows of a CUDA graph write.

    The lowest free block goes first, so on a CPU the cache takes only as much memory as it has ever needed.
    `table[sample.seat]` starts with `sample.blocks`.
    """

    reuses = False  # whether a sample may start from blocks that another has left

    def __init__(self, blocks: int, max_samples: int, max_tokens: int) -> None:
        self.table = np.zeros((max_samples, blocks_for(max_tokens)), np.int64)
        self._free = list(range(1, blocks + 1))  # a heap
        self._seats = list(range(max_samples))

    @property
    def free_blocks(self) -> int:
        return len(self._free)

    @property
    def free_seats(self) -> int:
        return len(self._seats)

    def cached_tokens(self, sample: SampleState) -> int:
        """How many of a waiting sample's tokens need no prefill."""
        return 0

    def place(self, sample: SampleState) -> None:
        """Gives a sample that starts or resumes the blocks for all its tokens."""
        prompt = sample.prompt
        if not prompt.holders:
            prompt.blocks = self._take(len(prompt.tokens) // BLOCK_TOKENS)
        prompt.holders += 1
        sample.seat = self._seats.pop()
        sample.blocks = prompt.blocks + self._take(blocks_for(sample.length) - len(prompt.blocks))
        self.table[sample.seat, : len(sample.blocks)] = sample.blocks

    def grow(self, sample: SampleState) -> None:
        sample.blocks += self._take(1)
        self.table[sample.seat, len(sample.blocks) - 1] = sample.blocks[-1]

    def release(self, sample: SampleState) -> None:
        prompt = sample.prompt
        prompt.holders -= 1
        for block in sample.blocks[len(prompt.blocks) if prompt.holders else 0 :]:
            heapq.heappush(self._free, block)
        sample.blocks = []
        self._seats.append(sample.seat)

    def _take(self, count: int) -> list[int]:
        return [heapq.heappop(self._free) for _ in range(count)]
