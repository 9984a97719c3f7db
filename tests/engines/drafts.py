"""What a rank does in the tests of speculation."""

import torch

from planner.engines.rollouts import UNLIMITED
from planner.geometry.layout import Layout
from rlhf_ray.engines.generation.builtin import Drafting, generate
from rlhf_ray.engines.mesh import MeshFactory
from rlhf_ray.engines.replica import Replica

from . import ranks


def drafting_of(mesh, length, small=None):
    model = None
    if small and mesh.leads:
        meshes = MeshFactory("cpu")
        model = Replica(small, meshes.get([meshes.rank], Layout()), dtype=torch.float32)
    return Drafting(((UNLIMITED, length),), has_model=small is not None, model=model)


def run_drafted(mesh, spec, lengths, samples, sampling, length, small, **options):
    """The responses by index, and this rank's tally."""
    prompts, keys = ranks.prompts_and_keys(lengths, samples)
    drafting = drafting_of(mesh, length, small)
    replica = Replica(spec, mesh, dtype=torch.float32)
    placement = ranks.placed(mesh, **options)
    responses = generate(replica, prompts, samples, keys, sampling, placement, drafting=drafting)
    return {response.index: response for response in responses}, drafting.tally
