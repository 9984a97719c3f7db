"""Metrics as sums and counts, so that the parts of a step add up to the same figure however it was cut."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass
class MetricTotals:
    """By name. A metric that is given as an int is a count and is summed, and one given as a float is averaged."""

    totals: dict[str, float] = field(default_factory=dict)
    weights: dict[str, int] = field(default_factory=dict)  # of the averaged ones

    def add(self, name: str, value: float, weight: int = 1) -> None:
        """`weight` is the number of samples or tokens of which a float is the mean."""
        if type(value) is int:
            self.totals[name] = self.totals.get(name, 0) + value
            return
        self.totals[name] = self.totals.get(name, 0.0) + (value * weight if weight else 0.0)
        self.weights[name] = self.weights.get(name, 0) + weight

    def add_all(self, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self.add(name, value)

    def merge(self, other: "MetricTotals") -> None:
        for name, total in other.totals.items():
            self.totals[name] = self.totals.get(name, 0) + total
        for name, weight in other.weights.items():
            self.weights[name] = self.weights.get(name, 0) + weight

    def results(self) -> dict[str, float]:
        """Each sum, and each mean, which is NaN if nothing counted towards it."""
        found = dict(self.totals)
        for name, weight in self.weights.items():
            found[name] = self.totals[name] / weight if weight else math.nan
        return found
