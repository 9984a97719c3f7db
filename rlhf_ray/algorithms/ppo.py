"""PPO as in ReaL (arXiv 2406.14088): six calls on four models.

            ┌─ reward_inf ─┐   ┌─ actor_train
actor_gen ──┼─ ref_inf ────┼───┤
            └─ critic_inf ─┘   └─ critic_train
"""

from functools import partial
from typing import Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from ..blocks import (
    KlEstimator,
    KlPlace,
    OutsideBounds,
    PolicyLoss,
    RatioLevel,
    algorithm,
    importance_cap_for,
    log_kl,
    rank_failures_last,
    train_policy,
)
from ..errors import JobError
from ..graph.builder import Graph
from ..settings import Generation, Model, Reward
from .ppo_critic import GaeAdvantages, KlShapedRewards, value_loss

UnitInterval = Annotated[float, Field(ge=0, le=1)]

# Checkpoints store the KL controller and the value normaliser under these keys, so they may never change.
KL_STATE = "TokenRewards"
NORMALISER_STATE = "Advantages"


@algorithm
def ppo(
    actor: Model,
    rewards: list[Reward],
    generation: Generation,
    critic: Model | None = None,
    ref: Model | None = None,
    *,
    kl_coef: NonNegativeFloat = 0.05,
    kl_in: KlPlace = "reward",
    kl_estimator: KlEstimator = "k1",
    kl_clip: PositiveFloat | None = None,
    kl_target: PositiveFloat | None = None,
    kl_horizon: PositiveInt = 10_000,
    reward_scale: float = 1.0,
    reward_bias: float = 0.0,
    reward_clip: PositiveFloat | None = 20.0,
    gamma: UnitInterval = 1.0,
    gae_lambda: UnitInterval = 1.0,
    normalize_advantages: bool = True,
    normalize_values: bool = True,
    clip: PositiveFloat = 0.2,
    clip_high: PositiveFloat | None = None,
    dual_clip: Annotated[float, Field(gt=1)] | None = None,
    entropy_coef: float = 0.0,
    value_clip: PositiveFloat = 0.2,
    max_ratio: PositiveFloat | None = 5.0,
    importance_cap: NonNegativeFloat | None = None,
    importance_floor: NonNegativeFloat | None = None,
    importance_level: RatioLevel = "token",
    importance_outside: OutsideBounds = "mask",
    minibatches: PositiveInt = 1,
    update_epochs: PositiveInt = 1,
    max_staleness: NonNegativeInt = 0,
) -> Graph:
    """PPO with a critic, and a KL penalty in the rewards.

    Its arguments are a job file's `models`, `rewards` and `generation`, and the options in docs/algorithms.md.
    It returns the graph of one step, and raises JobError for a wrong argument.
    """
    if kl_target and kl_in == "loss":
        raise JobError("algorithm.kl_target adapts the penalty in the rewards, so it needs kl_in: reward.")
    graph = Graph()
    policy = graph.model("actor", actor)
    baseline = graph.model("critic", critic, head="value", like=policy)

    rollout = policy.generate(graph.prompts, generation, max_staleness=max_staleness)
    reward = graph.reward(rollout, rewards)
    if generation.samples_per_prompt > 1:
        # PPO compares all of a step's samples, and not only a row's.
        reward = graph.map(rank_failures_last, reward, graph.failed(reward), scope="batch")
    values = baseline.infer(rollout)
    ref_logprobs = rollout.logprobs
    if kl_coef:
        ref_logprobs = graph.reference(policy, ref).infer(rollout)
        log_kl(rollout, ref_logprobs)

    shape = KlShapedRewards(
        scale=reward_scale,
        bias=reward_bias,
        clip=reward_clip,
        kl_target=kl_target,
        kl_horizon=kl_horizon,
        kl_estimator=kl_estimator,
        kl_clip=kl_clip,
    )
    reward_kl_coef = kl_coef if kl_in == "reward" else 0.0
    inputs = [reward, rollout.logprobs, ref_logprobs]
    if generation.has_episodes:
        inputs.append(graph.token_rewards(rollout, reward))
    token_rewards, valid, shaped_reward, kl_penalty = graph.map(
        shape,
        *inputs,
        outputs=4,
        scope="batch",
        state={"kl_coef": reward_kl_coef},
        name=KL_STATE,
        padded=False,
        remote=True,
    )
    graph.keep("shaped_reward", shaped_reward)
    if reward_kl_coef:
        graph.keep("kl_penalty", kl_penalty)
    estimate = GaeAdvantages(gamma, gae_lambda, normalize_advantages, normalize_values)
    advantages, returns, mean_return, mean_value, advantage_mean, advantage_std = graph.map(
        estimate,
        token_rewards,
        values,
        valid,
        outputs=6,
        scope="batch",
        state=estimate.initial_state,
        name=NORMALISER_STATE,
        padded=False,
        remote=True,
    )
    graph.keep("return", mean_return)
    graph.keep("value", mean_value)
    if normalize_advantages:
        graph.keep("advantage_mean", advantage_mean)
        graph.keep("advantage_std", advantage_std)

    loss = PolicyLoss(
        clip=clip,
        clip_high=clip_high,
        importance_cap=importance_cap_for(importance_cap, max_staleness, generation),
        importance_floor=importance_floor,
        importance_level=importance_level,
        importance_outside=importance_outside,
        dual_clip=dual_clip,
        entropy_coef=entropy_coef,
        kl_coef=kl_coef,
        kl_estimator=kl_estimator,
        kl_clip=kl_clip,
    )
    extra = {"ref": ref_logprobs} if kl_coef and kl_in == "loss" else {}
    skip = None if max_ratio is None else partial(ratio_exploded, max_ratio)
    train_policy(rollout, loss, advantages, minibatches=minibatches, epochs=update_epochs, skip=skip, **extra)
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
