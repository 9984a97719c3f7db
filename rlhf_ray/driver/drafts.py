"""Samples between two rounds of generation, finished or not."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import pyarrow as pa

from ..graph.columns import Columns, merge_columns, to_table
from ..graph.nodes import GenerateNode, SampleId


@dataclass(frozen=True)
class Drafts:
    """A generate call's outputs so far. A sample that has not begun has none."""

    node: GenerateNode
    columns: Columns = field(default_factory=dict)

    def merged(self, newer: Columns) -> "Drafts":
        return Drafts(self.node, merge_columns([self.columns, newer]))

    def column(self, name: str) -> dict:
        return self.columns.get(self.node.output(name).key, {})

    def unfinished(self, rows: Iterable[int]) -> list[SampleId]:
        finished, samples = self.column("finished"), range(self.node.generation.samples_per_prompt)
        return [(row, sample) for row in rows for sample in samples if not finished.get((row, sample))]

    def complete(self, rows: Iterable[int]) -> list[int]:
        return [row for row in rows if not self.unfinished([row])]

    def of_rows(self, numbers: Mapping[int, int]) -> Columns:
        """Those of some rows, each under a new number."""
        return {
            key: {(numbers[row], sample): entry for (row, sample), entry in column.items() if row in numbers}
            for key, column in self.columns.items()
        }

    def inputs(self, prompts: Mapping, budgets: Mapping[SampleId, int], first_row: int = 0) -> list[pa.Table]:
        """What a round needs to go on with some samples. `prompts` is by row. It counts rows from `first_row`."""
        begun = [id for id in budgets if id in self.column("response")]
        parts: list[Columns] = [
            {self.node.prompts.key: {(row, 0): prompts[row] for row, _ in budgets}},
            {self.node.output("budget").key: dict(budgets)},
            {
                self.node.output(name).key: {id: column[id] for id in begun}
                for name in self.node.resumed
                if (column := self.column(name))
            },
        ]
        return [to_table(shifted(part, -first_row)) for part in parts if any(part.values())]


def shifted(columns: Columns, rows: int) -> Columns:
    return {
        key: {(row + rows, sample): entry for (row, sample), entry in column.items()}
        for key, column in columns.items()
    }
