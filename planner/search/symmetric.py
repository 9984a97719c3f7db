"""The symmetric plan: every call on all devices, in one layout per model.

TP is inside a node, PP across nodes, and there is as much DP as memory allows.
"""

from ..geometry.layout import Layout
from ..shapes.model import ModelShape
from .scorer import PlanScore, PlanScorer, SearchState
from .space import candidate_layouts


def memory_ladder(shape: ModelShape, size: int, devices_per_node: int) -> list[Layout]:
    """From the most DP to the least. PP starts only once TP is as wide as it can be."""
    possible = candidate_layouts(shape, size, devices_per_node)
    widest = max(layout.tp for layout in possible)
    return sorted((way for way in possible if way.pp == 1 or way.tp == widest), key=lambda way: -way.dp)


def symmetric_state(scorer: PlanScorer, size: int) -> tuple[SearchState, PlanScore]:
    """The fastest over the usual memory settings, or the nearest to fitting."""
    frozen = frozenset(model for model in scorer.flow.models if scorer.flow.trainer(model) is None)
    offloads = (frozenset(), frozen, frozenset(scorer.flow.models)) if scorer.machine.gpu else (frozenset(),)
    found = [_climb(scorer, size, zero, offloaded) for offloaded in offloads for zero in (0, 1)]
    return min(found, key=_merit)


def _climb(
    scorer: PlanScorer, size: int, zero: int, offloaded: frozenset[str]
) -> tuple[SearchState, PlanScore]:
    """Gives up DP one model at a time, for as long as memory is short and giving it up helps."""
    node = scorer.machine.devices_per_node
    ladders = {call.model: memory_ladder(scorer.flow.shape(call), size, node) for call in scorer.calls}

    def judged(rungs: dict[str | None, int]) -> tuple[SearchState, PlanScore, dict[str | None, int]]:
        state = tuple(
            scorer.choice(
                index, range(size), ladders[call.model][rungs[call.model]], zero, call.model in offloaded
            )
            for index, call in enumerate(scorer.calls)
        )
        return state, scorer.full_score(state), rungs

    current = judged(dict.fromkeys(ladders, 0))
    while current[1].overflow or _cramped(scorer, current[0]):
        rungs = current[2]
        higher = [
            judged({**rungs, model: rung})
            for model, steps in ladders.items()
            for rung in range(rungs[model] + 1, len(steps))[:2]
        ]
        best = min([current, *higher], key=_merit)
        if best is current:
            break
        current = best
    # A model that climbed early, to make room for another, may now come down again.
    for model in ladders:
        lower = [judged({**current[2], model: rung}) for rung in range(current[2][model])]
        current = min([current, *lower], key=_merit)
    return current[:2]


def _cramped(scorer: PlanScorer, state: SearchState) -> bool:
    """Whether a call goes without its fastest options for want of memory."""
    options = scorer.fit(state)[0]
    return any(
        option is not choice.call_options.fastest for choice, option in zip(state, options, strict=True)
    )


def _merit(found: tuple) -> tuple[float, float]:
    return found[1].overflow, found[1].score
