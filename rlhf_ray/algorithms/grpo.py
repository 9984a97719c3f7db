"""GRPO (arXiv 2402.03300): a response's advantage is its reward against the others of its prompt."""

from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from ..blocks import (
    Baseline,
    KlEstimator,
    KlPlace,
    OutsideBounds,
    PolicyLoss,
    RatioLevel,
    Reduction,
    Surrogate,
    algorithm,
    importance_cap_for,
    log_kl,
    train_policy,
)
from ..errors import JobError
from ..graph.builder import Graph
from ..settings import Generation, Model, Reward
from .grpo_terms import (
    add_penalty,
    compare_samples,
    compare_turns,
    penalised,
    scale_by_batch,
    standardise_over_tokens,
    sum_kl_penalty,
)


@algorithm
def grpo(
    actor: Model,
    rewards: list[Reward],
    generation: Generation,
    ref: Model | None = None,
    *,
    kl_coef: NonNegativeFloat = 0.0,
    kl_in: KlPlace = "loss",
    kl_estimator: KlEstimator = "k3",
    kl_clip: PositiveFloat | None = None,
    kl_by_ratio: bool = False,
    baseline: Baseline = "mean",
    normalize_std: bool | Literal["batch"] = True,
    std_epsilon: PositiveFloat = 1e-4,
    normalize_advantages: bool = False,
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
    importance_outside: OutsideBounds = "mask",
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
    if advantage_level == "turn" and (normalize_advantages or normalize_std == "batch"):
        raise JobError(
            "algorithm.normalize_advantages and normalize_std: batch need advantage_level: sample."
        )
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
    extra = {}
    if kl_coef:
        extra["ref"] = graph.reference(policy, ref).infer(rollout)
        log_kl(rollout, extra["ref"])
    penalises_kl = kl_coef and kl_in == "reward"
    if penalises_kl:
        sum_kl = partial(sum_kl_penalty, kl_coef, kl_estimator, kl_clip)
        penalty = graph.map(sum_kl, rollout.logprobs, extra.pop("ref"), remote=True)
        reward = graph.map(add_penalty, reward, failed, penalty, scope="group")
        graph.keep("kl_penalty", penalty)
    if overlong_scale or penalises_kl:
        graph.keep("shaped_reward", reward)

    by_group_std = normalize_std is True
    comparison: dict[str, Any] = {
        "baseline": baseline,
        "normalize_std": by_group_std,
        "std_epsilon": std_epsilon,
    }
    if advantage_level == "turn":
        compare = partial(compare_turns, gamma=turn_gamma, **comparison)
        inputs = [graph.token_rewards(rollout, reward), rollout.turn, rollout.mask, failed]
        advantages, tied, returns, baselines, stds, by_turn = graph.map(
            compare, *inputs, outputs=6, scope="group", name="turn_advantages", remote=True
        )
        graph.keep("turn_returns", returns, mean=False)
        graph.keep("turn_baselines", baselines, mean=False)
        if by_group_std:
            graph.keep("turn_stds", stds, mean=False)
        graph.keep("turn_advantages", by_turn, mean=False)
    else:
        compare = partial(compare_samples, **comparison)
        advantages, tied, baselines, std = graph.map(
            compare, reward, outputs=4, scope="group", name="group_advantages"
        )
        graph.keep("baseline", baselines)
        if by_group_std:
            graph.keep("group_std", std)
    graph.log("tied_groups", tied)
    if normalize_std == "batch":
        scale = partial(scale_by_batch, std_epsilon)
        advantages, std = graph.map(scale, advantages, reward, outputs=2, scope="batch")
        graph.keep("batch_std", std)
    if normalize_advantages:
        inputs = [advantages, reward, rollout.length]
        advantages, mean, std = graph.map(standardise_over_tokens, *inputs, outputs=3, scope="batch")
        graph.keep("advantage_mean", mean)
        graph.keep("advantage_std", std)

    if "ref" not in extra and not entropy_coef:
        # An advantage of 0 then gives no gradient.
        extra["needed"] = advantages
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
        importance_outside=importance_outside,
        kl_estimator=kl_estimator,
        kl_clip=kl_clip,
        kl_by_ratio=kl_by_ratio,
        surrogate=surrogate,
        dual_clip=dual_clip,
        sapo_tau=sapo_tau,
        entropy_coef=entropy_coef,
    )
    trained = rollout.without(rollout.truncated) if mask_truncated else rollout
    train_policy(trained, loss, advantages, minibatches=minibatches, epochs=update_epochs, **extra)
    return graph
