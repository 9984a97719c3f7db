"""ReMax (arXiv 2310.10505): REINFORCE, with the reward of the greedy response as the baseline."""

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from ..blocks import PolicyLoss, algorithm, importance_cap_for, log_kl, train_policy
from ..graph.builder import Graph
from ..settings import Generation, Model, Reward
from ..util.lazy import Tensor, torch


@algorithm
def remax(
    actor: Model,
    rewards: list[Reward],
    generation: Generation,
    ref: Model | None = None,
    *,
    kl_coef: NonNegativeFloat = 0.0,
    clip: PositiveFloat = 0.2,
    importance_cap: NonNegativeFloat | None = None,
    minibatches: PositiveInt = 1,
    max_staleness: NonNegativeInt = 0,
) -> Graph:
    """REINFORCE with the greedy response as its baseline.

    Its arguments are a job file's `models`, `rewards` and `generation`, and the options in docs/algorithms.md.
    It returns the graph of one step, and raises JobError for a wrong argument.
    """
    graph = Graph()
    policy = graph.model("actor", actor)

    rollout = policy.generate(graph.prompts, generation, max_staleness=max_staleness)
    # With partial rollouts, it answers the rows that the rollout completes.
    lag = generation.weight_lag if generation.partial_rollouts else max_staleness
    one_best = generation.but(samples_per_prompt=1, temperature=0, partial_rollouts=False, weight_lag=0)
    greedy = policy.generate(graph.prompts, one_best, max_staleness=lag, label="greedy")
    reward = graph.reward(rollout, rewards)
    baseline = graph.reward(greedy, rewards, log=False)
    graph.log("greedy_reward", baseline)
    failed = graph.failed(reward)
    greedy_failed = graph.failed(baseline)
    advantages = graph.map(over_greedy, reward, baseline, failed, greedy_failed, scope="batch")
    graph.keep("baseline", baseline)
    graph.keep("baseline_failed", greedy_failed)

    extra = {}
    if kl_coef:
        extra["ref"] = graph.reference(policy, ref).infer(rollout)
        log_kl(rollout, extra["ref"])
    cap = importance_cap_for(importance_cap, max_staleness, generation)
    loss = PolicyLoss(clip=clip, kl_coef=kl_coef, importance_cap=cap)
    train_policy(rollout, loss, advantages, minibatches=minibatches, epochs=1, **extra)
    return graph


def over_greedy(reward: Tensor, baseline: Tensor, failed: Tensor, greedy_failed: Tensor) -> Tensor:
    """Each reward's margin over the greedy one, or 0 where either is missing. All tensors are [samples].

    A response that made a reward fail never outranks the other.
    """
    margin = (reward - baseline).nan_to_num()
    margin = torch.where(failed.bool(), margin.clamp(max=0), margin)
    return torch.where(greedy_failed.bool(), margin.clamp(min=0), margin)
