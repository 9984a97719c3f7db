"""Keeps the copies of TRL's environments, which rewards read, out of checkpoints.

A copy is a pickle, and loading one runs whatever its writer chose. So none is stored, and any that an older
checkpoint holds is thrown away unread. An episode that has ended is played again from its tokens to get a new one.
"""

import uuid
from collections.abc import Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ..engines.messages import EpisodeState, SamplingParams
from ..episodes.process_pool import LOAD_SECONDS
from ..episodes.summary import EpisodeSummary
from ..experiment.setup import ExperimentSetup
from ..graph.columns import Columns
from ..graph.nodes import GenerateNode, SampleId
from ..worker.calls import sample_keys
from .episode_runners import EpisodeRunners


def without_copies(table: pa.Table) -> pa.Table:
    """A table of a generate call's outputs, with an empty copy for each sample."""
    for index, name in enumerate(table.column_names):
        if name.endswith(".environment"):
            table = table.set_column(index, name, pa.array([b""] * len(table), pa.binary()))
    return table


@dataclass(frozen=True)
class EpisodeReplayer:
    setup: ExperimentSetup
    runners: EpisodeRunners
    stream: str
    samplings: Mapping[str, SamplingParams]

    def restore_copies(
        self, node: GenerateNode, columns: Columns, places: Mapping[int, int]
    ) -> list[SampleId]:
        """Puts a copy into `columns` for each ended episode. `places` has each row's place in the stream.

        Returns the samples that have none, since their episodes took another course this time.
        """
        spec = self.setup.episode_specs.get(node.name)
        if not (columns and spec and spec.interface.environment == "trl" and spec.has_reward_functions):
            return []
        summaries: dict[SampleId, EpisodeSummary] = {}
        for id, text in columns[node.output("episode").key].items():
            if text:
                summaries[id] = EpisodeSummary.from_json(text)
        scored = [id for id, summary in summaries.items() if not summary.failure]
        states = self._replay(node, columns, {id: places[id[0]] for id in scored})
        changed = []
        for id in scored:
            state = states.get(id)
            if state and _ended_alike(state, columns[node.output("tokens").key][id], summaries[id]):
                columns[node.output("environment").key][id] = state.environment
            else:
                changed.append(id)
        return changed

    def _replay(
        self, node: GenerateNode, columns: Columns, places: Mapping[SampleId, int]
    ) -> dict[SampleId, EpisodeState]:
        """The runners keep these episodes until they are cleared."""
        rows = sorted(set(places.values()))
        if not rows:
            return {}
        examples = dict(zip(rows, self.setup.examples_at(rows), strict=True))
        access = self.runners.access(
            node,
            self.samplings[node.name],
            name=uuid.uuid4().hex,
            stream=self.stream,
            position=0,
            rows=examples,
        )
        assert access
        given = node.generation
        keys = sample_keys(f"{self.stream}/{node.name}", rows, given.samples_per_prompt)
        row_keys = dict(zip(rows, keys.reshape(len(rows), -1).tolist(), strict=True))
        playing: dict[Future[EpisodeState], SampleId] = {}
        for id, place in places.items():
            drawn = columns[node.output("response").key][id]
            seen = columns[node.output("tokens").key][id]
            playing[access.source.advance(place, row_keys[place][id[1]], drawn, seen, pause=True)] = id
        states = {}
        while playing:
            ended, _ = wait(playing, LOAD_SECONDS + given.max_turns * given.timeout, FIRST_COMPLETED)
            if not ended:
                break
            for answer in ended:
                states[playing.pop(answer)] = answer.result()
        return states


def _ended_alike(state: EpisodeState, tokens: np.ndarray, saved: EpisodeSummary) -> bool:
    if state.room or not np.array_equal(state.tokens, tokens):
        return False
    summary = EpisodeSummary.from_json(state.summary)
    return not summary.failure and summary.reward == saved.reward
