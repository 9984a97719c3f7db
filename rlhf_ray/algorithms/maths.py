"""Maths that algorithms share. Per-token tensors are [samples, tokens], with `mask` False in the padding."""

from ..lazy import Tensor, torch


def sample_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Each sample's mean over its tokens: [samples]."""
    return (values * mask).sum(1) / mask.sum(1).clamp(min=1)


def whiten(values: Tensor, mask: Tensor) -> Tensor:
    """Mean 0 and variance 1 over the masked entries, and 0 elsewhere."""
    if not mask.any():
        return torch.zeros_like(values)
    variance, mean = torch.var_mean(values[mask].double(), correction=0)
    return ((values - mean) / (variance.sqrt() + 1e-5)).float() * mask


def gae(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float) -> Tensor:
    """Generalised advantage estimates (arXiv 1506.02438). The episode ends with the response, cut short or not."""
    values = values * mask
    following = torch.nn.functional.pad(values[:, 1:], (0, 1))
    advantages = ((rewards + gamma * following - values) * mask).T.contiguous()
    # A scan by doubling: log2(tokens) tensor operations, where the textbook loop takes one per token.
    reach = 1
    while reach < len(advantages):
        advantages[:-reach] += (gamma * lam) ** reach * advantages[reach:]
        reach *= 2
    return advantages.T


def kl_estimate(logprobs: Tensor, ref_logprobs: Tensor) -> Tensor:
    """Schulman's k3 estimate of KL(policy, reference) at each sampled token. It is never negative."""
    log_ratio = (ref_logprobs - logprobs).clamp(max=20)
    return log_ratio.expm1() - log_ratio
