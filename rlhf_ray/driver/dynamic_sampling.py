"""Dynamic sampling: a step trains the first rows of the stream whose rewards are not all equal.

The next step starts at the row after the last of them. What was drawn beyond that row is thrown away, so no row is
skipped, and how many rows a round draws changes nothing but the time.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import ray

from planner.dataflow.oversampling import rows_to_draw

from ..errors import StepError
from ..experiment.setup import ExperimentSetup
from ..graph.columns import Columns, from_tables, mean_of_known, to_table
from ..graph.nodes import BATCH, GROUP_FILTER, GenerateNode, MapNode
from .record import FETCH_SECONDS, StepRecord, combined_metric

log = logging.getLogger(__name__)


@dataclass
class _Rounds:
    """Of one step, so far."""

    start: int
    examined: int = 0  # rows
    positions: list[int] = field(default_factory=list)  # of those that are kept
    columns: Columns = field(default_factory=dict)
    rewards: list[float] = field(default_factory=list)  # of all that were examined
    metrics: list[tuple[int, dict[str, dict[str, float]]]] = field(default_factory=list)  # rows, and by map


class GroupFilter:
    def __init__(self, setup: ExperimentSetup) -> None:
        self._setup, graph = setup, setup.resolved.graph
        self._most = graph.max_sampling_batches * setup.batch_size
        self._nodes = [graph.nodes[name] for name in sorted(graph.ancestors(GROUP_FILTER) - {BATCH})]
        self._reward = graph.nodes[GROUP_FILTER].inputs[0]
        self._rounds: _Rounds | None = None
        self._warned = False

    def draw(self, record: StepRecord, states: Mapping[str, dict[str, Any]]) -> None:
        """Gives the record the rows of its next round."""
        if self._rounds is None or not self._rounds.examined:
            self._rounds = _Rounds(states[BATCH]["position"])
        rounds, size = self._rounds, self._setup.batch_size
        share = states.get(GROUP_FILTER, {}).get("_kept_share", 1.0)
        if rounds.examined:
            share = (len(rounds.positions) + share) / (rounds.examined + 1)
        count = min(rows_to_draw(size - len(rounds.positions), share, size), self._most - rounds.examined)
        first = rounds.start + rounds.examined
        record.forget_samples()
        record.fill(first, self._setup.examples_at(range(first, first + count)))

    def keep(self, record: StepRecord, step: int, states: dict[str, dict[str, Any]]) -> bool:
        """Takes a round's groups. Once there are enough, the record has them alone, and this returns True."""
        rounds, by_row = self._rounds, defaultdict(list)
        assert rounds
        for (row, _), reward in record.column(self._reward.key).items():
            by_row[row].append(math.nan if reward is None else reward)
        numbers: dict[int, int] = {}
        for row in sorted(by_row):
            if len(rounds.positions) < self._setup.batch_size:
                rounds.examined += 1
                rounds.rewards += by_row[row]
                if len({np.float32(reward) for reward in by_row[row] if math.isfinite(reward)}) > 1:
                    numbers[row] = len(rounds.positions)
                    rounds.positions.append(record.position + row)
        for key, column in self._outputs(record).items():
            kept = {
                (numbers[row], sample): entry for (row, sample), entry in column.items() if row in numbers
            }
            rounds.columns.setdefault(key, {}).update(kept)
        maps = (node.name for node in self._nodes if isinstance(node, MapNode))
        rounds.metrics.append((len(by_row), {name: record.metrics.get(name, {}) for name in maps}))
        if len(rounds.positions) < self._setup.batch_size and rounds.examined < self._most:
            return False
        self._rounds = None
        self._finish(rounds, record, step)
        states.update({name: record.states[name] for name in (BATCH, GROUP_FILTER)})
        return True

    def refill(self, record: StepRecord, start: int, positions: list[int]) -> None:
        """With the rows that were picked, and no samples yet."""
        record.forget_samples()
        record.fill(start, self._setup.examples_at(positions))
        record.positions = positions

    def forget(self) -> None:
        """When the run goes back to a checkpoint."""
        self._rounds = None

    def _outputs(self, record: StepRecord) -> Columns:
        keys = [value.key for node in self._nodes for value in node.outputs]
        refs = list(dict.fromkeys(ref for key in keys for ref in record.tables.get(key, ())))
        stored = from_tables(ray.get(refs, timeout=FETCH_SECONDS), keys)
        return stored | {key: record.columns[key] for key in keys if key in record.columns}

    def _finish(self, rounds: _Rounds, record: StepRecord, step: int) -> None:
        kept, mean = len(rounds.positions), mean_of_known(rounds.rewards)
        if not kept:
            raise StepError(
                f"Dynamic sampling found nothing to train in step {step}: in each of {rounds.examined} groups all "
                f"rewards are equal, and their mean is {mean:.3g}. The rows are too easy or too hard, or the reward "
                "does not tell responses apart. Try it with `rlhf-ray check --response`, or raise "
                "generation.samples_per_prompt or algorithm.max_sampling_batches."
            )
        if kept < self._setup.batch_size and not self._warned:
            self._warned = True
            log.warning(
                "Step %d trains %d rows, since all others of %d are tied. See algorithm.max_sampling_batches.",
                step,
                kept,
                rounds.examined,
            )
        self.refill(record, rounds.start, rounds.positions)
        record.columns.update(rounds.columns)
        for node in self._nodes:
            if isinstance(node, GenerateNode):  # as one table, which a checkpoint may need
                own = {
                    value.key: rounds.columns[value.key]
                    for value in node.outputs
                    if value.key in rounds.columns
                }
                table = ray.put(to_table(own))
                record.tables.update({key: [table] for key in own})
            elif isinstance(node, MapNode):
                each = [(rows, by_map[node.name]) for rows, by_map in rounds.metrics]
                record.metrics[node.name] = {
                    name: combined_metric(
                        [found[name] for _, found in each if name in found],
                        [rows for rows, found in each if name in found],
                    )
                    for name in dict.fromkeys(name for _, found in each for name in found)
                }
        record.states[BATCH] = {"position": rounds.start + rounds.examined}
        record.states[GROUP_FILTER] = {"_kept_share": kept / rounds.examined}
        record.metrics[GROUP_FILTER] = {
            "drawn_rows": rounds.examined,
            "drawn_reward": mean,
            "tied_groups": 1 - kept / rounds.examined,
        }
