"""The tokens of one episode: those that the model has read or written, and those that an engine has drawn for it.

Invariants:

- Tokens are only ever appended, so a range of them names the same text for as long as the episode lives.
- Each drawn token is taken by a turn, given up by a replay, or still pending, and they come in that order.
- No method loops in Python over earlier turns. Only `to_state` touches them, as one copy of memory.
"""

from array import array
from collections.abc import Sequence

import numpy as np

from ..engines.messages import EpisodeState


class EpisodeTokens:
    """An episode's sequence with its mask, and what has become of each drawn token."""

    def __init__(self, seen: np.ndarray | None) -> None:
        """`seen` is the sequence as a checkpoint has it, if the episode is played again."""
        self.ids = array("i")
        self.sampled_count = 0
        self._trained = bytearray()
        self._context_starts = array("i")
        self._drawn = np.zeros(0, np.int32)
        # For each drawn token that is no longer pending, whether a turn has taken it.
        self._standing = bytearray()
        self._seen = array("i", [] if seen is None else seen.tolist())
        # The first so many of `ids` are known to equal `_seen`.
        self._agreed_count = 0
        # The first so many drawn tokens came before this play.
        self._saved_count: int | None = None

    @property
    def context(self) -> range:
        """The places of the tokens that the model sees now."""
        start = self._context_starts[-1] if self._context_starts else 0
        return range(start, len(self.ids))

    @property
    def drawn_count(self) -> int:
        return len(self._drawn)

    def set_drawn(self, drawn: np.ndarray) -> None:
        """Takes all tokens ever drawn for it."""
        self._drawn = np.array(drawn, np.int32)
        if self._saved_count is None:
            self._saved_count = len(drawn)

    def pending_tokens(self) -> Sequence[int]:
        """A view of the drawn tokens that no turn has taken."""
        return self._drawn[len(self._standing) :].data

    def append_shown(self, ids: Sequence[int], fresh: bool) -> None:
        """Adds tokens that the model reads. A `fresh` context sees nothing before them."""
        if fresh and self.ids:
            self._context_starts.append(len(self.ids))
        self.ids.extend(ids)
        self._trained += bytes(len(ids))

    def append_turn(self, turn: Sequence[int]) -> None:
        """Takes the first of the pending tokens as the model's turn."""
        ones = b"\1" * len(turn)
        self.ids.extend(turn)
        self._trained += ones
        self._standing += ones
        self.sampled_count += len(turn)

    def give_up_if_diverged(self, turn: Sequence[int]) -> bool:
        """Gives up the saved tokens that are left, if they were drawn in another context. Says whether it did."""
        saved_left = (self._saved_count or 0) - len(self._standing)
        if saved_left <= 0:
            return False
        start = self._agreed_count
        played = self.ids[start:] + array("i", turn)
        seen = self._seen[start : start + len(played)]
        # A turn that had not ended was saved as far as it had come, so `seen` may be the shorter.
        if played[: len(seen)] == seen:
            self._agreed_count = len(self.ids)
            return False
        self._standing += bytes(saved_left)
        return True

    def to_state(self, room: int, row_prompt: np.ndarray) -> EpisodeState:
        """A copy for the engine's side. With no `room` the episode has ended, and pending tokens are given up.

        An episode that has shown nothing has the `row_prompt` in the place of its tokens.
        """
        pending = self._drawn[len(self._standing) :]
        begun = pending if room else pending[:0]
        tokens = np.concatenate([np.frombuffer(self.ids, np.int32), begun])
        trained = _with_more_flags(self._trained, len(begun), True)
        if not len(tokens):
            tokens = np.array(row_prompt, np.int32)
            trained = np.zeros(len(tokens), bool)
        return EpisodeState(
            tokens=tokens,
            trained=trained,
            starts=np.array(self._context_starts, np.int32),
            standing=_with_more_flags(self._standing, len(pending), room > 0),
            room=room,
            begun=len(begun),
        )


def _with_more_flags(flags: bytearray, count: int, value: bool) -> np.ndarray:
    return np.concatenate([np.frombuffer(flags, bool), np.full(count, value)])
