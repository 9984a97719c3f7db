"""Cuts an infer or train call's samples into mini-batches, and deals each out to the DP replicas.

Mini-batches follow from the order of rows alone, so every plan makes the same updates.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from planner.geometry.layout import Placement
from planner.shapes.model import ModelShape

from ..engines.dealing import deal_batch
from ..engines.messages import DealtBatches, TokenBatch
from ..graph.columns import Columns, align_samples, entries_for
from ..graph.nodes import SampleId, TrainNode, Value
from ..images.tokens import unpack_images
from .requests import BatchRequest, CallInputs, ReplicaPart


class MiniBatch(NamedTuple):
    """The samples of one update, or all those of an infer call."""

    ids: list[SampleId]
    entries: dict[Value, list]  # of each input of the node
    sequences: TokenBatch
    needed: np.ndarray | None = None  # bool [samples]: those that run, if not all do


def cut_minibatches(request: BatchRequest, inputs: CallInputs) -> Iterator[MiniBatch]:
    """One for each update, in order."""
    node = request.node
    if inputs.parts is not None:
        for part in inputs.parts:
            yield _gather_samples(request, inputs.columns, part.ids, part.dealt)
        return
    all_ids, _ = align_samples(inputs.columns, node.inputs)
    if not isinstance(node, TrainNode):
        yield _gather_samples(request, inputs.columns, all_ids)
        return
    if request.replicas:  # early gradients
        batch = _gather_samples(request, inputs.columns, all_ids)
        yield batch._replace(needed=_has_gradient(node, batch))
        return
    splits = split_minibatches(all_ids, node.minibatches, split_groups=node.unit != "group")
    for number, members in enumerate(splits * node.epochs):
        batch = _gather_samples(request, inputs.columns, [all_ids[member] for member in members])
        needed = _has_gradient(node, batch)
        if not needed.any():
            needed[0] = True  # so that there are metrics
        elif number == 0:
            needed &= np.array([row not in request.accumulated for row, _ in batch.ids])
        yield batch._replace(needed=needed)


def split_minibatches(ids: list[SampleId], count: int, split_groups: bool) -> list[np.ndarray]:
    """Consecutive runs of rows, as even as can be; of samples, where there are fewer rows than mini-batches."""
    rows = np.array([row for row, _ in ids])
    distinct = np.unique(rows)
    if split_groups and len(distinct) < count:
        return np.array_split(np.arange(len(ids)), min(count, len(ids)))
    runs = np.array_split(distinct, min(count, len(distinct)))
    return [np.flatnonzero(np.isin(rows, run)) for run in runs]


def deal_call(
    request: BatchRequest, columns: Columns, shape: ModelShape, placement: Placement
) -> list[CallInputs]:
    """For each DP replica that takes part, in order, the samples that it runs and no others."""
    node = request.node
    whole_groups = isinstance(node, TrainNode) and node.unit == "group"
    parts: dict[int, list[ReplicaPart]] = {}
    for batch in cut_minibatches(request, CallInputs(columns)):
        shares = deal_batch(shape, batch.sequences, placement, batch.needed, whole_groups, request.replicas)
        for replica, dealt in shares.items():
            parts.setdefault(replica, []).append(_renumber_members(batch.ids, dealt))
    found = []
    for own_parts in parts.values():
        ids = sorted({id for part in own_parts for id in part.ids})
        own_columns = {}
        for value in node.inputs:
            own_columns[value.key] = dict(zip(ids, entries_for(columns, value, ids), strict=True))
        found.append(CallInputs(own_columns, tuple(own_parts)))
    return found


def _renumber_members(ids: list[SampleId], dealt: DealtBatches) -> ReplicaPart:
    members = sorted(member for batch in dealt.micro_batches for group in batch for member in group.members)
    places = {member: place for place, member in enumerate(members)}
    micro_batches = []
    for batch in dealt.micro_batches:
        groups = [
            group._replace(members=tuple(places[member] for member in group.members)) for group in batch
        ]
        micro_batches.append(groups)
    return ReplicaPart([ids[member] for member in members], dealt._replace(micro_batches=micro_batches))


def _gather_samples(
    request: BatchRequest, columns: Columns, ids: list[SampleId], dealt: DealtBatches | None = None
) -> MiniBatch:
    node = request.node
    entries = {value: entries_for(columns, value, ids) for value in node.inputs}
    if isinstance(node, TrainNode) and node.masked:
        masked = np.array(entries[node.masked], bool)
        entries = {value: _blank_masked(node, value, column, masked) for value, column in entries.items()}
    handle = node.sequences
    images = [image for row in dict.fromkeys(row for row, _ in ids) for image in request.images.get(row, ())]
    for packed in entries[handle.images] if handle.images else ():
        images += unpack_images(packed)
    sequences = TokenBatch(
        tokens=entries[handle.tokens],
        mask=entries[handle.trained],
        groups=np.array([row for row, _ in ids]),
        sampling=request.sampling,
        kept=entries[handle.kept] if handle.kept else None,
        starts=entries[handle.starts] if handle.starts else None,
        routes=entries[handle.routes] if handle.routes else None,
        dealt=dealt,
        images=images,
    )
    return MiniBatch(ids, entries, sequences)


def _has_gradient(node: TrainNode, batch: MiniBatch) -> np.ndarray:
    if node.needed is None:
        return np.ones(len(batch.ids), bool)
    return np.array([np.any(entry) for entry in batch.entries[node.needed]], bool)


def _blank_masked(node: TrainNode, value: Value, column: list, masked: np.ndarray) -> list:
    """A masked sample keeps its tokens, but has no trained one, and so no per-token values."""
    if value in (node.sequences.tokens, node.sequences.starts, node.sequences.images):
        return column
    entries = []
    for entry, is_masked in zip(column, masked, strict=True):
        if is_masked and isinstance(entry, np.ndarray):
            entry = np.zeros_like(entry) if value == node.sequences.trained else entry[:0]
        entries.append(entry)
    return entries
