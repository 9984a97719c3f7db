"""Turns that go on from cached tokens, against the same engine without a prefix cache."""

from contextlib import closing

import numpy as np
import pytest
import torch

from planner.geometry.layout import Layout
from rlhf_ray.engines.generation import cuda_graphs
from rlhf_ray.engines.generation.builtin import BuiltinEngine
from rlhf_ray.engines.generation.protocol import GenerationRequest
from rlhf_ray.engines.generation.session import EngineSession
from rlhf_ray.engines.mesh import MeshFactory
from rlhf_ray.engines.messages import SamplingParams
from rlhf_ray.engines.replica import Replica
from rlhf_ray.models.describe import describe_model

from .. import tiny

SAMPLES, TURNS, SAMPLING = 6, 5, SamplingParams(9, stop_ids=tuple(range(20, 50)))


def converse(replica, **options):
    """Two groups of episodes, whose turns join as they end. Gives each turn, and the tokens that others computed."""
    prompts = {id: np.arange(50, 87 + id // 3, dtype=np.int32) for id in range(SAMPLES)}
    turns, own = {id: [] for id in prompts}, 0
    new = [GenerationRequest(prompts[id], [id], [id], SAMPLING) for id in prompts]
    with closing(BuiltinEngine(replica, max_samples=SAMPLES, max_tokens=256, **options)) as engine:
        session = EngineSession(engine)
        while new or engine.busy:
            ended, new = session.turn(new, 2), []
            for response in ended:
                id = response.index
                turns[id].append((response.tokens.tolist(), response.logprobs))
                if len(turns[id]) < TURNS:
                    own += len(prompts[id]) + len(response.tokens) - 1
                    observation = np.arange(100, 100 + (7 * id + 11 * len(turns[id])) % 30, dtype=np.int32)
                    prompts[id] = np.concatenate([prompts[id], response.tokens, observation])
                    sampled = sum(len(tokens) for tokens, _ in turns[id])
                    new.append(GenerationRequest(prompts[id], [id], [id], SAMPLING, sampled=sampled))
        return turns, engine.scheduler.allocator.reused_tokens - own, engine.scheduler


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "mixtral"])
def test_turns_are_the_same_and_nothing_is_computed_twice(tmp_path, family):
    spec = describe_model(tiny.save_model(tmp_path, family), head="lm")
    replica = Replica(spec, MeshFactory("cpu").get([0], Layout()), dtype=torch.float32)
    wanted, *_ = converse(replica, cache_tokens=4096)
    for cache_tokens in (4096, 256):
        found, from_others, scheduler = converse(replica, cache_tokens=cache_tokens, prefix_cache=True)
        for id in wanted:
            assert [tokens for tokens, _ in found[id]] == [tokens for tokens, _ in wanted[id]]
            np.testing.assert_allclose(
                *(np.concatenate([one for _, one in each[id]]) for each in (found, wanted)), atol=1e-4
            )
        assert scheduler.allocator.free_blocks == cache_tokens // 16
        assert cache_tokens < 4096 or from_others >= 32 * (SAMPLES - 1)  # the full blocks of their prompts


@pytest.mark.parametrize("family", ["llama", "qwen3_next"])
def test_beside_graphs_turns_share_their_passes_and_draw_the_same_tokens(tmp_path, monkeypatch, family):
    spec = describe_model(tiny.save_model(tmp_path, family), head="lm")

    def play():
        replica, static = Replica(spec, MeshFactory("cpu").get([0], Layout()), dtype=torch.float32), []
        replica.model.register_forward_pre_hook(lambda _, args: static.append(args[0].static))
        turns, *_ = converse(replica, cache_tokens=4096, prefix_cache=True)
        return {id: [tokens for tokens, _ in turns[id]] for id in turns}, static.count(False)

    wanted, _ = play()
    monkeypatch.setitem(cuda_graphs.RECORDERS, "cpu", lambda device: lambda step: step)
    found, passes_without_a_graph = play()
    assert found == wanted
    assert TURNS <= passes_without_a_graph <= 2 * TURNS  # for 30 turns
