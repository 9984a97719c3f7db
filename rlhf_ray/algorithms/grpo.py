"""GRPO (arXiv 2402.03300): a response's advantage is its reward against the others of its prompt.

Dr. GRPO is `normalize_std: false, reduction: constant`. DAPO's loss is `clip_high: 0.28, reduction: token`.
RLOO is `baseline: leave_one_out, normalize_std: false, reduction: constant`. GSPO is `ratio: sequence,
reduction: sample`.
"""

from functools import partial

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from ..blocks import (
    Baseline,
    PolicyLoss,
    RatioLevel,
    Reduction,
    algorithm,
    group_advantages,
    importance_cap_for,
    log_kl,
    train_policy,
)
from ..errors import JobError
from ..graph.builder import Graph
from ..settings import Generation, Model, Reward


@algorithm
def grpo(
    actor: Model,
    rewards: list[Reward],
    generation: Generation,
    ref: Model | None = None,
    *,
    kl_coef: NonNegativeFloat = 0.0,
    baseline: Baseline = "mean",
    normalize_std: bool = True,
    reduction: Reduction = "token",
    ratio: RatioLevel = "token",
    clip: PositiveFloat = 0.2,
    clip_high: PositiveFloat | None = None,
    importance_cap: PositiveFloat | None = None,
    minibatches: PositiveInt = 1,
    update_epochs: PositiveInt = 1,
    max_staleness: NonNegativeInt = 0,
) -> Graph:
    """GRPO, and by its options Dr. GRPO, DAPO's loss, RLOO and GSPO.

    Its arguments are a job file's `models`, `rewards` and `generation`, and the options in docs/algorithms.md.
    It returns the graph of one step, and raises JobError for a wrong argument.
    """
    if "samples_per_prompt" not in generation.model_fields_set:
        generation = generation.but(samples_per_prompt=8)
    if generation.samples_per_prompt < 2:
        raise JobError("generation.samples_per_prompt is 1, but grpo compares a group: set it to 2 or more.")
    graph = Graph()
    policy = graph.model("actor", actor)

    rollout = policy.generate(graph.prompts, generation, max_staleness=max_staleness)
    reward = graph.reward(rollout, rewards)
    compare = partial(group_advantages, baseline=baseline, normalize_std=normalize_std)
    advantages, tied = graph.map(compare, reward, outputs=2, scope="group")
    graph.log("tied_groups", tied)

    if kl_coef:
        extra = {"ref": graph.reference(policy, ref).infer(rollout)}
        log_kl(rollout, extra["ref"])
    else:
        extra = {"needed": advantages}  # an advantage of 0 gives no gradient
    cap = importance_cap_for(importance_cap, max_staleness, generation)
    loss = PolicyLoss(clip, clip_high, ratio, reduction, generation.max_new_tokens, kl_coef, cap)
    train_policy(rollout, loss, advantages, minibatches=minibatches, epochs=update_epochs, **extra)
    return graph
