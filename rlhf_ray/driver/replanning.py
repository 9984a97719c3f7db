"""Plans again while running: measured lengths and times go back into the estimator."""

import logging
import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean, median
from typing import Any

from planner.dataflow.graph import Dataflow
from planner.dataflow.lengths import with_quantiles
from planner.errors import PlanError
from planner.geometry.shards import parameter_count
from planner.plan import Plan

from ..errors import JobError
from ..experiment.run_lengths import StepLengths, lengths_of, turns_of
from .draft_tuning import DraftTuner
from .driver import Driver
from .events import working_seconds
from .summary import Step

log = logging.getLogger(__name__)

WINDOW = 3  # steps whose median is believed
DRIFT = 0.2  # by how much lengths or times must have changed since the last search
GAIN = 0.1  # the least share of a step that a move must save; so the way back cannot look as good
PAYBACK = 2.0  # a move must save this many times its cost
START_SECONDS = 15.0  # of a worker on a device that has none yet
_JUDGE_LENGTHS = ("question_tokens", "verdict_tokens")


class Replanner:
    """Call `observe` after each step. `how` is "search", or the pinned calls, which stay as they are."""

    def __init__(
        self,
        driver: Driver,
        drafts: DraftTuner,
        how: str | Mapping[str, Any],
        streaming: bool | None,
        last_step: int,
    ) -> None:
        self._driver = driver
        self._drafts = drafts
        self._how = how
        self._streaming = streaming
        self._last_step = last_step
        self._recent: deque[dict[str, float]] = deque(maxlen=WINDOW)
        self._lengths: deque[StepLengths] = deque(maxlen=WINDOW)
        self._searched_at: dict[str, float] = {}
        self._warm = False

    def observe(self, step: Step) -> bool:
        """Returns whether the plan has changed."""
        if not self._warm:  # the first step of a plan pays for allocations and connections
            self._warm = True
            return False
        seen = working_seconds(step.events)
        # Not the step's own time: with a lag on shared devices, long and short steps alternate.
        totals = {
            "all tasks": sum(seen.values()),
            "response_tokens": step.metrics.get("response_tokens", 0.0),
            "mean wait": fmean(step.waits or [0.0]),
            "longest wait": max(step.waits, default=0.0),
        }
        for node in self._driver.setup.resolved.judges:
            for key in _JUDGE_LENGTHS:
                totals[f"{node.name} {key}"] = step.metrics.get(f"reward/{node.reward}/{key}", math.nan)
        self._recent.append(seen | totals)
        if step.lengths:
            self._lengths.append(step.lengths)
        if len(self._recent) < WINDOW or self._last_step - step.number < WINDOW:
            return False
        typical = {name: median(each.get(name, 0.0) for each in self._recent) for name in self._recent[-1]}
        if self._searched_at and not _drifted(self._searched_at, typical):
            return False
        self._searched_at = typical
        with self._driver.paused(settle=False):
            return self._search(step.number, typical)

    def _search(self, step: int, measured: Mapping[str, float]) -> bool:
        setup = self._driver.setup
        running = self._driver.plan
        try:
            flow = with_lengths(self._drafts.as_measured(setup.dataflow), self._lengths)
            flow = with_turns(flow, self._lengths, measured)
            flow = with_verdicts(flow, measured)
            flow = with_times(flow, setup.plan_again(flow, running, running, None), measured)
            now = setup.plan_again(flow, running, running, None)
            best = setup.plan_again(flow, running, self._how, self._streaming)
        except PlanError as error:
            log.warning("The plan stays, since planning again failed: %s", error)
            return False
        saving = now.step_seconds - best.step_seconds
        cost = self._move_seconds(flow, best)
        if not move_pays_off(now.step_seconds, best.step_seconds, cost, self._last_step - step):
            return False
        log.info(
            "Changing the plan after step %d. With responses of %.0f tokens and the times measured, a step takes "
            "%.3g s, and %.3g s under the new plan: that saves %.0f s for a move of about %.0f s.",
            step,
            measured["response_tokens"],
            now.step_seconds,
            best.step_seconds,
            saving * (self._last_step - step),
            cost,
        )
        try:
            self._driver.apply(best)
        except JobError as error:  # raised before anything has moved
            log.warning("The plan stays. %s", error)
            return False
        self._recent.clear()
        self._warm = False
        return True

    def _move_seconds(self, flow: Dataflow, plan: Plan) -> float:
        """Loading again, and the training state's way through host memory and over the slowest link."""
        deployed = self._driver.deployed
        hardware = plan.cluster.hardware
        if plan.calls == deployed.plan.calls:
            return 0.0
        link = hardware.network_gb_per_s if plan.cluster.nodes > 1 else hardware.link_gb_per_s
        seconds_per_byte = (2 / hardware.host_gb_per_s + 1 / link) / 1e9
        seconds = deployed.load_seconds
        if set(plan.devices) - set(deployed.pool.workers):
            seconds += START_SECONDS
        for call in flow.placed:
            if call.kind == "train" and not flow.shape(call).lora_rank:
                placement = plan.calls[call.name]
                holders = placement.layout.size // (1 if placement.zero else placement.layout.copies)
                seconds += 12 * parameter_count(flow.shape(call)) / holders * seconds_per_byte
        return seconds


