"""Interleaves the pipelines of a plan that has been found. That keeps `vpp` out of the Markov chain."""

from dataclasses import replace

from ..geometry.shards import layout_problem
from .scorer import PlanScorer, SearchState

CHUNK_COUNTS = (2, 4, 8)


def with_interleaving(scorer: PlanScorer, state: SearchState) -> SearchState:
    """Each pipeline that trains or infers takes the `vpp` that gives the fastest step, as far as memory allows."""
    for replica in dict.fromkeys(choice.replica for choice in state if choice.layout.pp > 1):
        members = [index for index, choice in enumerate(state) if choice.replica == replica]
        if not any(scorer.pins[index] for index in members):
            members = [index for index in members if scorer.calls[index].kind != "generate"]
            state = _with_best_chunks(scorer, state, members)
    return state


def _with_best_chunks(scorer: PlanScorer, state: SearchState, members: list[int]) -> SearchState:
    """Those calls go on sharing their replica."""
    best = state
    for vpp in CHUNK_COUNTS:
        changed = list(state)
        for index in members:
            choice = state[index]
            layout = replace(choice.layout, vpp=vpp)
            if layout_problem(scorer.flow.shape(scorer.calls[index]), layout):
                return best
            changed[index] = scorer.choice(index, choice.devices, layout, choice.zero, choice.offload)
        score = scorer.full_score(tuple(changed))
        if score.overflow or score.score >= scorer.full_score(best).score:
            break
        best = tuple(changed)
    return best
