"""Which blocks of the KV cache each running sample holds, and which of them it shares.

Invariants:

- A block is free, held by one or more running samples, or idle: held by none, and kept until its room is needed.
- Samples share a block by its name, which is a hash of all tokens up to its last.
- Only full blocks are shared. One that is partly written goes to the first sample that continues it.
- A block is named as soon as its pass is scheduled, since a pass writes each layer's keys before it reads any.
- The lowest free block goes first, so on a CPU the cache takes only as much memory as it has ever needed.
"""

import heapq
from collections import OrderedDict
from hashlib import blake2b
from itertools import takewhile
from typing import Any

import numpy as np

from planner.engines.paging import BLOCK_TOKENS, blocks_for

from .samples import RequestPrompt, SampleState

_TOKEN_BYTES = 4
_NAME_BYTES = 16


class BlockAllocator:
    """Hands out blocks 1 to `blocks`. Block 0 takes what the padding rows of a CUDA graph write.

    `table[sample.seat]` starts with `sample.blocks`.

    If it `reuses`, a sample starts from any blocks that have its tokens, so an episode's next turn finds its earlier
    ones. Otherwise only the samples of one request share, as the planner counts, and a block that is released is free.
    """

    def __init__(self, blocks: int, max_samples: int, max_tokens: int, reuses: bool = False) -> None:
        self.reuses = reuses
        self.reused_tokens = 0
        self.table = np.zeros((max_samples, blocks_for(max_tokens)), np.int64)
        self._seats = list(range(max_samples))
        # A heap.
        self._free = list(range(1, blocks + 1))
        # The least recently used is first.
        self._idle: OrderedDict[int, None] = OrderedDict()
        # By block.
        self._holder_counts = np.zeros(blocks + 1, np.int32)
        self._names: dict[int, bytes] = {}
        self._blocks_by_name: dict[bytes, int] = {}
        self._named_prompts = 0

    @property
    def free_blocks(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def free_seats(self) -> int:
        return len(self._seats)

    def count_shared_blocks(self, prompt: RequestPrompt) -> int:
        """The blocks that all samples of a prompt have in common."""
        return self._shareable_tokens(len(prompt.tokens)) // BLOCK_TOKENS

    def count_held_blocks(self, prompt: RequestPrompt) -> int:
        """Those of its shared blocks that running samples hold already, and which so take no more room."""
        names = self._name_prompt(prompt)[: self.count_shared_blocks(prompt)]
        return int(np.count_nonzero(self._holder_counts[self._find_named(names)]))

    def count_cached_tokens(self, sample: SampleState) -> int:
        """How many of a waiting sample's tokens need not go through the model."""
        if not self.reuses:
            return 0
        _, tokens = self._find_prefix(sample)
        return tokens

    def place_sample(self, sample: SampleState) -> None:
        """Gives a sample that starts or resumes a seat, and the blocks for all its tokens."""
        found, found_tokens = self._find_prefix(sample)
        if self._idle:
            for block in found:
                self._idle.pop(block, None)
        if found_tokens % BLOCK_TOKENS:
            self._forget_name(found[-1])
        missing_count = blocks_for(sample.length) - len(found)
        sample.seat = self._seats.pop()
        sample.drafter_cached = 0
        sample.blocks = found + [self._take_block() for _ in range(missing_count)]
        self.table[sample.seat, : len(sample.blocks)] = sample.blocks
        self._holder_counts[self._table_row(sample)] += 1

        if self.reuses:
            sample.cached = found_tokens
            self.reused_tokens += found_tokens
        named_tokens = sample.length if self.reuses else len(sample.prompt.tokens)
        self._name_blocks(sample, found_tokens // BLOCK_TOKENS, named_tokens - named_tokens % BLOCK_TOKENS)

    def grow_sample(self, sample: SampleState) -> None:
        """Gives a running sample one more block."""
        block = self._take_block()
        self.table[sample.seat, len(sample.blocks)] = block
        self._holder_counts[block] = 1
        sample.blocks.append(block)

    def release_sample(self, sample: SampleState) -> None:
        if self.reuses:
            # Its newest token has not been through the model.
            self._name_blocks(sample, sample.cached // BLOCK_TOKENS, sample.length - 1)
        blocks = self._table_row(sample)
        self._holder_counts[blocks] -= 1
        unheld = blocks[self._holder_counts[blocks] == 0]
        # Backwards, so that a sequence loses its end before its start.
        for block in reversed(unheld.tolist()):
            if self.reuses and block in self._names:
                self._idle[block] = None
            else:
                self._forget_name(block)
                heapq.heappush(self._free, block)
        sample.blocks = []
        self._seats.append(sample.seat)

    def _shareable_tokens(self, tokens: int) -> int:
        """Where found tokens skip the model, the last of a sequence is left, to give the logits."""
        return tokens - 1 if self.reuses else tokens

    def _table_row(self, sample: SampleState) -> np.ndarray:
        return self.table[sample.seat, : len(sample.blocks)]

    def _take_block(self) -> int:
        if self._free:
            return heapq.heappop(self._free)
        block, _ = self._idle.popitem(last=False)
        self._forget_name(block)
        return block

    def _find_prefix(self, sample: SampleState) -> tuple[list[int], int]:
        """The blocks with which it can start, and how many tokens they have."""
        limit = self._shareable_tokens(sample.length if self.reuses else len(sample.prompt.tokens))
        names = self._name_sequence(sample, limit - limit % BLOCK_TOKENS)
        blocks = self._find_named(names)
        start = len(blocks) * BLOCK_TOKENS
        if not self.reuses:
            return blocks, start
        before = names[len(blocks) - 1] if blocks else b""
        rest = _as_bytes(sample.sequence[start : min(limit, start + BLOCK_TOKENS - 1)])
        for end in range(len(rest), 0, -_TOKEN_BYTES):
            partly_written = self._blocks_by_name.get(_hash_block(before, rest[:end]))
            if partly_written is not None:
                return [*blocks, partly_written], start + end // _TOKEN_BYTES
        return blocks, start

    def _find_named(self, names: list[bytes]) -> list[int]:
        """The blocks with these names, up to the first that is missing."""
        # No block is 0, so only a missing one is false.
        blocks: Any = map(self._blocks_by_name.get, names)
        return list(takewhile(bool, blocks))

    def _name_prompt(self, prompt: RequestPrompt) -> list[bytes]:
        """The names of its full blocks, which are hashed once for all its samples."""
        if prompt.block_names is None:
            self._named_prompts += 1
            # A root of its own keeps a prompt's names apart from all others.
            root = b"" if self.reuses else self._named_prompts.to_bytes(_NAME_BYTES, "big")
            full_tokens = len(prompt.tokens) - len(prompt.tokens) % BLOCK_TOKENS
            prompt.block_names = _hash_blocks(root, prompt.tokens[:full_tokens])
        return prompt.block_names

    def _name_sequence(self, sample: SampleState, tokens: int) -> list[bytes]:
        """The names of the blocks that have its first so many tokens."""
        names = self._name_prompt(sample.prompt)[: tokens // BLOCK_TOKENS]
        start = len(names) * BLOCK_TOKENS
        if start < tokens:
            before = names[-1] if names else b""
            names += _hash_blocks(before, sample.sequence[start:tokens])
        return names

    def _name_blocks(self, sample: SampleState, first_block: int, tokens: int) -> None:
        """Makes its blocks findable, from that one on and up to so many tokens. Of two alike, only the older is."""
        names = self._name_sequence(sample, tokens)
        for block, name in zip(sample.blocks[first_block:], names[first_block:], strict=False):
            if name not in self._blocks_by_name and block not in self._names:
                self._blocks_by_name[name] = block
                self._names[block] = name

    def _forget_name(self, block: int) -> None:
        name = self._names.pop(block, None)
        if name is not None:
            del self._blocks_by_name[name]


def _hash_blocks(before: bytes, tokens: np.ndarray) -> list[bytes]:
    """A name for each block of these tokens, which follow the block that has the name `before`."""
    data = _as_bytes(tokens)
    block_bytes = BLOCK_TOKENS * _TOKEN_BYTES
    names = []
    for start in range(0, len(data), block_bytes):
        before = _hash_block(before, data[start : start + block_bytes])
        names.append(before)
    return names


def _hash_block(before: bytes, tokens: bytes) -> bytes:
    return blake2b(before + tokens, digest_size=_NAME_BYTES).digest()


def _as_bytes(tokens: np.ndarray) -> bytes:
    return np.asarray(tokens, np.int32).tobytes()
