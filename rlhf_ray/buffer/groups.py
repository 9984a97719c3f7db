"""A group as the driver holds it, and a set of its samples that one task works on.

A group holds metadata alone. Each array or text in it is a `Stored`, which says where in the object store it lies.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..data import Example
from ..graph.columns import Columns
from ..graph.nodes import BATCH, GenerateNode, SampleId, Value
from ..graph.trajectory import TrajectorySummary

Entries = dict[int, Any]  # by a sample's number in its group


@dataclass
class Group:
    """The samples of one row, from the step in which it begins until it is trained."""

    row: int  # its place in the stream
    example: Example
    began: int  # the step
    weight_versions: dict[str, int] = field(default_factory=dict)  # by generate call, of its oldest token
    # By generate call, then by number: the fields of each trajectory that has begun, by their values' keys.
    trajectories: dict[str, dict[int, dict[str, Any]]] = field(default_factory=dict)
    judged: int | None = None  # the step in which dynamic sampling compared its rewards
    compared: list[float] = field(default_factory=list)  # those rewards
    values: dict[str, Entries] = field(default_factory=dict)  # by key: what later tasks may read
    taken: dict[str, set[int]] = field(default_factory=dict)  # by node, the samples that it has been given
    first_chunk: int = 0  # the earliest that may take it
    features: dict[str, list] = field(default_factory=dict)  # by frozen tower, of each of its row's images

    def __post_init__(self) -> None:
        sequences = self.example.sequences
        self.values[f"{BATCH}.row"] = {0: self.example.row}
        self.values[f"{BATCH}.tokens"] = {number: each.ids for number, each in enumerate(sequences)}
        self.values[f"{BATCH}.trained"] = {number: each.mask for number, each in enumerate(sequences)}

    def summary(self, sampler: GenerateNode, number: int) -> TrajectorySummary | None:
        """None if that sample has not begun."""
        fields = self.trajectories.get(sampler.name, {}).get(number)
        return None if fields is None else fields[sampler.output("summary").key]

    def unfinished(self, sampler: GenerateNode) -> list[int]:
        key = sampler.output("summary").key
        begun = self.trajectories.get(sampler.name, {})
        numbers = range(sampler.generation.samples_per_prompt)
        return [number for number in numbers if number not in begun or not begun[number][key].finished]

    def publish(self, sampler: GenerateNode, numbers: Iterable[int]) -> None:
        """Lets later tasks read those finished samples."""
        for number in numbers:
            for key, entry in self.trajectories[sampler.name][number].items():
                self.values.setdefault(key, {})[number] = entry

    def has(self, value: Value, number: int) -> bool:
        return (number if value.per_row > 1 else 0) in self.values.get(value.key, ())

    def snapshot(self) -> "Group":
        """A copy that later rounds leave alone."""
        return replace(
            self,
            weight_versions=dict(self.weight_versions),
            trajectories={call: dict(samples) for call, samples in self.trajectories.items()},
            values={key: dict(entries) for key, entries in self.values.items()},
            taken={node: set(numbers) for node, numbers in self.taken.items()},
        )


@dataclass(frozen=True)
class SampleSet:
    """Some samples of some groups, in the order of their ids."""

    groups: Mapping[int, Group]  # by row
    ids: list[SampleId]

    @classmethod
    def whole(cls, groups: Iterable[Group], per_row: int) -> "SampleSet":
        by_row = {group.row: group for group in groups}
        return cls(by_row, [(row, number) for row in sorted(by_row) for number in range(per_row)])

    def __len__(self) -> int:
        return len(self.ids)

    def by_domain(self) -> dict[str, "SampleSet"]:
        rows: dict[str, list[int]] = {}
        for row, group in self.groups.items():
            rows.setdefault(group.example.domain, []).append(row)
        return {domain: self.of_rows(own) for domain, own in rows.items()}

    @property
    def examples(self) -> dict[int, Example]:
        return {row: group.example for row, group in self.groups.items()}

    def of_rows(self, rows: Iterable[int]) -> "SampleSet":
        groups = {row: self.groups[row] for row in rows}
        return SampleSet(groups, [id for id in self.ids if id[0] in groups])

    def has(self, value: Value) -> bool:
        return all(self.groups[row].has(value, number) for row, number in self.ids)

    def entries(self, value: Value) -> list:
        """One for each sample. A value with one entry for a row gives that to each of its samples."""
        key = value.key
        entries = []
        for row, number in self.ids:
            own = self.groups[row].values[key]
            entries.append(own[number if value.per_row > 1 or number in own else 0])
        return entries

    def columns(self, values: Iterable[Value]) -> Columns:
        """As `entries`, by key and id."""
        return {value.key: dict(zip(self.ids, self.entries(value), strict=True)) for value in values}

    def write(self, columns: Columns) -> None:
        for key, column in columns.items():
            for (row, number), entry in column.items():
                self.groups[row].values.setdefault(key, {})[number] = entry
