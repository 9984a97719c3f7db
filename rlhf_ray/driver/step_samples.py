"""A step's samples as a table, which helpers build and write while the next step runs."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import pyarrow as pa
import ray

from ..buffer.groups import SampleSet
from ..graph.definition import GraphDefinition
from ..graph.nodes import GenerateNode, Value
from ..worker.sample_table import TableRequest, write_parquet
from .helpers import HelperPool
from .record import EndedStep


class StepSamples:
    """Nothing is built before it is asked for, and nothing twice. Until then it keeps the step's tokens stored."""

    def __init__(
        self, graph: GraphDefinition, sampler: GenerateNode, ended: EndedStep, step: int, helpers: HelperPool
    ) -> None:
        self._helpers = helpers
        pieces = helpers.split_samples(ended.samples_of(sampler))
        requests = (_table_request(graph, sampler, ended, step, piece) for piece in pieces)
        self._requests = [replace(request, has_images=helpers.has_images) for request in requests]
        self._table: pa.Table | None = None
        self.is_written = False

    def fetch_table(self) -> pa.Table:
        if self._table is None:
            self._table = pa.concat_tables(map(self._helpers.fetch_table, self._parts))
            self._parts = [self._table]
        return self._table

    def start_writing(self, file: Path) -> Callable[[], None]:
        """As Parquet. Returns what waits for that, and raises its error."""
        self.is_written = True
        return self._helpers.start_call_here(write_parquet, file, self._parts)

    @cached_property
    def _parts(self) -> list[pa.Table | ray.ObjectRef]:
        parts = self._helpers.start_tables(self._requests)
        self._requests = []
        return parts


def _table_request(
    graph: GraphDefinition, sampler: GenerateNode, ended: EndedStep, step: int, samples: SampleSet
) -> TableRequest:
    def if_computed(value: Value | None) -> Value | None:
        return value if value and samples.has(value) else None

    names = ["response", "truncated"]
    if sampler.generation.has_episodes:
        names += ["tokens", "trained", "episode", "images"]
    if sampler.generation.reward_source:
        names.append("starts")
    outputs = {name: sampler.output(name) for name in names}
    text = if_computed(graph.texts.get(sampler.name))
    reward = if_computed(graph.logs.get("reward"))
    account = if_computed(graph.logged_reward.account if graph.logged_reward else None)
    kept = {name: value for name, value in graph.kept.items() if if_computed(value)}
    values = [*outputs.values(), *kept.values(), *filter(None, [text, reward, account])]
    return TableRequest(
        step=step,
        sampler=sampler.name,
        ids=samples.ids,
        examples=samples.examples,
        weight_versions={row: group.weight_versions[sampler.name] for row, group in samples.groups.items()},
        outputs=outputs,
        text=text,
        reward=reward,
        account=account,
        reward_names=[part.name for part in graph.reward_parts if part.scores],
        kept=kept,
        columns=samples.columns(values),
    )
