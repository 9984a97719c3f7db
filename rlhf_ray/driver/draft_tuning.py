"""Follows what drafts bring while a run goes on, and drafts more, less or not at all. No weights move for that."""

import logging
from collections import deque
from collections.abc import Mapping

from planner.dataflow.graph import Dataflow
from planner.engines.drafting import DraftTally
from planner.estimator.measured_drafts import schedules_for, with_tally
from planner.explain.drafts import describe_schedule

from .driver import Driver
from .summary import Step

log = logging.getLogger(__name__)

# Steps whose drafts count. A model changes as it learns, so drafts that have lost are tried again after as many.
WINDOW = 32


class DraftTuner:
    """Call `observe` after each step."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._recent: deque[Mapping[str, DraftTally]] = deque(maxlen=WINDOW)
        self._warm = False

    def observe(self, step: Step) -> None:
        if not self._warm:  # the first step pays for allocations and compiling
            self._warm = True
            return
        driver = self._driver
        had_drafts = any(self._recent)
        self._recent.append(step.drafts)
        if not had_drafts and not step.drafts:
            return
        flow = self.as_measured(driver.deployed.flow)
        schedules = schedules_for(flow, driver.plan, driver.setup.dtype_bytes)
        for name, schedule in schedules.items():
            drafter = flow.call(name).drafter
            if drafter and bool(schedule) != bool(driver.plan.draft_schedules[name]):
                log.info(
                    "At an acceptance of %.2f and the times measured, %s now has %s.",
                    drafter.acceptance,
                    name,
                    describe_schedule(schedule),
                )
        driver.deployed.follow_schedules(schedules)

    def as_measured(self, flow: Dataflow) -> Dataflow:
        """With each drafter as the recent steps have shown it."""
        plan = self._driver.plan
        flow = flow.on_engines(plan.engines)
        for name in plan.draft_schedules:
            total = DraftTally()
            for tallies in self._recent:
                total.merge(tallies.get(name, DraftTally()))
            flow = with_tally(flow, plan, name, total, self._driver.setup.dtype_bytes)
        return flow
