"""A step's samples as a table, which helpers build and write while the next step runs."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import pyarrow as pa
import ray

from ..buffer.groups import SampleSet
from ..graph.definition import GraphDefinition
from ..graph.nodes import GenerateNode, TrainNode, Value
from ..worker.sample_table import TableRequest, write_parquet
from .helpers import HelperPool
from .record import EndedStep


class StepSamples:
    """Nothing is built before it is asked for, and nothing twice. Until then it keeps the step's tokens stored."""

    def __init__(
        self,
        graph: GraphDefinition,
        sampler: GenerateNode,
        ended: EndedStep,
        step: int,
        helpers: HelperPool,
        held_out: bool = False,
    ) -> None:
        self._helpers = helpers
        pieces = helpers.split_samples(ended.samples_of(sampler))
        masked = None if held_out else _find_masked(graph, sampler)
        self._requests: list[TableRequest] = []
        for piece in pieces:
            request = _table_request(graph, sampler, step, piece, masked)
            self._requests.append(
                replace(
                    request,
                    has_images=helpers.has_images,
                    has_cut_prompts=helpers.has_cut_prompts,
                    sequence_limit=helpers.sequence_limit,
                )
            )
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


def _find_masked(graph: GraphDefinition, sampler: GenerateNode) -> Value | None:
    """What is true for the samples that the training of their own model leaves out."""
    train = graph.nodes.get(f"{sampler.role}_train")
    if isinstance(train, TrainNode) and train.sequences.sampler == sampler.name:
        return train.masked
    return None


def _table_request(
    graph: GraphDefinition, sampler: GenerateNode, step: int, samples: SampleSet, masked: Value | None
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
    kept = {name: each for name, each in graph.kept.items() if samples.has(each.value)}
    values = [*outputs.values(), *filter(None, [text, reward, account, masked])]
    values += [each.value for each in kept.values()]
    return TableRequest(
        step=step,
        sampler=sampler.name,
        ids=samples.ids,
        max_new_tokens={domain: each.max_new_tokens for domain, each in sampler.generation.by_domain.items()},
        examples=samples.examples,
        weight_versions={row: group.weight_versions[sampler.name] for row, group in samples.groups.items()},
        outputs=outputs,
        text=text,
        reward=reward,
        account=account,
        reward_names=[part.name for part in graph.reward_parts if part.scores],
        kept=kept,
        masked=masked,
        columns=samples.columns(values),
    )
