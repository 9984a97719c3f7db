"""Sets how many tokens a running engine drafts, and counts what its drafts give and cost."""

import time
from typing import Any

from planner.engines.drafting import DraftSchedule, DraftTally, draft_length

# Two steps in so many draft nothing. The second has nothing to check either, so it tells what a plain pass takes.
PROBE_PERIOD = 64
_PROBE_STEPS = (8, 9)


class DraftControl:
    """Stands between vLLM's engine and its scheduler. It never lets a draft grow past the length at the start."""

    def __init__(self, core: Any, max_sequences: int) -> None:
        scheduler = core.scheduler
        self._scheduler = scheduler
        self._runner = core.model_executor.driver_worker.model_runner
        self._rows = range(max_sequences + 1)
        self._planned: list[int] = scheduler.dynamic_sd_lookup  # lengths, by the samples of a pass
        self._no_drafts = [0 for _ in self._rows]
        self._common_length: int | None = None
        self._steps = 0
        self._last_output: float | None = None
        self._tally = DraftTally()
        self._take_output = scheduler.update_from_output
        scheduler.update_from_output = self._time_pass
        # With its statistics off, vLLM's own does nothing.
        scheduler.make_spec_decoding_stats = self._count_drafts
        self._execute_model = self._runner.execute_model
        self._runner.execute_model = self._execute_with_common_length

    def follow(self, schedule: DraftSchedule) -> None:
        longest = self._scheduler.num_spec_tokens
        self._planned = [min(draft_length(schedule, rows), longest) for rows in self._rows]

    def begin_turn(self) -> None:
        """The wait before a turn is no part of its first pass."""
        self._last_output = None

    def begin_step(self) -> None:
        self._steps += 1
        is_probe = self._steps % PROBE_PERIOD in _PROBE_STEPS
        self._scheduler.dynamic_sd_lookup = self._no_drafts if is_probe else self._planned

    def begin_common_step(self, rows: int) -> None:
        """In place of `begin_step`, where replicas take each pass together. All draft as one with `rows` would."""
        self.begin_step()
        length = self._scheduler.dynamic_sd_lookup[max(1, rows)]
        self._scheduler.dynamic_sd_lookup = [length for _ in self._rows]
        self._common_length = length
        # The CPU build's dummy batch runs its drafter so often. A real one runs it once even for no draft.
        if hasattr(self._runner, "drafter"):
            self._runner.drafter.num_speculative_tokens = max(1, length)

    def take_tally(self) -> DraftTally:
        tally = self._tally
        self._tally = DraftTally()
        return tally

    def _execute_with_common_length(self, scheduled: Any, *arguments: Any, **options: Any) -> Any:
        """On a GPU a dummy batch comes here too, and would draft the longest length."""
        if self._common_length is not None:
            scheduled.num_spec_tokens_to_schedule = self._common_length
        return self._execute_model(scheduled, *arguments, **options)

    def _count_drafts(self, _stats: None, num_draft_tokens: int, num_accepted_tokens: int, **_: Any) -> None:
        self._tally.accepted += num_accepted_tokens
        self._tally.tried += min(num_accepted_tokens + 1, num_draft_tokens)

    def _time_pass(self, scheduled: Any, output: Any) -> Any:
        """On a GPU vLLM schedules ahead, so a pass takes the time from one output to the next."""
        now = time.perf_counter()
        rows = len(scheduled.num_scheduled_tokens)
        drafts = sum(map(len, scheduled.scheduled_spec_decode_tokens.values()))
        only_decodes = rows > 0 and scheduled.total_num_scheduled_tokens == rows + drafts
        # A pass checks the drafts of the one before, and makes those of the next. One that does only half is left out.
        is_whole = (drafts > 0) == (scheduled.num_spec_tokens_to_schedule > 0)
        if only_decodes and is_whole and self._last_output is not None:
            self._tally.add_pass(
                rows=rows,
                drafts=drafts,
                context_tokens=sum(scheduled.scheduled_cached_reqs.num_computed_tokens),
                seconds=now - self._last_output,
            )
        self._last_output = now
        return self._take_output(scheduled, output)
