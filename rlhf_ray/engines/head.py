"""Log-probs of given tokens, from a head whose vocabulary is cut over TP, a chunk of rows at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from planner.machine import CHUNK_LOGITS, KEPT_LOGITS
from planner.shards import split

from ..models.collectives import Group
from ..models.matmul import gradient_sum, input_gradient, linear, weight_gradient
from .messages import Sampling
from .sampling import EXCLUDED, count_kept, restrict_, softcapped, truncates


class LogprobHead:
    """Scores `targets` [rows] under the distribution that they were drawn from.

    `steps` is each target's place in its response. A target is always in the support, so that rounding at
    the edge of top-k cannot make its log-prob infinite.
    """

    def __init__(
        self,
        targets: np.ndarray,
        steps: np.ndarray,
        kept: np.ndarray | None,
        sampling: Sampling,
        *,
        vocab: int,
        tp: Group,
        softcap: float | None,
        entropy: bool,
        device: torch.device,
    ) -> None:
        self.total_vocab, self.vocab = vocab, split(vocab, tp.size, tp.rank)
        local = torch.as_tensor(targets, dtype=torch.long, device=device)[:, None] - self.vocab.start
        self.columns = local.clamp(0, len(self.vocab) - 1)
        self.here = self.columns == local  # [rows, 1]: the target's column is on this rank
        self.early = torch.as_tensor(steps < sampling.min_new_tokens, device=device)
        self.kept, self.sampling, self.tp = kept, sampling, tp
        self.softcap, self.entropy, self.scale = softcap, entropy, 1 / (sampling.temperature or 1.0)
        self.lowest: dict[int, Tensor] = {}  # by chunk, the smallest logit that top-k and top-p keep

    def __call__(self, features: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor]:
        """Log-probs and entropies [rows]. Without a weight, the features are the logits."""
        return _Logprobs.apply(features, weight, self)

    def chunks(self) -> Iterator[slice]:
        """The same on every TP rank."""
        size = max(1, CHUNK_LOGITS[self.columns.device.type] * self.tp.size // self.total_vocab)
        return (slice(start, start + size) for start in range(0, len(self.columns), size))

    def raw_logits(self, features: Tensor, weight: Tensor | None) -> Tensor:
        logits = features.to(torch.float32, copy=True) if weight is None else linear(features, weight).float()
        return softcapped(logits, self.softcap)

    def shape_(self, logits: Tensor, rows: slice) -> Tensor:
        """Apply temperature and masks, as the sampler does."""
        if self.scale != 1:
            logits.mul_(self.scale)
        columns = self.columns[rows]
        chosen = logits.gather(1, columns)
        restrict_(
            logits, self.vocab, self.sampling, self.early[rows] if self.sampling.min_new_tokens else None
        )
        if truncates(self.sampling):
            if rows.start not in self.lowest:
                self.lowest[rows.start] = self._lowest(logits, rows)
            logits.masked_fill_(logits < self.lowest[rows.start], EXCLUDED)
        return logits.scatter_(1, columns, torch.where(self.here[rows], chosen, logits.gather(1, columns)))

    def _lowest(self, logits: Tensor, rows: slice) -> Tensor:
        most = self.sampling.top_k or self.total_vocab if self.kept is None else int(self.kept[rows].max())
        most = min(most, self.total_vocab)
        each = min(most, -(-self.total_vocab // self.tp.size))
        ranked = logits.topk(min(each, logits.shape[1])).values
        if self.tp.size > 1:
            ranked = functional.pad(ranked, (0, each - ranked.shape[1]), value=EXCLUDED)
            ranked = self.tp.gather(ranked[None]).transpose(0, 1).flatten(1).topk(most).values
        if self.kept is None:
            kept = count_kept(ranked, self.sampling)
        else:
            kept = torch.as_tensor(self.kept[rows], dtype=torch.long, device=logits.device).clamp(1, most)
        return ranked.gather(1, kept[:, None] - 1)


class _Logprobs(torch.autograd.Function):
    """The backward pass needs exp(logits). It finds the last `KEPT_LOGITS` of them, and computes the rest again."""

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, weight: Tensor | None, head: LogprobHead
    ) -> tuple[Tensor, Tensor]:
        local = torch.zeros(1, 4, len(features), device=features.device)
        peak, chosen, mass, moment = local[0]
        # Under a soft cap, the backward pass needs the logits themselves.
        keeps = any(ctx.needs_input_grad) and weight is not None and head.softcap is None
        ctx.head, ctx.kept, ctx.total = head, {}, gradient_sum(weight)
        for rows in head.chunks():
            logits = head.shape_(head.raw_logits(features[rows], weight), rows)
            peak[rows] = logits.amax(-1)
            chosen[rows] = torch.where(head.here[rows], logits.gather(1, head.columns[rows]), 0)[:, 0]
            logits.sub_(peak[rows, None])
            weights = logits.exp() if head.entropy else logits.exp_()
            mass[rows] = weights.sum(-1)
            if head.entropy:
                moment[rows] = logits.mul_(weights).sum(-1)
            if keeps and (len(features) - rows.start) * len(head.vocab) <= KEPT_LOGITS:
                ctx.kept[rows.start] = weights
            del logits, weights  # before the next chunk's are made
        peaks, chosen, mass, moment = head.tp.gather(local).unbind(1)  # each [tp, rows]
        top = peaks.amax(0)
        below = peaks - top
        total = (mass * below.exp()).sum(0)
        entropy = total.log() - ((moment + mass * below) * below.exp()).sum(0) / total
        ctx.save_for_backward(features, weight, peak, (peak - top).exp() / total)
        ctx.mark_non_differentiable(entropy)
        return chosen.sum(0) - top - total.log(), entropy

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor | None, None]:
        head: LogprobHead = ctx.head
        features, weight, peak, normalizer = ctx.saved_tensors
        to_features, to_weight = torch.empty_like(features), ctx.total
        for rows in reversed(list(head.chunks())):  # those that were kept go first, to make room
            grad, slope = ctx.kept.pop(rows.start, None), None
            if grad is None:
                grad = head.raw_logits(features[rows], weight)
                slope = None if head.softcap is None else (grad / head.softcap).square_().neg_().add_(1)
                head.shape_(grad, rows).sub_(peak[rows, None]).exp_()
            pull = grads[0][rows, None] * head.scale
            grad.mul_(-pull * normalizer[rows, None])
            grad.scatter_add_(1, head.columns[rows], pull * head.here[rows])
            grad = (grad if slope is None else grad.mul_(slope)).to(features.dtype)
            to_features[rows] = grad if weight is None else input_gradient(grad, weight)
            if ctx.needs_input_grad[1]:
                to_weight = weight_gradient(grad, features[rows], weight, to_weight).float()
        if ctx.total is not None or not ctx.needs_input_grad[1]:
            return to_features, None, None
        return (
            to_features,
            torch.zeros_like(weight) if to_weight is None else to_weight.to(weight.dtype),
            None,
        )
