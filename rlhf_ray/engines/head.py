"""Log-probs of given tokens, from a head whose vocabulary is cut over TP, a chunk of rows at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from planner.engines.builtin import CHUNK_LOGITS, KEPT_LOGITS
from planner.geometry.shards import even_split

from ..models.devices import upload
from ..models.kernels.compiling import compiled, scratch
from ..models.ops.matmul import float32_linear, gradient_sum, input_gradient, weight_gradient
from ..models.parallel.collectives import CommGroup
from .messages import SamplingParams
from .sampling import EXCLUDED, RANKED_LOGITS, count_kept, masks_any_token, restrict_, softcapped

_CACHED_LOGITS = 2**19  # that a CPU takes through all the passes of a softmax at a time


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
        sampling: SamplingParams,
        *,
        vocab: int,
        tp: CommGroup,
        softcap: float | None,
        entropy: bool,
        device: torch.device,
    ) -> None:
        self.total_vocab, self.vocab = vocab, even_split(vocab, tp.size, tp.rank)
        local = upload(targets, device, torch.long)[:, None] - self.vocab.start
        self.columns = local.clamp(0, len(self.vocab) - 1)
        self.here = self.columns == local  # [rows, 1]: the target's column is on this rank
        self.early = upload(steps < sampling.min_new_tokens, device)
        self.kept, self.sampling, self.tp = kept, sampling, tp
        self.softcap, self.entropy, self.scale = softcap, entropy, 1 / (sampling.temperature or 1.0)
        self.lowest: dict[int, Tensor] = {}  # by chunk, the smallest logit that top-k and top-p keep

    def __call__(self, features: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor]:
        """Log-probs and entropies [rows]. Without a weight, the features are the logits."""
        return _Logprobs.apply(features, weight, self)

    def chunks(self) -> Iterator[slice]:
        """The same on every TP rank."""
        size = max(
            1, CHUNK_LOGITS["cpu" if self.columns.is_cpu else "gpu"] * self.tp.size // self.total_vocab
        )
        return (slice(start, start + size) for start in range(0, len(self.columns), size))

    def raw_logits(self, features: Tensor, weight: Tensor | None) -> Tensor:
        logits = features.to(torch.float32, copy=True) if weight is None else float32_linear(features, weight)
        return softcapped(logits, self.softcap)

    def shape_(self, logits: Tensor, rows: slice) -> Tensor:
        """Apply temperature and masks, as the sampler does."""
        if self.scale != 1:
            logits.mul_(self.scale)
        if not masks_any_token(self.sampling, self.vocab):
            return logits
        columns = self.columns[rows]
        chosen = logits.gather(1, columns)
        restrict_(
            logits, self.vocab, self.sampling, self.early[rows] if self.sampling.min_new_tokens else None
        )
        if self.sampling.truncates:
            if rows.start not in self.lowest:
                self.lowest[rows.start] = self._lowest(logits, rows)
            logits.masked_fill_(logits < self.lowest[rows.start], EXCLUDED)
        return logits.scatter_(1, columns, torch.where(self.here[rows], chosen, logits.gather(1, columns)))

    def _lowest(self, logits: Tensor, rows: slice) -> Tensor:
        most = self.sampling.top_k or self.total_vocab if self.kept is None else int(self.kept[rows].max())
        most = max(1, min(most, self.total_vocab))
        size = max(1, RANKED_LOGITS // (most * self.tp.size))
        told = None if self.kept is None else upload(self.kept[rows], logits.device, torch.long)
        blocks = [slice(start, start + size) for start in range(0, len(logits), size)]
        return _joined(
            [self._edge(logits[block], most, None if told is None else told[block]) for block in blocks]
        )

    def _edge(self, logits: Tensor, most: int, told: Tensor | None) -> Tensor:
        """The last logit that is kept of the `most` largest. `told` is how many the sampler kept."""
        each = min(most, -(-self.total_vocab // self.tp.size))
        ranked = logits.topk(min(each, logits.shape[1])).values
        if self.tp.size > 1:
            ranked = functional.pad(ranked, (0, each - ranked.shape[1]), value=EXCLUDED)
            ranked = self.tp.gather(ranked[None]).transpose(0, 1).flatten(1).topk(most).values
        kept = count_kept(ranked, self.sampling) if told is None else told.clamp(1, most)
        return ranked.gather(1, kept[:, None] - 1)


class _Logprobs(torch.autograd.Function):
    """The backward pass finds the last `KEPT_LOGITS` of the logits, and computes the rest again."""

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, weight: Tensor | None, head: LogprobHead
    ) -> tuple[Tensor, Tensor]:
        local = torch.zeros(1, 4, len(features), device=features.device)
        # Under a soft cap, the backward pass needs the logits as they were before temperature and masks.
        keeps = any(ctx.needs_input_grad) and weight is not None and head.softcap is None
        ctx.head, ctx.kept, ctx.total = head, {}, gradient_sum(weight)
        for rows in head.chunks():
            logits = head.shape_(head.raw_logits(features[rows], weight), rows)
            blocks = _in_blocks(logits, head.columns[rows], head.here[rows])
            local[0, :, rows] = _joined([_statistics(x, at, here, head.entropy) for x, at, here in blocks]).T
            if keeps and (len(features) - rows.start) * len(head.vocab) <= KEPT_LOGITS:
                ctx.kept[rows.start] = logits
            del logits, blocks  # before the next chunk's are made
        peaks, chosen, mass, moment = head.tp.gather(local).unbind(1)  # each [tp, rows]
        peak, top = local[0, 0], peaks.amax(0)
        below = peaks - top
        total = (mass * below.exp()).sum(0)
        entropy = total.log() - ((moment + mass * below) * below.exp()).sum(0) / total
        ctx.save_for_backward(
            features, weight, peak, (peak - top).exp() / total, peak - top - total.log() + entropy
        )
        ctx.set_materialize_grads(False)  # most losses do not use the entropy, and then pay nothing for it
        return chosen.sum(0) - top - total.log(), entropy

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor | None, None]:
        head: LogprobHead = ctx.head
        features, weight, peak, normalizer, surprise = ctx.saved_tensors
        to_features, to_weight = torch.empty_like(features), ctx.total
        if to_weight is None and ctx.needs_input_grad[1]:
            to_weight = torch.zeros_like(weight, dtype=torch.float32)
        pull = (torch.zeros_like(peak) if grads[0] is None else grads[0])[:, None] * head.scale
        by_row = peak[:, None], -pull * normalizer[:, None], head.columns, pull * head.here
        for rows in reversed(list(head.chunks())):  # those that were kept go first, to make room
            logits, slope = ctx.kept.pop(rows.start, None), None
            if logits is None:
                logits = head.raw_logits(features[rows], weight)
                slope = None if head.softcap is None else (logits / head.softcap).square_().neg_().add_(1)
                head.shape_(logits, rows)
            own = [values[rows] for values in by_row]
            if grads[1] is None:
                grad = _logit_gradient(logits, own, slope, features.dtype)
            else:
                push = grads[1][rows, None] * head.scale * normalizer[rows, None]
                grad = _with_entropy_gradient(logits, own, push, surprise[rows, None], slope).to(
                    features.dtype
                )
            del logits, slope
            to_features[rows] = grad if weight is None else input_gradient(grad, weight)
            if ctx.needs_input_grad[1]:
                weight_gradient(grad, features[rows], weight, to_weight)
            del grad
        apart = ctx.total is None and to_weight is not None
        return to_features, to_weight.to(weight.dtype) if apart else None, None


def _in_blocks(logits: Tensor, *by_row: Tensor) -> list[tuple[Tensor, ...]]:
    """On a CPU, a few rows at a time, which stay in its cache from one pass to the next."""
    if not logits.is_cpu:
        return [(logits, *by_row)]
    rows = max(1, _CACHED_LOGITS // logits.shape[1])
    return list(zip(*(tensor.split(rows) for tensor in (logits, *by_row)), strict=True))


def _joined(blocks: list[Tensor]) -> Tensor:
    return blocks[0] if len(blocks) == 1 else torch.cat(blocks)


@compiled
def _statistics(logits: Tensor, columns: Tensor, here: Tensor, entropy: bool) -> Tensor:
    """[rows, 4]: the largest logit, the target's, and the sums of exp(x) and x exp(x) with x below the largest."""
    peak = logits.amax(-1, keepdim=True)
    shifted = logits - peak
    weights = shifted.exp()
    mass = weights.sum(-1, keepdim=True)
    moment = weights.mul_(shifted).sum(-1, keepdim=True) if entropy else torch.zeros_like(mass)
    return torch.cat([peak, torch.where(here, logits.gather(1, columns), 0), mass, moment], 1)


