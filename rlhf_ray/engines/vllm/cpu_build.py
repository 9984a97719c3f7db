"""Mends for vLLM's CPU build, made inside the engine's process. The makers' build for GPUs needs none of them."""

from collections.abc import Callable
from functools import cache, partialmethod
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@cache
def mend_cpu_build() -> None:
    """Before an engine starts."""
    _mend_drafting()
    _mend_layouts()


def repack_experts(model: Any) -> None:
    """After an update. The CPU build leaves this out, and would misread them."""
    for module in model.modules():
        if hasattr(module, "w13_weight"):
            module.quant_method.moe_kernel.fused_experts.process_weights_after_loading(module)


def _mend_drafting() -> None:
    """The first two change the distribution, and the others only the speed."""
    from vllm.config import SpeculativeConfig
    from vllm.v1.sample import rejection_sampler
    from vllm.v1.spec_decode import draft_model

    rejection_sampler.expand_batch_to_tokens = _expand_batch_to_tokens
    _wrap_method(rejection_sampler.RejectionSampler, "forward", _let_last_token_stop)
    draft_model.get_model = _load_small_model
    SpeculativeConfig._maybe_override_draft_max_model_len = _target_positions  # noqa: SLF001


def _mend_layouts() -> None:
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
    from vllm.v1.worker.cpu_model_runner import CPUModelRunner

    # Its collectives through /dev/shm leave files behind, and spin on cores that the workers share.
    CpuCommunicator._all_group_ranks_share_shm_group_name = lambda _: False  # noqa: SLF001
    CpuCommunicator.all_gatherv = _gather_rows
    CpuCommunicator.reduce_scatterv = _sum_own_rows
    _wrap_method(CPUUnquantizedExperts, "apply", _run_own_experts)
    _wrap_method(CPUModelRunner, "load_model", _load_with_stage_inputs)


def _wrap_method(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    """After `self`, the wrapper gets the method that it replaces."""
    setattr(owner, name, partialmethod(wrapper, getattr(owner, name)))


def _expand_batch_to_tokens(
    values: Tensor, ends: Tensor, tokens: int, replace_from: int = 0, replace_to: int = 0
) -> Tensor:
    """From a value for each request, one for each of its drafts. vLLM's own loses temperatures, top-k and top-p."""
    counts = torch.diff(ends, prepend=ends.new_zeros(1))
    replaced = values.masked_fill(values == replace_from, replace_to)
    return replaced.repeat_interleave(counts, output_size=tokens)


def _let_last_token_stop(
    sampler: Any, forward: Callable[..., Any], drafts: Any, draft_probs: Any, logits: Tensor, sampling: Any
) -> Any:
    """For the token after the drafts, vLLM's `min_tokens` does not count those drafts."""
    (processor,) = (each for each in sampling.logitsprocs.non_argmax_invariant if hasattr(each, "min_toks"))
    rows, stop_ids = processor.logits_slice
    still_short = [
        row
        for row, (least, drawn, *_) in processor.min_toks.items()
        if len(drawn) + drafts.num_draft_tokens[row] < least
    ]
    masked = torch.isin(rows, torch.tensor(still_short, dtype=rows.dtype))
    processor.logits_slice = rows[masked], stop_ids[masked]
    try:
        return forward(sampler, drafts, draft_probs, logits, sampling)
    finally:
        processor.logits_slice = rows, stop_ids


def _load_small_model(*, vllm_config: Any, prefix: str) -> Any:
    """vLLM would load it as it does the target, which is with random weights."""
    from vllm.model_executor.model_loader import get_model

    load_config = vllm_config.speculative_config.draft_load_config
    return get_model(vllm_config=vllm_config, prefix=prefix, load_config=load_config)


def _target_positions(_asked: int | None, _drafter_positions: int, target_positions: int) -> int:
    """A head would draft only up to the positions that its config states, which are often 2,048."""
    return target_positions


def _gather_rows(
    communicator: Any, own: Tensor | list[Tensor], dim: int = 0, sizes: list[int] | None = None
) -> Tensor | list[Tensor]:
    """Rank `n` brings `sizes[n]` rows. Without `sizes`, all bring as many."""
    if isinstance(own, list):
        return [torch.as_tensor(_gather_rows(communicator, each, dim, sizes)) for each in own]
    sizes = sizes or [len(own)] * communicator.world_size
    gathered = own.new_zeros(sum(sizes), *own.shape[1:])
    gathered.split(sizes)[communicator.rank_in_group].copy_(own)
    dist.all_reduce(gathered, group=communicator.device_group)
    return gathered


def _sum_own_rows(communicator: Any, terms: Tensor, dim: int = 0, sizes: list[int] | None = None) -> Tensor:
    summed = terms.clone()
    dist.all_reduce(summed, group=communicator.device_group)
    return summed.split(sizes or len(terms) // communicator.world_size, dim)[communicator.rank_in_group]


def _run_own_experts(
    kernel: Any,
    apply: Callable[..., None],
    *,
    topk_ids: Tensor,
    topk_weights: Tensor,
    expert_map: Tensor | None,
    **others: Any,
) -> None:
    """Its kernel takes every expert for one of this rank's. Those of other ranks get no weight here."""
    if expert_map is not None:
        local_ids = expert_map[topk_ids]
        topk_weights = topk_weights * (local_ids >= 0)
        topk_ids = local_ids.clamp(min=0).to(topk_ids.dtype)
    apply(kernel, topk_ids=topk_ids, topk_weights=topk_weights, expert_map=None, **others)


def _load_with_stage_inputs(runner: Any, load_model: Callable[..., None], **options: Any) -> None:
    """vLLM makes the buffer for what the stage before sends in a warm-up, which an uncompiled model skips."""
    load_model(runner, **options)
    if runner.parallel_config.pipeline_parallel_size > 1:
        runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(
            batch_size=runner.max_num_tokens, dtype=runner.dtype, device=runner.device
        )
