"""Stops a run whose rewards or episodes fail too often.

It judges all of a round's samples together, before the step trains. So however a plan cuts them into chunks, the
same steps go on.
"""

import logging
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass

from ..buffer.groups import Group, SampleSet
from ..errors import StepError
from ..experiment.prepared_graph import PreparedGraph
from ..graph.nodes import GenerateNode, MapNode, Node, SampleId, TrainNode
from ..graph.trajectory import EpisodeOutcome
from ..rewards.replies import ScoreFailure
from ..rewards.scoring import MAX_FAILURE_RATE
from ..util.redaction import redact
from ..worker.object_store import load_entries

log = logging.getLogger(__name__)

_ENOUGH_ROWS = 4  # fewer say little, since one bad row fails its whole group
_HISTORY = 256  # samples before a step with fewer rows, which are judged with it


class FailureWatch:
    """Judges the failures in the steps of training."""

    def __init__(self, prepared: PreparedGraph) -> None:
        self._prepared = prepared
        self._graph = prepared.resolved.graph
        self.announced: set[str] = set()  # the nodes whose first failure has been shown
        self._recent: defaultdict[str, deque[bool]] = defaultdict(lambda: deque(maxlen=_HISTORY))

    def check_node(self, node: Node, groups: Sequence[Group]) -> None:
        """Judges a node's outputs of a whole round, on those groups. Raises StepError if too many are failures."""
        graph = self._graph
        if not groups:
            return
        if isinstance(node, MapNode) and node.name in graph.reward_functions:
            samples = SampleSet.whole(groups, node.outputs[1].per_row)
            given = graph.reward_functions[node.name].max_failure_rate
            max_rate = MAX_FAILURE_RATE if given is None else given
            self._check_rate(node, samples, samples.entries(node.outputs[1]), max_rate)
        elif isinstance(node, GenerateNode) and node.generation.has_episodes:
            samples = SampleSet.whole(groups, node.generation.samples_per_prompt)
            episodes = [summary.episode for summary in samples.entries(node.output("summary"))]
            self._refuse_unrewarded(node, episodes)
            outcomes = [episode.failure for episode in episodes]
            self._check_rate(node, samples, outcomes, node.generation.max_failure_rate)

    def _check_rate(
        self,
        node: Node,
        samples: SampleSet,
        outcomes: Sequence[ScoreFailure | None],
        max_rate: float,
    ) -> None:
        failures = {id: failure for id, failure in zip(samples.ids, outcomes, strict=True) if failure}
        recent = self._recent[node.name]
        too_many = len(failures) > max_rate * len(outcomes)
        if len(samples.groups) < _ENOUGH_ROWS:
            too_many &= len(failures) + sum(recent) > max_rate * (len(outcomes) + len(recent))
        recent.extend(id in failures for id in samples.ids)
        if not failures:
            return
        first_id = min(failures)
        first = self._describe_failure(node, samples, first_id, failures[first_id])
        if too_many:
            raise _too_many_error(node, len(failures), len(outcomes), max_rate, first)
        self._announce_failures(node, len(failures), len(outcomes), first)

    def _announce_failures(self, node: Node, failures: int, samples: int, first: str) -> None:
        if node.name not in self.announced:
            self.announced.add(node.name)
            log.warning(
                "%s. A sample that is at fault ranks last, and one that met an outage has no reward. From now on, "
                "see reward_failures in the metrics, and failure_reason in the samples.\n%s",
                _describe_count(node, failures, samples),
                first,
            )

    def _describe_failure(self, node: Node, samples: SampleSet, id: SampleId, failure: ScoreFailure) -> str:
        row, number = id
        group = samples.groups[row]
        example = group.example
        where = f"For row {example.row} ({example.where})"
        if isinstance(node, GenerateNode):
            return redact(f"{where}: {failure.reason}")
        sampler = self._graph.sampler_of(node.inputs[0])
        key = sampler.output("response").key
        (response,) = load_entries([group.values[key][number]], key)
        (text,) = self._prepared.decoders[sampler.name].texts([example], [response])
        return redact(f"{where} and the response {text!r:.200}:\n{failure.reason}")

    def _refuse_unrewarded(self, node: GenerateNode, episodes: Sequence[EpisodeOutcome]) -> None:
        """Stops the first step if no episode has a reward, and training has nothing to learn from but those."""
        graph = self._graph
        if self._recent[node.name] or node.name in graph.scored_samplers or "reward" not in graph.logs:
            return
        trains = [each.name for each in graph.nodes.values() if isinstance(each, TrainNode)]
        if not any(graph.logs["reward"].node in graph.ancestors(name) for name in trains):
            return
        if all(episode.reward is None and not episode.failure for episode in episodes):
            raise StepError(
                f"The {node.generation.reward_source} gave no episode a reward, and the job has no `rewards`."
            )


@dataclass
class _SetTally:
    """The failures of one node, counted over an evaluation's batches."""

    node: Node
    max_rate: float
    samples: int = 0
    failures: int = 0
    outages: int = 0
    first: str = ""  # the description of its first outage, or else of its first failure


class EvaluationFailures(FailureWatch):
    """Judges one held-out set as a whole. A sample that is at fault only counts as wrong, unless all are."""

    def __init__(self, prepared: PreparedGraph, announced: set[str]) -> None:
        """`announced` is that of training's watch."""
        super().__init__(prepared)
        self.announced = announced
        self._tallies: dict[str, _SetTally] = {}

    def check_set(self) -> None:
        """Judges the set after its last batch. Raises StepError if its metrics would say little."""
        for tally in self._tallies.values():
            all_failed = tally.failures == tally.samples and tally.max_rate < 1
            if all_failed or tally.outages > tally.max_rate * tally.samples:
                raise _too_many_error(tally.node, tally.failures, tally.samples, tally.max_rate, tally.first)
            if tally.failures:
                self._announce_failures(tally.node, tally.failures, tally.samples, tally.first)

    def _check_rate(
        self,
        node: Node,
        samples: SampleSet,
        outcomes: Sequence[ScoreFailure | None],
        max_rate: float,
    ) -> None:
        tally = self._tallies.setdefault(node.name, _SetTally(node, max_rate))
        tally.samples += len(outcomes)
        for id, failure in zip(samples.ids, outcomes, strict=True):
            if failure is None:
                continue
            if not tally.failures or (failure.outage and not tally.outages):
                tally.first = self._describe_failure(node, samples, id, failure)
            tally.failures += 1
            tally.outages += failure.outage

    def _refuse_unrewarded(self, node: GenerateNode, episodes: Sequence[EpisodeOutcome]) -> None:
        """Its first batch need not have a reward."""


def _describe_count(node: Node, failures: int, samples: int) -> str:
    if isinstance(node, GenerateNode):
        return f"{failures} of {samples} episodes failed"
    return f"Reward {node.name} failed on {failures} of {samples} samples"


def _too_many_error(node: Node, failures: int, samples: int, max_rate: float, first: str) -> StepError:
    limit = "the generation.max_failure_rate" if isinstance(node, GenerateNode) else "its max_failure_rate"
    return StepError(
        f"{_describe_count(node, failures, samples)}, more than {limit} of {max_rate:g}.\n{first}"
    )
