"""The colocated plan: every model on all devices, in one layout to generate and one for its other calls."""

from collections.abc import Mapping
from itertools import product

from .scorer import CallChoice, PlanScorer, SearchState

Setting = dict[int, CallChoice]  # of the calls that share a layout


def best_degrees(
    scorer: PlanScorer, meshes: Mapping[str, range], most_zero: int = 3, generate_on: range | None = None
) -> list[SearchState]:
    """Each model on its mesh, tuned by coordinate descent from two starts. Empty if some call fits in no layout."""
    groups: dict[tuple[str, bool], list[int]] = {}
    for index, call in sorted(enumerate(scorer.calls), key=lambda item: item[1].kind != "train"):
        groups.setdefault((str(call.model), call.kind == "generate"), []).append(index)
    settings: list[list[Setting]] = []
    for (model, generates), members in groups.items():
        mesh = generate_on if generates and generate_on else meshes[model]
        ways = product((way for way in scorer.ranked(members[0], mesh) if way[1] <= most_zero), (False, True))
        settings.append(
            [{i: scorer.choice(i, mesh, *way, offload) for i in members} for way, offload in ways]
        )
    if not all(settings):
        return []

    def state_of(chosen: list[Setting]) -> SearchState:
        merged = {index: choice for setting in chosen for index, choice in setting.items()}
        return tuple(merged[index] for index in range(len(merged)))

    found = []
    for start in (0, 1):  # from each group's fastest layout, resident and offloaded
        chosen, before = [options[start] for options in settings], None
        best = scorer.full_score(state_of(chosen))
        while chosen != before:
            before = chosen
            for group, options in enumerate(settings):
                for option in options:
                    changed = [*chosen[:group], option, *chosen[group + 1 :]]
                    state = state_of(changed)
                    score = scorer.full_score(state) if best.overflow else scorer.score_of(state, best.score)
                    if score and (score.overflow, score.score) < (best.overflow, best.score):
                        chosen, best = changed, score
        found.append(state_of(chosen))
    return list(dict.fromkeys(found))
