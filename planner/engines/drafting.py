"""Speculative decoding, as the planner and both engines know it.

A drafter guesses a sample's next few tokens, and one pass of the model checks them all. That is a *round*. It gives
the drafts up to the first wrong one, and one token more.
"""

from dataclasses import dataclass, field

# Pairs, with rising rows: a pass of up to that many samples checks that many drafts of each. A larger one has none.
DraftSchedule = tuple[tuple[int, int], ...]

MAX_DRAFT_TOKENS = 8
DRAFT_LENGTHS = (1, 2, 3, 5, 7)  # among which the planner chooses
# Of a round's samples and drafts together, in any schedule that the planner chooses. It bounds their logits' memory.
MAX_DRAFTED_ROWS = 1100


def draft_length(schedule: DraftSchedule, rows: float) -> int:
    """The drafts of each sample in a pass of that many samples."""
    for most_rows, length in schedule:
        if rows <= most_rows:
            return length
    return 0


def longest_draft(schedule: DraftSchedule) -> int:
    return max((length for _, length in schedule), default=0)


def tokens_per_round(acceptance: float, drafts: int) -> float:
    """The mean yield of one sample."""
    return sum(acceptance**count for count in range(drafts + 1))


@dataclass
class PassTotals:
    """Sums over some decode passes."""

    passes: int = 0
    rows: int = 0  # samples
    drafts: int = 0
    context_tokens: int = 0
    seconds: float = 0.0  # with the drafting

    def merge(self, other: "PassTotals") -> None:
        self.passes += other.passes
        self.rows += other.rows
        self.drafts += other.drafts
        self.context_tokens += other.context_tokens
        self.seconds += other.seconds


@dataclass
class DraftTally:
    """What an engine has seen of its drafts. Passes with drafts and passes without tell what drafts cost."""

    tried: int = 0  # drafts that followed no wrong one
    accepted: int = 0
    # By the power of two that their samples reach, and by whether they had drafts.
    totals: dict[tuple[int, bool], PassTotals] = field(default_factory=dict)

    def add_pass(self, *, rows: int, drafts: int, context_tokens: int, seconds: float) -> None:
        """A pass without a prefill. `drafts` and `context_tokens` are those of all its samples."""
        own = PassTotals(1, rows, drafts, context_tokens, seconds)
        self.totals.setdefault((rows.bit_length() - 1, drafts > 0), PassTotals()).merge(own)

    def merge(self, other: "DraftTally") -> None:
        self.tried += other.tried
        self.accepted += other.accepted
        for key, totals in other.totals.items():
            self.totals.setdefault(key, PassTotals()).merge(totals)
