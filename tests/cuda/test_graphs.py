"""Which passes of generation are CUDA graphs, under torch's real capture."""

from contextlib import closing

import numpy as np
import pytest
import torch

from jobs.benchmarks.gpu.bench import Bench, random_weights
from planner.engines.builtin import STEPS_BETWEEN_JOINS
from planner.geometry.layout import Layout
from rlhf_ray.engines.generation.builtin import BuiltinEngine, Drafting
from rlhf_ray.engines.generation.protocol import GenerationRequest
from rlhf_ray.engines.generation.session import EngineSession
from rlhf_ray.engines.mesh import MeshFactory
from rlhf_ray.engines.messages import SamplingParams
from rlhf_ray.engines.replica import Replica
from rlhf_ray.models.kernels.compiling import COMPILE

DEVICE = torch.device("cuda:0")
PROMPT = np.arange(3, 23, dtype=np.int32)


@pytest.fixture
def replica(monkeypatch):
    """Two layers with four experts, of which a token takes two. Other tests have the compiler, which is slow."""
    monkeypatch.setitem(COMPILE.verdicts, DEVICE, False)
    spec = Bench(DEVICE, {}).spec("Qwen/Qwen3-30B-A3B", tiny=True)
    with random_weights():
        return Replica(spec, MeshFactory(DEVICE).get([0], Layout()), dtype=torch.bfloat16)


def eager_passes(replica):
    """A list that gets the tokens of each pass outside a graph. A replay runs no Python, so it adds nothing."""
    passes = []

    def note(_, arguments):
        if not arguments[0].static:
            passes.append(len(arguments[0].tokens))

    replica.model.register_forward_pre_hook(note)
    return passes


def test_routes_come_out_of_the_graph(replica):
    sampling, passes = SamplingParams(6, records_routes=True), eager_passes(replica)
    engine = BuiltinEngine(replica, max_samples=4, max_tokens=32, cache_tokens=256, sampling=sampling)
    with closing(engine):
        responses = EngineSession(engine).turn([GenerationRequest(PROMPT, range(4), range(4), sampling)], 10)
    assert passes == [len(PROMPT)] and len(replica.graphs.recorded) == 1
    assert [response.routes.shape for response in responses] == [(6, 2 * 2)] * 4


def test_turns_that_come_one_by_one_share_a_pass(replica):
    sampling, passes = SamplingParams(40), eager_passes(replica)
    engine = BuiltinEngine(
        replica, max_samples=4, max_tokens=64, cache_tokens=256, sampling=sampling, prefix_cache=True
    )
    with closing(engine):
        for id in range(4):
            engine.add(GenerationRequest(PROMPT + id, [id], [id], sampling))
            engine.step()
        for _ in range(STEPS_BETWEEN_JOINS):
            engine.step()
    assert passes == [len(PROMPT), 1 + 3 * len(PROMPT)]


def test_a_round_of_drafts_is_one_graph(replica):
    sampling, passes = SamplingParams(20, vocab=1), eager_passes(replica)
    drafting = Drafting(((4, 3),))
    engine = BuiltinEngine(
        replica, max_samples=4, max_tokens=64, cache_tokens=256, sampling=sampling, drafting=drafting
    )
    with closing(engine):
        request = GenerationRequest(np.zeros(9, np.int32), range(2), range(2), sampling)
        responses = EngineSession(engine).turn([request], 10)
    assert [len(response.tokens) for response in responses] == [20, 20]
    assert passes == [9] and drafting.tally.accepted == drafting.tally.tried > 20
