"""What an option that a job could add does to its step, and why one that should help does not."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..dataflow.graph import Call, Dataflow
from ..plan import Plan
from .durations import format_duration
from .sentences import BOUNDS, NOTICEABLE


@dataclass(frozen=True)
class PlanOption:
    """An option, planned as a job of its own."""

    lines: Sequence[str]  # to add to the job file
    seconds: float  # of a step with it
    flow: Dataflow  # with it
    vllm_seconds: float | None = None  # if it moves the job to vLLM: of a step there without it


def shortens_step(plan: Plan, option: PlanOption) -> bool:
    """Whether it does so noticeably."""
    return option.seconds <= (1 - NOTICEABLE) * plan.step_seconds


def describe_change(plan: Plan, option: PlanOption) -> str:
    """Of the step's time, such as "6% shorter"."""
    change = option.seconds / plan.step_seconds - 1
    return f"{abs(change):.0%} {'longer' if change > 0 else 'shorter'}"


def describe_no_gain(plan: Plan, option: PlanOption) -> str:
    """What an option that does not shorten the step does to it, as a sentence without its full stop."""
    lines = " with ".join(f"`{line}`" for line in option.lines)
    if option.seconds < (1 + NOTICEABLE) * plan.step_seconds:
        return f"{lines} makes no difference"
    return f"{lines} makes it {describe_change(plan, option)}, at {format_duration(option.seconds)}"


def find_reasons(plan: Plan, flow: Dataflow, option: PlanOption) -> list[str]:
    """Why an option does not shorten the step, as far as its calls tell."""
    reasons = []
    if option.vllm_seconds and option.vllm_seconds > (1 + NOTICEABLE) * plan.step_seconds:
        duration = format_duration(option.vllm_seconds)
        reasons.append(f"It needs vLLM, on which a step takes {duration} even without the option.")
    calls = {call.name: call for call in flow.placed}
    for call in option.flow.placed:
        if call.name not in calls:
            reasons.append(
                f"It adds the call {call.name}, with which the loss corrects for the gap between sampler and trainer."
            )
        elif call.kind == "generate":
            reasons += _find_generation_reasons(plan, calls[call.name], call)
    return reasons


def _find_generation_reasons(plan: Plan, before: Call, after: Call) -> list[str]:
    reasons = []
    if after.work.slices > before.work.slices:
        reasons.append(
            "A sample that goes on into a later step is prefilled again there, with the new weights."
        )
    bound = plan.generation_bounds.get(after.name)
    if not bound:
        return reasons
    cause = f"{after.name} is bound above all by {BOUNDS[bound.name]}"
    if after.fp8_cache and not before.fp8_cache and bound.name not in ("cache size", "cache bandwidth"):
        reasons.append(f"A smaller cache saves little, since {cause}.")
    if after.fp8_weights and not before.fp8_weights and bound.name not in ("weights", "arithmetic"):
        reasons.append(f"Smaller weights save little, since {cause}.")
    return reasons