def _logit_gradient(logits: Tensor, by_row: list[Tensor], slope: Tensor | None, dtype: torch.dtype) -> Tensor:
    """In `dtype`, from float32 logits that it may overwrite. `slope` is that of a soft cap."""
    peak, factor, columns, pull = by_row
    if not logits.is_cpu or dtype != torch.float32:
        return _softmax_gradient(logits, peak, factor, columns, pull, slope, dtype)
    for block, peak, factor, columns, pull in _in_blocks(logits, *by_row):
        # No copy, unless it ran compiled.
        block.copy_(_softmax_gradient(block, peak, factor, columns, pull, None, dtype))
    return logits if slope is None else logits.mul_(slope)


def _with_entropy_gradient(
    logits: Tensor, by_row: list[Tensor], push: Tensor, surprise: Tensor, slope: Tensor | None
) -> Tensor:
    """The entropy H has the gradient -p (log p + H). `surprise` is log p + H at this rank's largest logit."""
    peak, factor, columns, pull = by_row
    weights = logits.sub_(peak).exp()
    grad = (
        logits.clamp_(min=-1e4)
        .add_(surprise)
        .mul_(-push)
        .add_(factor)
        .mul_(weights)
        .scatter_add_(1, columns, pull)
    )
    return grad if slope is None else grad.mul_(slope)


@compiled
def _softmax_gradient(
    logits: Tensor,
    peak: Tensor,
    factor: Tensor,
    columns: Tensor,
    pull: Tensor,
    slope: Tensor | None,
    dtype: Any,
) -> Tensor:
    """exp(logits - peak) * factor, plus `pull` in each row's column."""
    grad = scratch(logits).sub_(peak).exp_().mul_(factor)
    if torch.compiler.is_compiling():  # a scatter would end the fusion
        grad = grad + torch.where(torch.arange(grad.shape[1], device=grad.device) == columns, pull, 0)
    else:
        grad.scatter_add_(1, columns, pull)
    return (grad if slope is None else grad.mul_(slope)).to(dtype)
