"""The lengths that a step is planned for, and how those of several domains add up."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from planner.dataflow.graph import CallWorkload, EpisodeShape, ImageLoad, Quantiles
from planner.dataflow.lengths import mixed_quantiles, response_lengths, with_quantiles

from ..settings import Generation

_ONE_TURN = EpisodeShape(turns=1, sampled_share=1)


@dataclass(frozen=True)
class TokenLengths:
    """Tokens per sequence: means, and the most."""

    prompt: float
    max_prompt: int
    response: float | None  # None where only `max_new_tokens` bounds it
    max_response: int | None
    common: int  # with which all prompts start
    quantiles: Quantiles = ()  # of responses, in place of their mean
    correlation: float = 0.0  # of their lengths within a group
    episodes: EpisodeShape | None = None  # with it, the lengths of responses count observations too
    domains: Mapping[str, "DomainLengths"] = field(default_factory=dict)  # of which it is the mixture
    images: ImageLoad | None = None  # in the prompts

    def of_domains(self, names: Collection[str] | None) -> tuple[float, "TokenLengths"]:
        """The share of a step's rows that those domains have, and their lengths. None stands for all."""
        chosen = {name: each for name, each in self.domains.items() if names is None or name in names}
        if len(chosen) == len(self.domains):
            return 1.0, self
        if not chosen:
            return 0.0, self
        return sum(each.share for each in chosen.values()), mixed_lengths(chosen)


class DomainLengths(NamedTuple):
    share: float  # of a step's rows
    lengths: TokenLengths  # with a `max_response`

    @property
    def responses(self) -> CallWorkload:
        lengths = self.lengths
        longest = lengths.max_response or 1
        work = CallWorkload(
            response_tokens=min(longest, lengths.response or longest),
            max_response_tokens=longest,
            correlation=lengths.correlation,
        )
        return with_quantiles(work, lengths.quantiles, lengths.correlation) if lengths.quantiles else work


def longest_response(given: Generation, lengths: TokenLengths, positions: int) -> int:
    """The most tokens after a prompt, in one domain."""
    if not (given.has_episodes and lengths.episodes):
        longest = max(given.max_new_tokens, lengths.max_response or 0)
        if given.max_total_tokens:
            return max(1, min(longest, given.max_total_tokens - int(lengths.prompt)))
        return longest
    positions = min(filter(None, [positions, given.max_total_tokens]), default=0)
    # An agent may begin a fresh context.
    if positions and not given.agent:
        return max(1, min(given.episode_tokens, positions - int(lengths.prompt)))
    return given.episode_tokens


def mixed_lengths(domains: Mapping[str, DomainLengths]) -> TokenLengths:
    """A group is of one domain. So the more their lengths differ, the more those within a group are correlated."""
    parts = list(domains.values())
    if len(parts) == 1:
        return replace(parts[0].lengths, domains=domains)
    shares = np.array([part.share for part in parts])
    shares /= shares.sum()
    spreads = [response_lengths(part.responses) for part in parts]
    means = np.array([spread.mean for spread in spreads])
    quantiles, correlation = mixed_quantiles(spreads, shares)
    return TokenLengths(
        prompt=float(shares @ [part.lengths.prompt for part in parts]),
        max_prompt=max(part.lengths.max_prompt for part in parts),
        response=float(shares @ means),
        max_response=max(part.lengths.max_response or 1 for part in parts),
        common=0,
        quantiles=quantiles,
        correlation=correlation,
        episodes=_mixed_episodes([part.lengths.episodes for part in parts], shares, means),
        domains=domains,
        images=_mixed_images([part.lengths.images for part in parts], shares),
    )


def _mixed_images(loads: Sequence[ImageLoad | None], shares: np.ndarray) -> ImageLoad | None:
    present = [(share * load.per_row, load) for share, load in zip(shares, loads, strict=True) if load]
    if not present:
        return None
    per_row = float(sum(count for count, _ in present))
    tokens = float(sum(count * load.tokens for count, load in present)) / per_row
    return ImageLoad(per_row, tokens, max(load.max_tokens for _, load in present))


def _mixed_episodes(
    shapes: Sequence[EpisodeShape | None], shares: np.ndarray, mean_tokens: np.ndarray
) -> EpisodeShape | None:
    if not any(shapes):
        return None
    episodes = [shape or _ONE_TURN for shape in shapes]
    waits = shares * [each.mean_wait_seconds for each in episodes]
    tokens = shares * mean_tokens
    # Each domain has a limit of its own, so the one that queues longest stands for all.
    queued = max(wait / (each.concurrency or np.inf) for wait, each in zip(waits, episodes, strict=True))
    return EpisodeShape(
        turns=float(shares @ [each.turns for each in episodes]),
        sampled_share=float(tokens @ [each.sampled_share for each in episodes] / tokens.sum()),
        mean_wait_seconds=float(waits.sum()),
        longest_wait_seconds=max(each.longest_wait_seconds for each in episodes),
        concurrency=max(1, round(waits.sum() / queued)) if queued else None,
        max_paused=max(each.max_paused for each in episodes),
    )
