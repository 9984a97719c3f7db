"""The planner's view of episodes, from a job's `workload` and what an earlier run has shown."""

from dataclasses import replace

from planner.dataflow.graph import CallWorkload, EpisodeShape
from planner.dataflow.lengths import MEASURED_SHARES, response_lengths, with_quantiles
from planner.dataflow.waits import episode_waits

from ..settings import Generation, WorkloadSettings
from .dataflow import TokenLengths

ASSUMED_TURNS, ASSUMED_OBSERVATION_TOKENS = 4, 128


def with_episodes(
    lengths: TokenLengths,
    generation: Generation,
    given: WorkloadSettings,
    rows: int,
    measured: tuple[float, float] | None,
) -> TokenLengths:
    """`lengths` are those of the sampled tokens, or of whole responses if their turns were `measured` with them."""
    most = generation.episode_tokens if measured else generation.max_new_tokens
    work = CallWorkload(response_tokens=min(lengths.response or most, most), max_response_tokens=most)
    spread = response_lengths(with_quantiles(work, lengths.quantiles, 0.0) if lengths.quantiles else work)
    mean = spread.mean
    turns: float = min(ASSUMED_TURNS, generation.max_turns)
    sampled, observation = mean, float(min(ASSUMED_OBSERVATION_TOKENS, generation.max_observation_tokens))
    if measured:
        turns, sampled = measured[0], mean * measured[1]
        observation = (mean - sampled) / max(1e-9, turns - 1)
    turns = given.turns or turns
    observation = observation if given.observation_tokens is None else given.observation_tokens
    total = sampled + (turns - 1) * observation
    seconds = (
        tuple(given.tool_seconds.items()) if isinstance(given.tool_seconds, dict) else given.tool_seconds
    )
    waits = episode_waits(seconds, turns, rows * generation.samples_per_prompt)
    return replace(
        lengths,
        response=total,
        quantiles=tuple((share, spread.quantile(share) * total / mean) for share in MEASURED_SHARES),
        episodes=EpisodeShape(
            turns, sampled / total, *waits, generation.concurrency, generation.max_paused_episodes
        ),
    )
