"""PPO as in ReaL (arXiv 2406.14088): six calls on four models.

            ┌─ reward_inf ─┐   ┌─ actor_train
actor_gen ──┼─ ref_inf ────┼───┤
            └─ critic_inf ─┘   └─ critic_train
"""

from functools import partial

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from ..graph import Graph
from ..settings import Fraction, Generation, Model, Reward
from .arguments import algorithm
from .critic import Advantages, TokenRewards, value_loss
from .policy import PolicyLoss, importance_cap_for, log_kl, train_policy


@algorithm
def ppo(
    actor: Model,
    rewards: list[Reward],
    generation: Generation,
    critic: Model | None = None,
    ref: Model | None = None,
    *,
    kl_coef: NonNegativeFloat = 0.05,
    kl_target: PositiveFloat | None = None,
    kl_horizon: PositiveInt = 10_000,
    reward_scale: float = 1.0,
    reward_bias: float = 0.0,
    reward_clip: PositiveFloat | None = 20.0,
    gamma: Fraction = 1.0,
    gae_lambda: Fraction = 1.0,
    normalize_advantages: bool = True,
    normalize_values: bool = True,
    clip: PositiveFloat = 0.2,
    clip_high: PositiveFloat | None = None,
    value_clip: PositiveFloat = 0.2,
    max_ratio: PositiveFloat | None = 5.0,
    importance_cap: PositiveFloat | None = None,
    minibatches: PositiveInt = 1,
    update_epochs: PositiveInt = 1,
    max_staleness: NonNegativeInt = 0,
) -> Graph:
    graph = Graph()
    policy = graph.model("actor", actor)
    baseline = graph.model("critic", critic, head="value", like=policy)

    rollout = policy.generate(graph.prompts, generation, max_staleness=max_staleness)
    reward = graph.reward(rollout, rewards)
    values = baseline.infer(rollout)
    ref_logprobs = rollout.logprobs
    if kl_coef:
        ref_logprobs = graph.reference(policy, ref).infer(rollout)
        log_kl(rollout, ref_logprobs)

    shape = TokenRewards(reward_scale, reward_bias, reward_clip, kl_target, kl_horizon)
    inputs = (reward, rollout.logprobs, ref_logprobs, rollout.mask)
    token_rewards, valid = graph.map(shape, *inputs, outputs=2, scope="batch", state={"kl_coef": kl_coef})
    estimate = Advantages(gamma, gae_lambda, normalize_advantages, normalize_values)
    advantages, returns = graph.map(
        estimate, token_rewards, values, valid, outputs=2, scope="batch", state=estimate.initial_state
    )

    loss = PolicyLoss(clip, clip_high, importance_cap=importance_cap_for(importance_cap, max_staleness))
    skip = None if max_ratio is None else partial(ratio_exploded, max_ratio)
    train_policy(rollout, loss, advantages, minibatches=minibatches, epochs=update_epochs, skip=skip)
    baseline.train(
        partial(value_loss, clip=value_clip),
        rollout,
        minibatches=minibatches,
        epochs=update_epochs,
        returns=returns,
        old=values,
        valid=valid,
    )
    return graph


def ratio_exploded(max_ratio: float, metrics: dict[str, float]) -> bool:
    return metrics["ratio"] > max_ratio
