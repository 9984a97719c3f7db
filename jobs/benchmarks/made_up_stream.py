"""Runs the real batch policy on groups whose lengths and ties are made up, with no model and no Ray."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from rlhf_ray.buffer.policy import BatchPolicy, GroupStatus, StepProgress, StreamState


@dataclass
class MadeUpGroup:
    lengths: list[int]  # of its samples
    tied: bool = False
    drawn: int = 0  # tokens, by each sample that is longer


class SampleDraw(NamedTuple):
    row: int
    before: int  # its tokens
    after: int


class MadeUpStep(NamedTuple):
    ages: dict[int, int]  # by trained row, the steps since it began
    dropped: list[int]
    returned: list[int]
    rounds: list[list[SampleDraw]]


class MadeUpStream:
    """`make_group` is called each time that a row begins."""

    def __init__(self, policy: BatchPolicy, make_group: Callable[[int], MadeUpGroup]) -> None:
        self.state = StreamState()
        self.held: dict[int, GroupStatus] = {}
        self._policy = policy
        self._make_group = make_group
        self._groups: dict[int, MadeUpGroup] = {}

    def take_step(self, step: int, watch: Callable[[], None] = lambda: None) -> MadeUpStep:
        """It calls `watch` whenever a group has drawn."""
        policy = self._policy
        progress = StepProgress()
        rounds: list[list[SampleDraw]] = []
        selected = None
        while selected is None:
            plan_round = policy.plan_further_round if rounds else policy.plan_first_round
            self.state, new_rows, budgets = plan_round(self.state, self.held, step)
            for row in new_rows:
                self._groups[row] = self._make_group(row)
                self.held[row] = GroupStatus(began=step)
            draws = []
            for row in sorted(
                budgets, key=lambda row: max(self._groups[row].lengths) - self._groups[row].drawn
            ):
                draws += self._draw_group(row, budgets[row], step, progress)
                watch()
            if not rounds:
                progress.unfinished_rows = sum(not status.complete for status in self.held.values())
            rounds.append(sorted(draws, key=lambda draw: draw.row))
            selected = policy.select_rows(self.state, self.held, step)
        self.state, dropped, returned = policy.close_step(self.state, self.held, step, selected, progress)
        ages = {row: step - self.held[row].began for row in selected}
        for row in [*selected, *dropped, *returned]:
            del self.held[row]
            del self._groups[row]
        return MadeUpStep(ages, dropped, returned, rounds)

    def _draw_group(self, row: int, budget: int, step: int, progress: StepProgress) -> list[SampleDraw]:
        group = self._groups[row]
        limit = group.drawn + budget
        draws = []
        for length in group.lengths:
            if length > group.drawn or not group.drawn:
                draws.append(SampleDraw(row, group.drawn, min(length, limit)))
                if length <= limit:
                    progress.longest_ended[row] = max(progress.longest_ended.get(row, 0), length)
        group.drawn = limit
        if max(group.lengths) <= limit:
            status = self.held[row]._replace(complete=True)
            self.held[row] = (
                status._replace(judged=step, tied=group.tied) if self._policy.max_batches else status
            )
        return draws
