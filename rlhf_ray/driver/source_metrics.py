"""A step's metrics for each value of the column `data_source`, as `source/<name>/reward` and the like."""

from collections import defaultdict
from collections.abc import Collection

from ..data.rows.dataset import MAX_DATA_SOURCES
from ..experiment.resolved_graph import ResolvedGraph
from .domain_metrics import group_metrics
from .record import EndedStep


def source_metrics(
    resolved: ResolvedGraph, ended: EndedStep, sources: Collection[str | None]
) -> dict[str, float]:
    """`sources` are those of all the training rows. One that has no row in this step has no metrics."""
    if not resolved.samplers or not 1 < len(sources) <= MAX_DATA_SOURCES:
        return {}
    by_source = defaultdict(list)
    for group in ended.batch.groups.values():
        if group.example.data_source is not None:
            by_source[group.example.data_source].append(group)
    found = {}
    for source in sorted(by_source):
        for name, value in group_metrics(resolved, by_source[source]).items():
            found[f"source/{source}/{name}"] = value
    return found
