"""An infer or train call on one rank: from its mini-batches to the engine, and back to columns and metrics."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from planner.geometry.layout import Placement

from ..engines.infer import infer
from ..engines.messages import Objective, Outputs
from ..engines.replica import Replica
from ..engines.training.trainer import Trainer
from ..graph.columns import Columns, collate
from ..graph.nodes import InferNode, TrainNode
from ..models.devices import upload
from .minibatches import MiniBatch, cut_minibatches
from .requests import BatchRequest, CallInputs

OldLogprobs = dict[int, np.ndarray]  # by a sample's place in its mini-batch


def run_infer(replica: Replica, placement: Placement, request: BatchRequest, inputs: CallInputs) -> Columns:
    node = request.node
    assert isinstance(node, InferNode)
    (batch,) = cut_minibatches(request, inputs)
    outputs = infer(
        replica, batch.sequences, node.output, placement, base_only=node.base_only, replicas=request.replicas
    )
    if not outputs:
        return {}
    return {node.outputs[0].key: {batch.ids[index]: output for index, output in outputs.items()}}


def run_train(trainer: Trainer, request: BatchRequest, inputs: CallInputs) -> dict[str, float]:
    """Returns metrics averaged over the updates, but for counts, and the gap at the weights that sampled."""
    node = request.node
    assert isinstance(node, TrainNode)
    batches = list(cut_minibatches(request, inputs))
    old_argument = None
    if node.rounded and trainer.replica.dtype != torch.float32:
        old_argument = node.rounded.old_argument
        node = replace(node, loss=node.rounded.loss)
    old_logprobs = _logprobs_before_updates(trainer, batches, node.epochs) if old_argument else []

    updates: list[dict[str, float]] = []
    for number, batch in enumerate(batches):
        replaced = {old_argument: old_logprobs[number]} if old_argument else {}
        objective = _build_objective(node, batch, replaced)
        if request.replicas:
            trainer.accumulate(batch.sequences, objective, request.replicas)
            return {}
        updates.append(trainer.update(batch.sequences, objective, request.lr))

    metrics = {name: float(np.mean([update[name] for update in updates])) for name in updates[0]}
    for name in ("skipped", "nonfinite"):
        metrics[f"{name}_updates"] = round(metrics.pop(name) * len(updates))
    if "logprob_gap" in metrics:
        metrics["logprob_gap"] = updates[0]["logprob_gap"]
    return metrics | {"lr": request.lr}


def loss_terms(
    node: TrainNode, outputs: Outputs, arguments: Mapping[str, list]
) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """Calls the algorithm's loss, and checks that it gives one term per unit."""
    tensors = {name: _collate_on(entries, outputs.mask.device) for name, entries in arguments.items()}
    returned = node.loss(outputs, **tensors)
    loss, metrics = returned if isinstance(returned, tuple) else (returned, {})
    samples, tokens = outputs.mask.shape
    groups = samples // node.sequences.tokens.per_row
    wanted = {"token": (samples, tokens), "sample": (samples,), "group": (groups,)}[node.unit]
    if tuple(loss.shape) != wanted:
        raise ValueError(
            f"the loss returned the shape {list(loss.shape)}, but with unit={node.unit!r} it must return one "
            f"term per {node.unit}, here {list(wanted)}. The mean is taken for it, over the whole mini-batch."
        )
    return loss, dict(metrics)


def _logprobs_before_updates(
    trainer: Trainer, batches: list[MiniBatch], epochs: int
) -> list[OldLogprobs | None]:
    """For each update. The first has no need of them: it computes the very same."""
    per_epoch = max(1, len(batches) // epochs)
    by_place: dict[int, OldLogprobs] = {}
    found: list[OldLogprobs | None] = [None]
    for number, batch in enumerate(batches[1:], 1):
        place = number % per_epoch
        if place not in by_place:
            by_place[place] = trainer.logprobs(batch.sequences, batch.needed)
        found.append(by_place[place])
    return found


def _build_objective(
    node: TrainNode, batch: MiniBatch, replaced: Mapping[str, OldLogprobs | None]
) -> Objective:
    """`replaced` has the loss's arguments that differ from the node's. One that is None is left out."""

    def terms(indices: np.ndarray, outputs: Outputs) -> tuple[torch.Tensor, dict]:
        arguments = {}
        for name, value in node.arguments.items():
            entries = replaced.get(name, batch.entries[value])
            if entries is not None:
                arguments[name] = [entries[index] for index in indices]
        loss, metrics = loss_terms(node, outputs, arguments)
        if node.sampled_logprobs and outputs.logprobs is not None:
            sampled = [batch.entries[node.sampled_logprobs][index] for index in indices]
            metrics["logprob_gap"] = (
                outputs.logprobs.detach() - _collate_on(sampled, outputs.mask.device)
            ).abs()
        return loss, metrics

    return Objective(terms, node.unit, batch.needed, node.skip)


def _collate_on(entries: list, device: torch.device) -> Any:
    collated = collate(entries)
    return upload(collated, device) if isinstance(collated, torch.Tensor) else collated
