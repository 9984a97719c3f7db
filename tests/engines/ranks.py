"""What tests run on each rank, and how they join the results. Imports no transformers, as a worker does not."""

import numpy as np
import torch

from planner.geometry import shards
from planner.geometry.layout import Layout, Placement
from rlhf_ray.engines.generation.builtin import generate
from rlhf_ray.engines.infer import infer
from rlhf_ray.engines.mesh import MeshFactory
from rlhf_ray.engines.messages import AdamWConfig, Objective, TokenBatch
from rlhf_ray.engines.replica import Replica
from rlhf_ray.engines.training.trainer import Trainer
from rlhf_ray.models.loading import piece_view

ONE = Placement(range(1))
UNCLIPPED = AdamWConfig(betas=(0.5, 0.9), eps=1e-3, max_grad_norm=None)

_untrained = {}  # replicas, by their spec and layout


def alone(device="cpu"):
    return MeshFactory(device).get([0], Layout())


def placed(mesh, **options):
    return Placement(range(mesh.layout.size), mesh.layout, **options)


def sequences(groups=((7, (3, 9, 1)), (2, (12,)), (11, (4, 4)), (1, (2, 6))), seed=0, stem=0):
    """Groups of (prompt length, response lengths), with responses trained. Prompts agree in their first `stem`."""
    random, tokens, masks, ids = np.random.default_rng(seed), [], [], []
    for group, (length, responses) in enumerate(groups):
        prompt = random.integers(3, 270, length)
        prompt[:stem] = np.arange(10, 10 + length)[:stem]
        for response in responses:
            tokens.append(np.append(prompt, random.integers(3, 270, response)).astype(np.int32))
            masks.append(np.arange(length + response) >= length)
            ids.append(group)
    return TokenBatch(tokens, masks, np.array(ids))


def weighted_terms(indices, outputs):
    """Sequence i weighs sin(i + 1), so that a result in the wrong place changes the loss."""
    weights = torch.as_tensor(np.sin(indices + 1), dtype=torch.float32, device=outputs.mask.device)[:, None]
    if outputs.logprobs is not None:
        return -weights * outputs.logprobs, {"entropy": outputs.entropy}
    return weights * (outputs.values - 1).square() + outputs.scores[:, None], {"score": outputs.scores}


WEIGHTED = Objective(weighted_terms)


def prompts_and_keys(lengths, samples):
    random = np.random.default_rng(1)
    prompts = [random.integers(3, 270, length).astype(np.int32) for length in lengths]
    return prompts, np.arange(len(lengths) * samples, dtype=np.uint64) + np.uint64(2**63 - 3)


def run_on_kept_replica(mesh, run, spec, *args, **options):
    """One of the three functions below, on a replica that is built once and kept until it is trained."""
    key = spec, mesh.layout
    if key not in _untrained:
        _untrained[key] = Replica(spec, mesh, dtype=torch.float32)
    replica = _untrained.pop(key) if run is run_train else _untrained[key]
    return run(mesh, spec, *args, replica=replica, **options)


def run_infer(mesh, spec, batch, output, dtype=torch.float32, replica=None, **options):
    replica = replica or Replica(spec, mesh, dtype=dtype, sharded=options.get("zero") == 3)
    return infer(replica, batch, output, placed(mesh, **options))


def run_generate(mesh, spec, lengths, samples, sampling, dtype=torch.float32, replica=None, **options):
    prompts, keys = prompts_and_keys(lengths, samples)
    replica = replica or Replica(spec, mesh, dtype=dtype)
    responses = generate(replica, prompts, samples, keys, sampling, placed(mesh, **options))
    return {response.index: response for response in responses}


def no_terms(indices, outputs):
    return 0 * outputs.logprobs, {}


def run_train(
    mesh,
    spec,
    batch,
    objective=WEIGHTED,
    adamw=UNCLIPPED,
    steps=1,
    dtype=torch.float32,
    replica=None,
    **options,
):
    placement = placed(mesh, **options)
    replica = replica or Replica(spec, mesh, dtype=dtype, sharded=placement.zero == 3)
    trainer, metrics = Trainer(replica, adamw, placement), []
    addresses = [tensor.data_ptr() for tensor in replica.weights().values()]
    for _ in range(steps):
        metrics.append(trainer.update(batch, objective, lr=1e-2))
        if placement.offload:
            trainer.offload()
            replica.offload()
    assert placement.offload or addresses == [tensor.data_ptr() for tensor in replica.weights().values()]
    result = {key: copies(tensors) for key, tensors in trainer.state().items()}
    result |= {"replica": copies(replica.weights()), "metrics": metrics, "updates": trainer.updates}
    return result | {"after": infer(replica, batch, "scores" if spec.shape.labels else "logprobs", placement)}


def copies(tensors):
    return {name: tensor.float().cpu().clone().numpy() for name, tensor in tensors.items()}


def joined(results):
    """The ranks' results by index, each of which must come from one rank."""
    found = {index: value for result in results for index, value in result.items()}
    assert len(found) == sum(map(len, results))
    return [found[index] for index in range(len(found))]


def whole(spec, layout, locals_, **geometry):
    """Logical tensors from every rank's local ones. All copies of a piece must be identical."""
    dims, found = shards.logical_tensors(spec.shape), {}
    for rank, local in enumerate(locals_):
        pieces = shards.rank_pieces(spec.shape, layout, rank, **geometry)
        assert {name: array.shape for name, array in local.items()} == shards.local_dims(pieces)
        for piece in pieces:
            tensor = found.setdefault(piece.tensor, torch.full(dims[piece.tensor], torch.nan))
            target, values = (
                tensor[tuple(slice(*span) for span in piece.box)],
                torch.tensor(piece_view(local, piece)),
            )
            assert (target.isnan() | (target == values)).all(), f"Copies of {piece.tensor} differ."
            target.copy_(values)
    return found