def move_pays_off(now_seconds: float, best_seconds: float, move_seconds: float, steps_left: int) -> bool:
    saving = now_seconds - best_seconds
    return saving >= GAIN * now_seconds and saving * steps_left > PAYBACK * move_seconds


def with_lengths(flow: Dataflow, steps: Sequence[StepLengths]) -> Dataflow:
    """Those of some steps' samples. The limit stays as it is, so a plan still has the memory for it."""
    if not steps:
        return flow
    quantiles, correlation = lengths_of(steps)
    calls = []
    for call in flow.calls:
        if call.model and not (call.is_judge or call.is_tower):
            call = replace(call, work=with_quantiles(call.work, quantiles, correlation))
        calls.append(call)
    return replace(flow, calls=tuple(calls))


def with_turns(flow: Dataflow, steps: Sequence[StepLengths], measured: Mapping[str, float]) -> Dataflow:
    """A wait is the same in any layout, so it must not pass for slow decoding."""
    found = turns_of(steps) if steps else None
    if found is None:
        return flow
    turns, sampled_share = found
    calls = []
    for call in flow.calls:
        if call.work.episodes:
            episodes = replace(
                call.work.episodes,
                turns=turns,
                sampled_share=sampled_share,
                mean_wait_seconds=measured["mean wait"],
                longest_wait_seconds=measured["longest wait"],
            )
            call = replace(call, work=replace(call.work, episodes=episodes))
        calls.append(call)
    return replace(flow, calls=tuple(calls))


def with_verdicts(flow: Dataflow, measured: Mapping[str, float]) -> Dataflow:
    """With the mean lengths of what each judge has read and written, unless it has had nothing to judge."""
    calls = []
    for call in flow.calls:
        question, verdict = (measured.get(f"{call.name} {key}", math.nan) for key in _JUDGE_LENGTHS)
        if question > 0 and verdict > 0:
            call = replace(call, work=replace(call.work, prompt_tokens=question, response_tokens=verdict))
        calls.append(call)
    return replace(flow, calls=tuple(calls))


def with_times(flow: Dataflow, predicted: Plan, measured: Mapping[str, float]) -> Dataflow:
    """A map takes as long as it did. A placed call keeps its ratio of measured to predicted time in any layout."""
    calls = []
    for call in flow.calls:
        seconds = measured.get(call.name, 0.0)
        if call.kind == "map":
            work = replace(call.work, seconds=seconds, helper_seconds=0.0, extra_rounds=0.0)
        else:
            work = replace(call.work, slowdown=seconds / predicted.call_seconds[call.name] or 1.0)
        calls.append(replace(call, work=work))
    return replace(flow, calls=tuple(calls))


def _drifted(before: Mapping[str, float], now: Mapping[str, float]) -> bool:
    return any(
        abs(now[name] - before[name]) > DRIFT * before[name] for name in ("all tasks", "response_tokens")
    )
