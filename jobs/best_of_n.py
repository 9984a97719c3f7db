"""An algorithm of your own, in one file: rejection sampling, as in RAFT (arXiv 2304.06767).

Each step draws several responses to a prompt and imitates the best. Try it on any job that has rewards:

    rlhf-ray train jobs/grpo.yaml algorithm="{name: 'jobs/best_of_n.py:build'}"
"""

from functools import partial

import torch
from torch import Tensor

import rlhf_ray as rr


def build(actor: rr.Model, rewards: list[rr.Reward], generation: rr.Generation, *, keep: int = 1) -> rr.Graph:
    """`actor`, `rewards` and `generation` come from the job's sections, and `keep` from under `algorithm`."""
    graph = rr.Graph()
    policy = graph.model("actor", actor)
    rollout = policy.generate(graph.prompts, generation)
    reward = graph.reward(rollout, rewards)
    weight = graph.map(partial(best, keep=keep), reward, scope="group")
    policy.train(imitate, rollout, unit="sample", needed=weight, weight=weight)
    return graph


def best(rewards: Tensor, keep: int) -> Tensor:
    """Weights that average 1 over a group, all of it on the best samples. A missing reward is never chosen."""
    ranked = rewards.nan_to_num(-torch.inf).argsort(descending=True, stable=True)[:keep]
    weights = torch.zeros_like(rewards).index_fill(0, ranked, len(rewards) / len(ranked))
    return weights * rewards.isfinite()


def imitate(outputs: rr.Outputs, weight: Tensor) -> Tensor:
    assert outputs.logprobs is not None
    return -weight * rr.blocks.sample_mean(outputs.logprobs, outputs.mask)
