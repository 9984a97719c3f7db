"""GRPO (arXiv 2402.03300): a response's advantage is its reward against the others of its prompt."""

from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from ..blocks import (
    Baseline,
    KlEstimator,
    PolicyLoss,
    RatioLevel,
    Reduction,
    Surrogate,
    algorithm,
    group_advantages,
    group_baselines,
    importance_cap_for,
    log_kl,
    overlong_penalty,
    rank_failures_last,
    train_policy,
    turn_terms,
)
from ..errors import JobError
from ..graph.builder import Graph
from ..settings import Generation, Model, Reward
from ..util.lazy import Tensor


@algorithm
def grpo(
    actor: Model,
    rewards: list[Reward],
    generation: Generation,
    ref: Model | None = None,
    *,
    kl_coef: NonNegativeFloat = 0.0,
    kl_estimator: KlEstimator = "k3",
    baseline: Baseline = "mean",
    normalize_std: bool = True,
    advantage_level: Literal["sample", "turn"] = "sample",
    turn_gamma: Annotated[float, Field(ge=0, le=1)] = 1.0,
    reduction: Reduction = "token",
    ratio: RatioLevel = "token",
    surrogate: Surrogate = "ppo",
    clip: PositiveFloat = 0.2,
    clip_high: PositiveFloat | None = None,
    dual_clip: Annotated[float, Field(gt=1)] | None = None,
    sapo_tau: tuple[PositiveFloat, PositiveFloat] = (1.0, 1.05),
    entropy_coef: float = 0.0,
    importance_cap: NonNegativeFloat | None = None,
    importance_floor: NonNegativeFloat | None = None,
    importance_level: RatioLevel = "token",
    dynamic_sampling: bool = False,
    max_sampling_batches: Annotated[int, Field(ge=1, le=1000)] = 10,
    filter_on: str | None = None,
    overlong_scale: NonNegativeFloat = 0.0,
    overlong_tokens: PositiveInt | None = None,
    mask_truncated: bool = False,
    minibatches: PositiveInt = 1,
    update_epochs: PositiveInt = 1,
    max_staleness: NonNegativeInt = 0,
) -> Graph:
    """GRPO, and by its options the variants in `variants.py`, CISPO and SAPO.

    Its arguments are a job file's `models`, `rewards` and `generation`, and the options in docs/algorithms.md.
    It returns the graph of one step, and raises JobError for a wrong argument.
    """
    if "samples_per_prompt" not in generation.model_fields_set:
        generation = generation.but(samples_per_prompt=8)
    if generation.samples_per_prompt < 2:
        raise JobError("generation.samples_per_prompt is 1, but grpo compares a group: set it to 2 or more.")
    if turn_gamma != 1 and advantage_level != "turn":
        raise JobError("algorithm.turn_gamma discounts from turn to turn, so it needs advantage_level: turn.")
    shortest_limit = min(each.max_new_tokens for each in generation.trained_domains)
    graph = Graph()
    policy = graph.model("actor", actor)

    rollout = policy.generate(graph.prompts, generation, max_staleness=max_staleness)
    reward = graph.reward(rollout, rewards)
    failed = graph.failed(reward)
    if dynamic_sampling:
        graph.replace_tied_groups(reward, max_batches=max_sampling_batches, on=filter_on)
    elif filter_on:
        raise JobError(
            "algorithm.filter_on says what a tie is in dynamic sampling, which is off. Turn it on."
        )
    if overlong_tokens and (not overlong_scale or overlong_tokens > shortest_limit):
        raise JobError(
            "algorithm.overlong_tokens needs an overlong_scale above 0, and at most max_new_tokens."
        )
    if overlong_scale:
        shape = partial(penalised, overlong_tokens, overlong_scale)
        inputs = [reward, failed, rollout.length, rollout.max_length]
        reward, penalty = graph.map(shape, *inputs, outputs=2, scope="group")
        graph.log("overlong_penalty", penalty)
        graph.keep("overlong_penalty", penalty)
        graph.keep("shaped_reward", reward)
    if advantage_level == "turn":
        compare = partial(compare_turns, baseline=baseline, normalize_std=normalize_std, gamma=turn_gamma)
        inputs = [graph.token_rewards(rollout, reward), rollout.turn, rollout.mask, failed]
        advantages, tied, returns, baselines, stds, by_turn = graph.map(
            compare, *inputs, outputs=6, scope="group", name="turn_advantages", remote=True
        )
        graph.keep("turn_returns", returns, mean=False)
        graph.keep("turn_baselines", baselines, mean=False)
        if normalize_std:
            graph.keep("turn_stds", stds, mean=False)
        graph.keep("turn_advantages", by_turn, mean=False)
    else:
        compare = partial(compare_samples, baseline=baseline, normalize_std=normalize_std)
        advantages, tied, baselines, std = graph.map(
            compare, reward, outputs=4, scope="group", name="group_advantages"
        )
        graph.keep("baseline", baselines)
        if normalize_std:
            graph.keep("group_std", std)
    graph.log("tied_groups", tied)

    extra = {}
    if not kl_coef and not entropy_coef:
        # An advantage of 0 then gives no gradient.
        extra["needed"] = advantages
    if kl_coef:
        extra["ref"] = graph.reference(policy, ref).infer(rollout)
        log_kl(rollout, extra["ref"])
    loss = PolicyLoss(
        clip=clip,
        clip_high=clip_high,
        ratio=ratio,
        reduction=reduction,
        max_tokens=generation.max_new_tokens,
        kl_coef=kl_coef,
        importance_cap=importance_cap_for(importance_cap, max_staleness, generation),
        importance_floor=importance_floor,
        importance_level=importance_level,
        kl_estimator=kl_estimator,
        surrogate=surrogate,
        dual_clip=dual_clip,
        sapo_tau=sapo_tau,
        entropy_coef=entropy_coef,
    )
    trained = rollout.without(rollout.truncated) if mask_truncated else rollout
    train_policy(trained, loss, advantages, minibatches=minibatches, epochs=update_epochs, **extra)
    return graph


def compare_samples(
    rewards: Tensor, baseline: Baseline, normalize_std: bool
) -> tuple[Tensor, bool, list[float], float]:
    """What `group_advantages` gives, and then what `group_baselines` does."""
    advantages, tied = group_advantages(rewards, baseline, normalize_std)
    baselines, std = group_baselines(rewards, baseline)
    return advantages, tied, baselines.tolist(), std


def compare_turns(rewards: Tensor, turns: Tensor, mask: Tensor, failed: Tensor, **options: Any) -> tuple:
    """What `turn_advantages` gives, and then each sample's returns, baselines, deviations and advantages [turns]."""
    terms = turn_terms(rewards, turns, mask, failed, **options)
    counts = terms.reached.sum(1).tolist()
    by_sample = []
    for term in (terms.returns, terms.baselines, terms.stds, terms.advantages):
        by_sample.append(list(term[terms.reached].split(counts)))
    return terms.token_advantages, not terms.token_advantages.any(), *by_sample


def penalised(
    buffer_tokens: int | None, scale: float, reward: Tensor, failed: Tensor, lengths: Tensor, limits: Tensor
) -> tuple[Tensor, Tensor]:
    """A group's rewards with the penalty for overlong responses, and that penalty. All tensors are [samples]."""
    max_tokens = int(limits[0])
    penalty = overlong_penalty(lengths, max_tokens, buffer_tokens or max(1, max_tokens // 5), scale)
    return rank_failures_last(reward + penalty, failed), penalty
