"""The batch policy: which rows a step begins, how far it draws them, and which of them it trains.

A row is its place in the stream of rows. The policy is pure, and it keeps these invariants:

- Every decision follows from token counts, rewards and the order of rows. It sees neither the clock nor the plan.
- A row leaves only by being trained, or by being dropped as tied. Any other row is held, or returned to begin again.
- A group is trained at most `carry` steps after it began.

With partial rollouts, a sample draws one slice of tokens in each step, and all that is left in the last step that
`carry` allows. A slice is the longest response divided over those steps. Beside a batch, a reserve of rows is under
way, somewhat more than are unfinished at a time. So a batch is nearly always complete after a step's first round.

A lag is no concern of the policy. It only has a step's rounds run earlier, on older weights.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from math import ceil, sqrt
from typing import NamedTuple

from planner.dataflow.selection import LEAST_KEPT_SHARE, rows_to_draw
from planner.engines.rollouts import UNLIMITED, slice_tokens

SMOOTHING = 0.25  # the weight of one step in the longest response, the reserve and the kept share


@dataclass(frozen=True)
class StreamState:
    """What the policy carries from step to step, beside the groups that are held."""

    consumed: int = 0  # rows that have been trained, or dropped as tied
    next_row: int = 0  # the first that has never begun
    returned: tuple[int, ...] = ()  # earlier rows whose samples were given up, rising. They begin first.
    longest: float = 0.0  # of recent steps' responses; 0 until the first step, which is not cut, has ended
    reserve: int = 0  # groups to have under way beside a batch
    kept_share: float = 1.0  # of recent groups, those that were not tied


class GroupStatus(NamedTuple):
    """All that the policy knows of a group that is held."""

    began: int  # the step
    complete: bool = False
    judged: int | None = None  # the step in which its rewards were compared
    tied: bool = False

    @property
    def kept(self) -> bool:
        return self.judged is not None and not self.tied


HeldGroups = Mapping[int, GroupStatus]  # by row


class RoundPlan(NamedTuple):
    state: StreamState
    new_rows: list[int]
    budgets: dict[int, int]  # by row: the most tokens that each of its unfinished samples draws


@dataclass
class StepProgress:
    """What a step's rounds have shown of the lengths."""

    unfinished_rows: int = 0  # after the first round
    longest_ended: dict[int, int] = field(default_factory=dict)  # by row, of its responses that ended


class ClosedStep(NamedTuple):
    state: StreamState
    dropped: list[int]  # as tied
    returned: list[int]


