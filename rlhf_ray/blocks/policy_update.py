"""Adds the update of a policy to a graph."""

from dataclasses import replace
from typing import Any

from ..graph.handles import Rollout
from ..graph.nodes import RoundedTraining, Value
from ..settings import Generation
from .policy_loss import PolicyLoss

IMPORTANCE_CAP = 2.0


def importance_cap_for(
    cap: float | None, max_staleness: int, generation: Generation | None = None
) -> float | None:
    """Returns the job's own `cap` or, if it has none and its samples are off-policy, a cap of 2.

    They are off-policy if they may be stale, or if `generation` quantises its cache or its weights.
    """
    off_policy = max_staleness or (generation and generation.fp8_keys)
    return IMPORTANCE_CAP if cap is None and off_policy else cap


def train_policy(
    rollout: Rollout,
    loss: PolicyLoss,
    advantages: Value,
    *,
    minibatches: int = 1,
    epochs: int = 1,
    **options: Any,
) -> None:
    """Adds the train call of the model that drew a rollout, with the cheapest old log-probs that are exact.

    With one update a step, they are the trainer's own, so the ratio is 1. With more, the sampler's serve in float32.
    In bfloat16 rounding alone would move the ratio, so the trainer computes its own before it updates. A loss with
    an `importance_cap` takes them from a call of their own, `<role>_inf`.

    Outside float32, a loss without one gets a cap of 2, which corrects for a sampler that rounds otherwise than the
    trainer, as vLLM does. A cap of 0 turns that off.

    Args:
        rollout: What to train on.
        loss: Its settings.
        advantages: One for each sample, or for each token.
        minibatches: As in `train`.
        epochs: As in `train`.
        **options: `ref`, the reference model's log-probs; and `needed` and `skip`, as in `train`.

    Raises:
        JobError: The model is frozen, or has a train call already.
    """
    graph = rollout.model.graph
    graph.keep("advantage", advantages)
    if minibatches * epochs > 1:
        if loss.importance_cap:
            options["old"] = rollout.model.infer(rollout)
            graph.definition.mark_off_policy(options["old"])
        else:
            options["old"] = rollout.logprobs
    rollout.model.train(
        loss,
        rollout,
        unit=loss.unit,
        minibatches=minibatches,
        epochs=epochs,
        advantages=advantages,
        sampled=rollout.logprobs,
        **options,
    )
    rounded = RoundedTraining(
        loss=replace(loss, importance_cap=IMPORTANCE_CAP) if loss.importance_cap is None else loss,
        old_argument="old" if options.get("old") == rollout.logprobs else None,
    )
    graph.definition.set_rounded_training(rollout.model.role, rounded)
