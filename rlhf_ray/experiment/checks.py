"""Refuses settings that are each valid, but leave a question open in the job that they are part of."""

from ..errors import JobError
from .resolved_graph import ResolvedGraph


def refuse_endless_schedules(resolved: ResolvedGraph, last_step: int | None) -> None:
    for role in resolved.trained:
        config = resolved.models[role].config
        if config.schedule != "constant" and not (config.decay_steps or last_step):
            raise JobError(f"models.{role}.schedule needs an end: give `steps`, `epochs` or `decay_steps`.")


def refuse_unclear_pass(resolved: ResolvedGraph) -> None:
    """A sum of 1 may be a wrong answer in the right format."""
    given = resolved.evaluation
    if given.pass_on and not resolved.graph.logged_reward:
        raise JobError("evaluation.pass_on names a reward, but the job has none.")
    names = list(resolved.graph.reward_names)
    for node in resolved.samplers[:1]:
        if node.generation.has_episodes and resolved.interfaces[node.name].rewarding:
            names.append(str(node.generation.reward_source))
    if len(names) > 1 and given.pass_at and given.pass_on is None and given.pass_reward is None:
        raise JobError(
            f"evaluation.pass_at: the job sums {len(names)} rewards ({', '.join(names)}), so say what a pass is. "
            f"Name the reward that decides, as in evaluation.pass_on={names[0]}, or give the sum that passes as "
            "evaluation.pass_reward."
        )