@dataclass(frozen=True)
class BatchPolicy:
    """With the defaults, a step simply trains the next `batch_size` rows."""

    batch_size: int
    carry: int = 0  # partial rollouts: the most steps after its first in which a group may be trained
    max_batches: int = 0  # dynamic sampling: the most rows that a step begins, in batches
    end: int | None = None  # of the stream. A run that goes on past it starts further epochs.

    @property
    def picks_rows(self) -> bool:
        """Whether a step's rows depend on what it draws."""
        return bool(self.carry or self.max_batches)

    def plan_first_round(self, state: StreamState, held: HeldGroups, step: int) -> RoundPlan:
        """Admits a step's new rows, and gives every unfinished group its budget."""
        count = self._rows_to_admit(state, held)
        if self.carry or not self.max_batches:
            count = self._within_stream(state, count)
        state, new_rows = _admit_rows(state, count)
        began = {row: status.began for row, status in held.items() if not status.complete}
        began |= dict.fromkeys(new_rows, step)
        budgets = {}
        for row, first_step in began.items():
            is_last_step = not state.longest or step - first_step >= self.carry
            budgets[row] = UNLIMITED if is_last_step else slice_tokens(state.longest, self.carry + 1)
        return RoundPlan(state, new_rows, budgets)

    def plan_further_round(self, state: StreamState, held: HeldGroups, step: int) -> RoundPlan:
        """Draws to their end the groups that a step lacks: unfinished ones first, and then new rows."""
        if not self.max_batches:
            chosen = self._choose_in_time(state, held, step, _complete_rows(held))
            lacking = [row for row in chosen if not held[row].complete]
            return RoundPlan(state, [], dict.fromkeys(lacking, UNLIMITED))
        judged = [status for status in held.values() if status.judged == step]
        share = (sum(status.kept for status in judged) + state.kept_share) / (len(judged) + 1)
        missing = self.batch_size - sum(status.kept for status in held.values())
        wanted = rows_to_draw(missing, share, self.batch_size)
        unfinished = [row for row in _oldest_first(held) if not held[row].complete][:wanted]
        count = min(wanted - len(unfinished), self._room_in_step(held, step))
        within_stream = self._within_stream(state, count)
        # Rows past the stream's end begin only once all others are judged, or the run might end before those.
        if self.carry and (unfinished or within_stream):
            count = within_stream
        state, new_rows = _admit_rows(state, count)
        return RoundPlan(state, new_rows, dict.fromkeys([*unfinished, *new_rows], UNLIMITED))

    def select_rows(self, state: StreamState, held: HeldGroups, step: int) -> list[int] | None:
        """After a round: the rows that the step trains, rising, or None if it needs another round.

        At the limit of dynamic sampling there are fewer than a batch, and perhaps none.
        """
        complete = _complete_rows(held)
        if not self.max_batches:
            chosen = self._choose_in_time(state, held, step, complete)
            return chosen if complete.issuperset(chosen) else None
        kept = [row for row in _oldest_first(held) if held[row].kept]
        can_draw_more = len(complete) < len(held) or self._room_in_step(held, step) > 0
        if len(kept) < self.batch_size and can_draw_more:
            return None
        return sorted(kept[: self.batch_size])

    def sure_rows(self, state: StreamState, held: HeldGroups, step: int) -> list[int]:
        """During a round: the complete groups that the step will train, whatever becomes of the others."""
        if self.max_batches:
            rivals = [row for row in _oldest_first(held) if not held[row].tied]
            return sorted(row for row in rivals[: self.batch_size] if held[row].kept)
        return [row for row in self._choose_in_time(state, held, step, held.keys()) if held[row].complete]

    def sure_of_first_part(self, state: StreamState, held: HeldGroups, step: int, parts: int) -> list[int]:
        """The sure rows that will be in the first of that many runs of the batch, which are as even as can be."""
        sure = self.sure_rows(state, held, step)
        if parts == 1:
            return sure
        least_rows = len(sure) if self.max_batches else self._rows_to_train(state)
        if least_rows < parts:
            return []
        rivals = sorted([*state.returned, *(row for row, status in held.items() if not status.tied)])
        return sorted(set(sure).intersection(rivals[: ceil(least_rows / parts)]))

    def close_step(
        self, state: StreamState, held: HeldGroups, step: int, selected: list[int], progress: StepProgress
    ) -> ClosedStep:
        """The state for the next step, and the groups that it no longer holds beside the `selected` ones."""
        dropped = [row for row, status in held.items() if status.tied]
        if not self.carry and len(selected) == self.batch_size:
            # All that was drawn beyond the batch is given up, so the size of a round changes nothing but the time.
            dropped = [row for row in dropped if row < selected[-1]]
        leaving = {*selected, *dropped}
        overdue = [row for row, status in held.items() if status.began + self.carry <= step]
        returned = [row for row in overdue if row not in leaving]

        state = return_rows(replace(state, consumed=state.consumed + len(leaving)), returned)
        if self.max_batches and not self.carry:
            state = replace(state, kept_share=len(selected) / len(leaving))
        elif self.max_batches:
            state = _learn_kept_share(state, held, step)
        if self.carry:
            state = self._learn_lengths(state, step, progress)
        return ClosedStep(state, dropped, returned)

    def _rows_to_admit(self, state: StreamState, held: HeldGroups) -> int:
        size = self.batch_size
        if not self.max_batches:
            lacking = size + min(state.reserve, self.carry * size) - len(held)
            return max(0, min(lacking, 2 * size))
        most = self.max_batches * size
        if not state.longest:
            return min(rows_to_draw(size, state.kept_share, size), most)
        share = max(state.kept_share, LEAST_KEPT_SHARE)
        expected = sum(1 if status.kept else share for status in held.values())
        # With more, a step would often find more kept groups at their last chance than it can train.
        largest_reserve = max(0.0, self.carry * size - 2 * self._luck(state))
        lacking_groups = size + min(state.reserve, largest_reserve) - expected
        return max(0, min(ceil(min(lacking_groups, 2 * size) / share), most))

    def _luck(self, state: StreamState) -> float:
        """The standard deviation of a step's count of kept groups."""
        return sqrt(self.batch_size * (1 - state.kept_share))

    def _rows_to_train(self, state: StreamState) -> int:
        """Without dynamic sampling. Only the last batch of the last epoch is short."""
        if self.end is None or state.consumed >= self.end:
            return self.batch_size
        return min(self.batch_size, self.end - state.consumed)

    def _within_stream(self, state: StreamState, count: int) -> int:
        if self.end is None or state.consumed >= self.end:
            return count
        return min(count, len(state.returned) + max(0, self.end - state.next_row))

    def _room_in_step(self, held: HeldGroups, step: int) -> int:
        begun = sum(status.began == step for status in held.values())
        return self.max_batches * self.batch_size - begun

    def _choose_in_time(
        self, state: StreamState, held: HeldGroups, step: int, complete: Collection[int]
    ) -> list[int]:
        """The oldest rows that are complete, but for any that could not otherwise be trained in time."""
        chosen: set[int] = set()
        ranked = sorted(_oldest_first(held), key=lambda row: row not in complete)
        for ahead in range(self.carry + 1):
            due = [row for row in ranked if held[row].began + self.carry <= step + ahead]
            needed = len(due) - ahead * self.batch_size
            if ahead == self.carry:
                needed = self._rows_to_train(state)
            waiting = [row for row in due if row not in chosen]
            chosen.update(waiting[: max(0, needed - len(chosen))])
        return sorted(chosen)

    def _learn_lengths(self, state: StreamState, step: int, progress: StepProgress) -> StreamState:
        ended = progress.longest_ended.values()
        unfinished: float = progress.unfinished_rows
        longest = state.longest
        if not longest:
            longest = max(1, *ended)
            size = slice_tokens(longest, self.carry + 1)
            unfinished = sum(max(0, tokens - 1) // size for tokens in ended)
        elif ended and step > self.carry + 1:  # until then, the long ones have not had the time to end
            longest += SMOOTHING * (max(1, *ended) - longest)
        unfinished *= state.kept_share
        wanted = ceil(1.25 * unfinished + 2 * sqrt(unfinished) + self.batch_size / 8 + 2 * self._luck(state))
        # It rises at once and falls by degrees. Rows wait in it, so one that is too large makes them stale.
        reserve = max(wanted, state.reserve - ceil(SMOOTHING * (state.reserve - wanted)))
        return replace(state, longest=longest, reserve=reserve)


def _admit_rows(state: StreamState, count: int) -> tuple[StreamState, list[int]]:
    again = state.returned[:count]
    fresh = range(state.next_row, state.next_row + count - len(again))
    return replace(state, next_row=fresh.stop, returned=state.returned[count:]), [*again, *fresh]


def return_rows(state: StreamState, rows: Collection[int]) -> StreamState:
    """Has rows whose samples are given up begin again. Those at the stream's head count as never begun."""
    returned = sorted([*state.returned, *rows])
    next_row = state.next_row
    while returned and returned[-1] == next_row - 1:
        next_row = returned.pop()
    return replace(state, next_row=next_row, returned=tuple(returned))


def _learn_kept_share(state: StreamState, held: HeldGroups, step: int) -> StreamState:
    verdicts = [status.kept for status in held.values() if status.judged == step]
    if not verdicts:
        return state
    share = sum(verdicts) / len(verdicts)
    if state.longest:
        share = state.kept_share + SMOOTHING * (share - state.kept_share)
    return replace(state, kept_share=share)


def _complete_rows(held: HeldGroups) -> set[int]:
    return {row for row, status in held.items() if status.complete}


def _oldest_first(held: HeldGroups) -> list[int]:
    return sorted(held, key=lambda row: (held[row].began, row))
