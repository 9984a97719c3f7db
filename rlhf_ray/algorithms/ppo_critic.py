"""PPO's credit assignment: rewards per token, advantages from the critic, and the critic's own loss."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..blocks import KlEstimator, clipped_value_loss, gae, kl_estimate, whiten
from ..engines.messages import Outputs
from ..util.lazy import Tensor, torch

RETURN_DECAY = 0.99995  # per step, of the running moments of returns; ReaL's value


class TokenRewards(NamedTuple):
    """Each list has an entry for each sample."""

    rewards: list[Tensor]  # [tokens]
    valid: list[Tensor]  # bool [tokens], false where its reward is missing
    shaped_rewards: list[float]  # after bias, scale and clip
    kl_penalties: list[float]  # summed over its tokens


class GaeEstimates(NamedTuple):
    """Each list has an entry for each sample."""

    advantages: list[Tensor]  # [tokens]
    targets: list[Tensor]  # [tokens], for the critic
    # Over its tokens, in the units of the rewards.
    mean_returns: list[float]
    mean_values: list[float]
    # Over the step's tokens, before the advantages are standardised.
    advantage_mean: float
    advantage_std: float


@dataclass(frozen=True)
class KlShapedRewards:
    """A KL penalty on every token, and the scaled reward on the last token of the turn that earned it."""

    scale: float
    bias: float
    clip: float | None
    kl_target: float | None
    kl_horizon: int
    kl_estimator: KlEstimator = "k1"
    kl_clip: float | None = None

    def __call__(
        self,
        reward: Tensor,
        logprobs: list[Tensor],
        ref_logprobs: list[Tensor],
        by_token: list[Tensor] | None = None,
        *,
        state: dict,
    ) -> TokenRewards:
        """From `reward` [samples], and a tensor [tokens] of each sample's log-probs, gives its rewards [tokens].

        `by_token` is from `graph.token_rewards`. Without it, all of a sample's reward comes at its last token.
        """
        lengths = [len(each) for each in logprobs]
        kl = kl_estimate(torch.cat(logprobs), torch.cat(ref_logprobs), self.kl_estimator, self.kl_clip)
        unclipped = (reward.nan_to_num() - self.bias) * self.scale
        scores = unclipped if self.clip is None else unclipped.clamp(-self.clip, self.clip)
        # A clip shrinks all of a sample's turns alike, or its last turn would pay for the others.
        scales = self.scale * torch.where(scores == unclipped, 1.0, scores / unclipped)
        rewards = list((-state["kl_coef"] * kl).split(lengths))
        kl_penalties = _sum_by_sample(rewards).tolist()
        for sample, token_rewards in enumerate(rewards):
            rest = scores[sample]
            if by_token is not None:
                earlier = by_token[sample][:-1].nan_to_num() * scales[sample]
                token_rewards[:-1] += earlier
                rest = rest - earlier.sum()
            token_rewards[-1:] += rest
        if self.kl_target is not None:  # the controller of arXiv 1909.08593, on the mean KL per token
            error = (kl.mean() / self.kl_target - 1).clamp(-0.2, 0.2).item()
            state["kl_coef"] *= 1 + error * min(1.0, len(lengths) / self.kl_horizon)
        valid = reward.isfinite().repeat_interleave(torch.tensor(lengths))
        shaped_rewards = scores.where(reward.isfinite(), torch.nan).tolist()
        return TokenRewards(rewards, list(valid.split(lengths)), shaped_rewards, kl_penalties)


@dataclass(frozen=True)
class GaeAdvantages:
    """GAE. With `normalize_values`, the critic learns returns standardised by their running moments."""

    gamma: float
    gae_lambda: float
    normalize_advantages: bool
    normalize_values: bool

    @property
    def initial_state(self) -> dict[str, float]:
        return {"return_mean": 0.0, "return_std": 1.0, "_return_weight": 0.0} if self.normalize_values else {}

    def __call__(
        self, rewards: list[Tensor], values: list[Tensor], masks: list[Tensor], state: dict
    ) -> GaeEstimates:
        """Each list has a tensor [tokens] for each sample."""
        lengths = [len(each) for each in rewards]
        mask = torch.cat(masks)
        baseline = torch.cat(values)
        if self.normalize_values:
            baseline = baseline * state["return_std"] + state["return_mean"]
        by_sample = []
        for own_rewards, own_values, own_mask in zip(rewards, baseline.split(lengths), masks, strict=True):
            (row,) = gae(own_rewards[None], own_values[None], own_mask[None], self.gamma, self.gae_lambda)
            by_sample.append(row)
        advantages = torch.cat(by_sample)
        returns = advantages + baseline
        counts = _sum_by_sample(masks)
        mean_returns = _sum_by_sample((returns * mask).split(lengths)) / counts
        mean_values = _sum_by_sample(baseline.split(lengths)) / torch.tensor(lengths)
        advantage_mean, advantage_std = _measure_moments(advantages[mask])
        if self.normalize_values and mask.any():
            _update_moments(state, returns[mask].double())
            returns = (returns - state["return_mean"]) / state["return_std"]
        if self.normalize_advantages:
            advantages = whiten(advantages, mask)
        return GaeEstimates(
            advantages=list(advantages.split(lengths)),
            targets=list((returns * mask).split(lengths)),
            mean_returns=mean_returns.tolist(),
            mean_values=mean_values.tolist(),
            advantage_mean=advantage_mean,
            advantage_std=advantage_std,
        )


def value_loss(outputs: Outputs, returns: Tensor, old: Tensor, valid: Tensor, clip: float) -> Tensor:
    assert outputs.values is not None
    return clipped_value_loss(outputs.values, old, returns, clip) * valid


def _sum_by_sample(by_token: Sequence[Tensor]) -> Tensor:
    """From a tensor [tokens] for each sample, float64 [samples]."""
    return torch.stack([each.sum(dtype=torch.float64) for each in by_token])


def _measure_moments(values: Tensor) -> tuple[float, float]:
    """The mean and the standard deviation, as `whiten` takes them."""
    if not len(values):
        return math.nan, math.nan
    std, mean = torch.std_mean(values.double(), correction=0)
    return mean.item(), std.item()


def _update_moments(state: dict, returns: Tensor) -> None:
    """Exponential moving moments, corrected for their start at zero as Adam's are."""
    weight = RETURN_DECAY * state["_return_weight"] + (1 - RETURN_DECAY)
    share = (1 - RETURN_DECAY) / weight
    square = state["return_std"] ** 2 + state["return_mean"] ** 2
    mean = (1 - share) * state["return_mean"] + share * returns.mean().item()
    square = (1 - share) * square + share * returns.square().mean().item()
    state.update(return_mean=mean, return_std=max(square - mean**2, 1e-5) ** 0.5, _return_weight=weight)
