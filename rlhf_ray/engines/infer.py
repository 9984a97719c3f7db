"""Inference: log-probs, values or scores of given sequences."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from planner.geometry.layout import Placement

from ..errors import JobError
from ..models.layers.block import ForwardOptions
from .messages import InferOutput, TokenBatch
from .microbatch import MicroBatches
from .replica import Replica


@torch.no_grad()
def infer(
    replica: Replica,
    sequences: TokenBatch,
    output: InferOutput,
    placement: Placement,
    *,
    base_only: bool = False,
    replicas: Sequence[int] | None = None,
) -> dict[int, np.ndarray]:
    """By sequence index: float32 [trained tokens], or raw logits [labels] for scores.

    Every rank of the mesh gets the whole batch, or its replica's share. One rank of each DP replica gives that share.
    `base_only` leaves out the LoRA adapters. With `replicas`, only those DP replicas run.
    """
    spec, mesh = replica.spec, replica.mesh
    if (output == "logprobs") == bool(spec.shape.labels):
        raise ValueError(f"A model with a {spec.head} head gives no {output}.")
    if output == "values" and not getattr(replica.model, "by_token", True):
        raise JobError(f"{spec.path} scores whole sequences only, so it cannot be a critic. Give a decoder.")
    replica.onload()
    options = replace(replica.forward_options(placement), adapters=not base_only)
    batches = MicroBatches(replica, sequences, placement, replicas=replicas)
    return forward_outputs(replica, batches, options, keeps=mesh.reports, scores=output == "scores")


def forward_outputs(
    replica: Replica, batches: MicroBatches, options: ForwardOptions, *, keeps: bool, scores: bool = False
) -> dict[int, np.ndarray]:
    """Collective: runs the micro-batches forward. A rank that `keeps` gets their outputs, by sequence index."""
    mesh = replica.mesh
    links = batches.links(options, trains=False)
    finished = []
    for step, hidden in links.passes():
        batch = batches[step.micro_batch]
        result, _ = batch.forward(step.chunk, hidden, options)
        if not mesh.has_head(step.chunk):
            links.send(step, result)
        elif keeps and not batch.filler:
            finished.append((batch.indices, batch.counts, result[scores]))
        if step.chunk == mesh.layout.vpp - 1:
            batches.release(step.micro_batch)
    replica.reshard()
    found: dict[int, np.ndarray] = {}
    for indices, counts, tensor in finished:  # only now, so that the host never waits for the device above
        values = tensor.cpu().numpy()
        rows = values if scores else np.split(values, counts.cumsum()[:-1])
        found.update(zip(indices.tolist(), rows, strict=True))
    return found
