"""On-policy distillation: the actor samples, and a token's advantage is how much likelier the teacher finds it.

That is the policy gradient of the reverse KL divergence, one token at a time.
"""

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from ..blocks import PolicyLoss, algorithm, importance_cap_for, log_kl, train_policy
from ..graph.builder import Graph
from ..settings import Generation, Model, Reward
from ..util.lazy import Tensor


@algorithm
def distill(
    actor: Model,
    teacher: Model,
    generation: Generation,
    rewards: list[Reward] | None = None,
    *,
    clip: PositiveFloat = 0.2,
    importance_cap: NonNegativeFloat | None = None,
    minibatches: PositiveInt = 1,
    max_staleness: NonNegativeInt = 0,
) -> Graph:
    """Distils a teacher that has the actor's tokenizer. Rewards are only logged and evaluated.

    Its arguments are a job file's `models`, `rewards` and `generation`, and the options in docs/algorithms.md.
    It returns the graph of one step, and raises JobError for a wrong argument.
    """
    graph = Graph()
    policy = graph.model("actor", actor)
    rollout = policy.generate(graph.prompts, generation, max_staleness=max_staleness)
    if rewards or generation.reward_source:
        graph.reward(rollout, rewards or [])
    taught = graph.model("teacher", teacher).infer(rollout)
    log_kl(rollout, taught)
    advantages = graph.map(teachers_margin, taught, rollout.logprobs, remote=True)
    graph.keep("teacher_logprob", taught)
    graph.keep("logprob", rollout.logprobs)
    cap = importance_cap_for(importance_cap, max_staleness, generation)
    loss = PolicyLoss(clip=clip, importance_cap=cap)
    train_policy(rollout, loss, advantages, minibatches=minibatches)
    return graph


def teachers_margin(taught: Tensor, sampled: Tensor) -> Tensor:
    """For each token of one sample, the teacher's log-prob less the sampler's."""
    return taught - sampled
