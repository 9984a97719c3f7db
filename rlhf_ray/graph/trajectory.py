"""A sample as a generate call leaves it, finished or not.

Each field is a column of that call's outputs, and of a checkpoint. A new per-token value is one more field here, and
one more line where `worker/generation.py` builds a trajectory.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np

from ..data.example import MaskedTokens
from ..episodes.summary import EpisodeSummary
from ..rewards.replies import ScoreFailure
from .columns import Columns
from .nodes import SampleId


class EpisodeOutcome(NamedTuple):
    """The numbers of an `EpisodeSummary`, without its texts."""

    turns: int
    tool_calls: int
    tool_errors: int
    observations_cut: int
    wait_seconds: float
    reward: float | None
    failure: ScoreFailure | None
    turn_tokens: tuple[int, ...] = ()
    turn_rewards: tuple[float | None, ...] = ()
    metrics: Mapping[str, float] = {}
    group_state: str = ""  # only if its environment scores whole groups
    rubric_error: str = ""

    @classmethod
    def of(cls, episode: EpisodeSummary) -> "EpisodeOutcome":
        return cls(
            turns=len(episode.texts),
            tool_calls=episode.tool_calls,
            tool_errors=episode.tool_errors,
            observations_cut=episode.observations_cut,
            wait_seconds=episode.wait_seconds,
            reward=episode.reward,
            failure=episode.score_failure,
            turn_tokens=tuple(episode.turn_tokens),
            turn_rewards=tuple(episode.turn_rewards),
            metrics=episode.metrics,
            group_state=episode.group_state,
            rubric_error=episode.rubric_error,
        )


class TrajectorySummary(NamedTuple):
    """All that the driver knows of a sample."""

    finished: bool
    truncated: bool
    sampled_tokens: int
    tokens_after_prompt: int  # with an episode's observations
    tokens: int
    episode: EpisodeOutcome | None = None  # once it has ended


@dataclass(frozen=True)
class Trajectory:
    """Its id is its row's place in the stream and its number in the group. Any engine can go on with it."""

    tokens: np.ndarray  # int32 [length]: the prompt, and all that follows
    trained: np.ndarray  # bool [length], True where a token was sampled
    response: np.ndarray  # int32 [sampled]
    logprobs: np.ndarray  # float32 [sampled], as the sampler gave them
    truncated: bool  # it was cut at a limit
    finished: bool = True
    kept: np.ndarray | None = None  # int32 [sampled]: the size of the support under top-k or top-p
    routes: np.ndarray | None = None  # int16 [sampled x expert layers x active experts]
    starts: np.ndarray | None = None  # int32: the positions at which an agent began a fresh context
    episode: str | None = None  # an EpisodeSummary as JSON; empty until it has ended
    environment: bytes | None = None  # a pickled copy, for rewards that ask for one
    images: np.ndarray | None = None  # packed: those that an episode has brought, with their features

    def summarize(self) -> TrajectorySummary:
        return TrajectorySummary(
            finished=self.finished,
            truncated=self.truncated,
            sampled_tokens=len(self.response),
            tokens_after_prompt=len(self.tokens) - MaskedTokens(self.tokens, self.trained).prompt_length,
            tokens=len(self.tokens),
            episode=self._episode_outcome(),
        )

    def _episode_outcome(self) -> EpisodeOutcome | None:
        if not self.episode:
            return None
        episode = EpisodeSummary.from_json(self.episode)
        if episode.texts and not episode.turn_tokens:
            # Up to version 0.3 a checkpoint had no lengths of turns. Each run of sampled tokens stands for one.
            edges = np.flatnonzero(np.diff(self.trained, prepend=False, append=False))
            episode.turn_tokens = (edges[1::2] - edges[::2]).tolist()
            episode.turn_rewards = [None] * len(episode.turn_tokens)
        return EpisodeOutcome.of(episode)


FIELDS = tuple(field.name for field in fields(Trajectory))
RESUMED_FIELDS = ("tokens", "response", "logprobs", "kept", "routes")  # that a round needs to go on with one


def trajectory_columns(call: str, trajectories: Mapping[SampleId, Trajectory]) -> Columns:
    """The outputs of that generate call: each field that is set, and the summary."""
    columns: Columns = {}
    for id, trajectory in trajectories.items():
        entries = vars(trajectory) | {"summary": trajectory.summarize()}
        for name, entry in entries.items():
            if entry is not None:
                columns.setdefault(f"{call}.{name}", {})[id] = entry
    return columns


def read_trajectories(call: str, columns: Columns) -> dict[SampleId, Trajectory]:
    present = {name: columns[f"{call}.{name}"] for name in FIELDS if f"{call}.{name}" in columns}
    trajectories = {}
    for id in present.get("tokens", {}):
        trajectories[id] = Trajectory(**{name: column[id] for name, column in present.items()})
    return trajectories
