"""A block allocator that remembers what its blocks hold, so that an episode's next turn finds its earlier ones."""

import heapq
from collections import Counter, OrderedDict
from hashlib import blake2b

import numpy as np

from planner.engines.paging import BLOCK_TOKENS, blocks_for

from .blocks import BlockAllocator
from .samples import SampleState


class PrefixCache(BlockAllocator):
    """A block is named by a hash of all tokens up to its last. One that nobody holds is idle until room is needed.

    Samples share full blocks. A block that is partly written goes to the first sample that continues it.
    A block is named as soon as its pass is scheduled, since a pass writes each layer's keys before it reads any.
    """

    reuses = True

    def __init__(self, blocks: int, max_samples: int, max_tokens: int) -> None:
        super().__init__(blocks, max_samples, max_tokens)
        self.reused_tokens = 0
        self._by_name: dict[bytes, int] = {}
        self._names: dict[int, bytes] = {}
        self._holders: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()  # the least recently used first

    @property
    def free_blocks(self) -> int:
        return len(self._free) + len(self._idle)

    def cached_tokens(self, sample: SampleState) -> int:
        return self._find(sample)[1]

    def place(self, sample: SampleState) -> None:
        found, sample.cached = self._find(sample)
        for block in found:
            self._idle.pop(block, None)
        if sample.cached % BLOCK_TOKENS:
            self._forget(found[-1])
        self._holders.update(found)
        sample.seat, sample.blocks = (
            self._seats.pop(),
            found + self._take(blocks_for(sample.length) - len(found)),
        )
        self.table[sample.seat, : len(sample.blocks)] = sample.blocks
        self._name(sample, sample.length - sample.length % BLOCK_TOKENS)
        self.reused_tokens += sample.cached

    def release(self, sample: SampleState) -> None:
        """Its newest token has not been through the model."""
        self._name(sample, sample.length - 1)
        for block in reversed(sample.blocks):  # so that a sequence loses its end before its start
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._names:
                self._idle[block] = None
            else:
                heapq.heappush(self._free, block)
        sample.blocks = []
        self._seats.append(sample.seat)

    def _take(self, count: int) -> list[int]:
        blocks = []
        for _ in range(count):
            blocks.append(heapq.heappop(self._free) if self._free else self._idle.popitem(last=False)[0])
            self._forget(blocks[-1])
        self._holders.update(blocks)
        return blocks

    def _find(self, sample: SampleState) -> tuple[list[int], int]:
        """The blocks with which it starts, and their tokens. Its last token is left, to give the logits."""
        tokens, blocks, before = sample.sequence[:-1].astype(np.int32), list[int](), b""
        while True:
            start = len(blocks) * BLOCK_TOKENS
            for stop in range(min(len(tokens), start + BLOCK_TOKENS), start, -1):
                if (name := _hash(before, tokens[start:stop])) in self._by_name:
                    break
            else:
                return blocks, start
            blocks.append(self._by_name[before := name])
            if stop % BLOCK_TOKENS:
                return blocks, stop

    def _name(self, sample: SampleState, written: int) -> None:
        tokens, name = sample.sequence[:written].astype(np.int32), b""
        for block, start in zip(sample.blocks, range(0, written, BLOCK_TOKENS), strict=False):
            name = self._names.get(block) or _hash(name, tokens[start : start + BLOCK_TOKENS])
            if name not in self._by_name:
                self._by_name[name], self._names[block] = block, name

    def _forget(self, block: int) -> None:
        if name := self._names.pop(block, None):
            del self._by_name[name]


def _hash(before: bytes, tokens: np.ndarray) -> bytes:
    return blake2b(before + tokens.tobytes(), digest_size=16).digest()
