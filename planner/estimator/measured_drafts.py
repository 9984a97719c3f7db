"""Puts what a run has seen of its drafts back into the estimator, which then chooses their lengths again."""

from dataclasses import replace

from ..dataflow.graph import Call, Dataflow
from ..engines.drafting import DraftSchedule, DraftTally
from ..plan import Plan
from .draft_costs import measured_cost_ratios
from .engine_costs import ENGINE_COSTS
from .estimate import machine_of_plan
from .generation_time import draft_schedule
from .machine import BUILTIN, Machine
from .memory import rank_sizes_for

# The assumed acceptance counts as that many drafts, so that a few unlucky ones turn nothing off.
_PRIOR_DRAFTS = 30


def with_tally(flow: Dataflow, plan: Plan, name: str, tally: DraftTally, dtype_bytes: int | None) -> Dataflow:
    """With the acceptance and the costs that this call's drafter has shown under that plan."""
    call = flow.call(name)
    assert call.drafter
    placement = plan.calls[name]
    machine = _machine_for(call, plan, dtype_bytes).on(placement.devices, placement.layout.tp)
    part = rank_sizes_for(machine, flow.shape(call), placement)
    drafter = replace(
        call.drafter,
        acceptance=(tally.accepted + _PRIOR_DRAFTS * call.drafter.acceptance) / (tally.tried + _PRIOR_DRAFTS),
        cost_ratios=measured_cost_ratios(machine, part, placement.layout, tally),
    )
    return flow.with_call(replace(call, drafter=drafter))


def schedules_for(flow: Dataflow, plan: Plan, dtype_bytes: int | None) -> dict[str, DraftSchedule]:
    """The plan's `draft_schedules` for that flow, with every call left where it is."""
    schedules = {}
    for name in plan.draft_schedules:
        call = flow.call(name)
        machine = _machine_for(call, plan, dtype_bytes)
        schedules[name] = draft_schedule(machine, flow.shape(call), call.work, plan.calls[name])
    return schedules


def _machine_for(call: Call, plan: Plan, dtype_bytes: int | None) -> Machine:
    machine = machine_of_plan(plan.cluster, plan.calls, dtype_bytes, BUILTIN)
    return ENGINE_COSTS[call.engine].machine_for(machine, call)
