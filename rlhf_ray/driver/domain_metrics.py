"""A step's metrics for each of its domains, as `domain/<name>/reward` and the like."""

from collections.abc import Sequence

from ..buffer.groups import Group, SampleSet
from ..experiment.resolved_graph import ResolvedGraph
from ..graph.columns import mean_of_known
from ..graph.trajectory import TrajectorySummary
from ..rewards.account import logged_accuracies, values_of_reward
from .record import EndedStep

_EPISODE_COUNTS = {"turns": 1, "tool_calls": 0, "tool_errors": 0, "observations_cut": 0}  # of a plain sample


def domain_metrics(resolved: ResolvedGraph, ended: EndedStep) -> dict[str, float]:
    """A domain that has no row in this step has only its count of `rows`."""
    if not resolved.graph.domains:
        return {}
    found: dict[str, float] = {}
    for domain in resolved.domain_shares:
        groups = [group for group in ended.batch.groups.values() if group.example.domain == domain]
        for name, value in group_metrics(resolved, groups).items():
            found[f"domain/{domain}/{name}"] = value
    return found


def group_metrics(resolved: ResolvedGraph, groups: Sequence[Group]) -> dict[str, float]:
    """The metrics of some of a step's rows."""
    found: dict[str, float] = {"rows": len(groups)}
    if not groups:
        return found
    for name, value in resolved.graph.logs.items():
        found[name] = mean_of_known(SampleSet.whole(groups, value.per_row).entries(value))
    if resolved.samplers:
        sampler = resolved.samplers[0]
        samples = SampleSet.whole(groups, sampler.generation.samples_per_prompt)
        domains = {group.example.domain for group in groups}
        has_episodes = any(sampler.generation.of_domain(domain).has_episodes for domain in domains)
        found |= sample_metrics(samples.entries(sampler.output("summary")), has_episodes)
        found |= _reward_metrics(resolved, samples)
    return found


def sample_metrics(summaries: Sequence[TrajectorySummary], has_episodes: bool) -> dict[str, float]:
    """The lengths of some samples, and what their episodes did."""
    lengths = [summary.sampled_tokens for summary in summaries]
    found = {
        "response_tokens": mean_of_known(lengths),
        "max_response_tokens": max(lengths),
        "truncation_rate": mean_of_known(summary.truncated for summary in summaries),
    }
    if has_episodes:
        for name, plain in _EPISODE_COUNTS.items():
            found[name] = mean_of_known(getattr(summary.episode, name, plain) for summary in summaries)
    return found


def _reward_metrics(resolved: ResolvedGraph, samples: SampleSet) -> dict[str, float]:
    logged = resolved.graph.logged_reward
    if not logged:
        return {}
    accounts = samples.entries(logged.account)
    found: dict[str, float] = {"reward_failures": sum(bool(account.failures) for account in accounts)}
    rows = [row for row, _ in samples.ids] if logged.account.per_row > 1 else None
    names = dict.fromkeys(name for account in accounts for name in account.scores)
    if len(names) > 1:
        for name in names:
            found[f"reward/{name}"] = mean_of_known(values_of_reward(accounts, name, rows))
    for name, mean in logged_accuracies(accounts, resolved.evaluation.pass_on).items():
        found[f"reward/{name}"] = mean
    return found
