"""Refuses settings that are each valid, but leave a question open in the job that they are part of."""

from ..errors import JobError
from ..graph.nodes import in_domain, runs_on
from .resolved_graph import ResolvedGraph


def refuse_endless_schedules(resolved: ResolvedGraph, last_step: int | None) -> None:
    for role in resolved.trained:
        config = resolved.models[role].config
        if config.decay_steps or last_step:
            continue
        if config.schedule != "constant" or config.warmup_ratio:
            key = "warmup_ratio" if config.warmup_ratio else "schedule"
            raise JobError(f"models.{role}.{key} needs an end: give `steps`, `epochs` or `decay_steps`.")


def refuse_unclear_pass(resolved: ResolvedGraph) -> None:
    """A sum of 1 may be a wrong answer in the right format."""
    given = resolved.evaluation
    if given.pass_on and not resolved.graph.logged_reward:
        raise JobError("evaluation.pass_on names a reward, but the job has none.")
    if not given.pass_at or given.pass_on is not None or given.pass_reward is not None:
        return
    for domain in resolved.graph.domains or [""]:
        names = _summed_rewards(resolved, domain)
        if len(names) > 1:
            raise JobError(
                f"evaluation.pass_at: {f'the domain {domain}' if domain else 'the job'} sums {len(names)} rewards "
                f"({', '.join(names)}), so say what a pass is. Name the reward that decides, as in "
                f"evaluation.pass_on={names[0]}, or give the sum that passes as evaluation.pass_reward."
            )


def _summed_rewards(resolved: ResolvedGraph, domain: str) -> list[str]:
    names = []
    for part in resolved.graph.reward_parts:
        if not (part.scores and runs_on(resolved.nodes[part.value.node], domain)):
            continue
        if (
            part.source == "rewards"
            or resolved.interfaces[in_domain(resolved.samplers[0].name, domain)].rewarding
        ):
            names.append(part.name)
    return names
