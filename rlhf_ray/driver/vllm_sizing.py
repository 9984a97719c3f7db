"""The settings of a replica's vLLM engine, large enough for each call that shares it."""

from planner.dataflow.graph import Dataflow
from planner.dataflow.tasks import ReplicaSpec
from planner.engines.drafting import longest_draft
from planner.engines.rollouts import vllm_sequences
from planner.engines.vllm import engine_layout
from planner.plan import Plan

from ..engines.vllm.settings import VllmSettings
from ..errors import JobError
from ..experiment import engine_choice
from ..experiment.prepared_graph import PreparedGraph


def vllm_settings(
    prepared: PreparedGraph, replica: ReplicaSpec, flow: Dataflow, plan: Plan, dtype: str
) -> VllmSettings:
    resolved = prepared.resolved
    spec = resolved.specs[replica.model]
    samplings = [prepared.samplings[name] for name in replica.calls]
    placements = [plan.calls[name] for name in replica.calls]
    tokens = _longest_sequence(prepared, replica)
    may_stop_early = any(sampling.min_new_tokens < sampling.max_new_tokens for sampling in samplings)
    sequences = max(
        vllm_sequences(spec.shape, flow.call(name).work, plan.calls[name], may_stop_early)
        for name in replica.calls
    )
    call = flow.call(replica.name)
    if call.fp8_weights and dtype == "float32":
        raise JobError("generation.weight_dtype is fp8, but the job computes in float32. Use bfloat16.")
    schedules = [plan.draft_schedules.get(name, ()) for name in replica.calls]
    return VllmSettings(
        spec=spec,
        dtype=dtype,
        layout=engine_layout(replica.layout),
        vocab=samplings[0].vocab or spec.shape.vocab,
        max_tokens=min(tokens, spec.shape.max_positions or tokens),
        max_sequences=sequences,
        kv_cache_tokens=max(placement.kv_cache_tokens or sequences * tokens for placement in placements),
        micro_batch_tokens=max(placement.micro_batch_tokens for placement in placements),
        trained=replica.model in resolved.trained,
        fp8_cache=call.fp8_cache,
        records_routes=any(sampling.records_routes for sampling in samplings),
        returns_masks=any(engine_choice.needs_masks(resolved, name) for name in replica.calls),
        fp8_weights=call.fp8_weights,
        placeholder_ids=samplings[0].placeholder_ids,
        sees_images=any(flow.call(name).work.images for name in replica.calls),
        drafter=resolved.drafters[replica.name] if call.active_drafter else None,
        draft_schedule=max(schedules, key=longest_draft),
    )


def _longest_sequence(prepared: PreparedGraph, replica: ReplicaSpec) -> int:
    resolved = prepared.resolved
    lengths = []
    for node in (*resolved.samplers, *resolved.eval_samplers):
        if node.name in replica.calls:
            longest = prepared.longest_prompt + node.generation.episode_tokens
            lengths.append(min(longest, node.generation.max_total_tokens or longest))
    for judge in resolved.judges:
        if judge.name in replica.calls:
            lengths.append(prepared.max_question_tokens(judge) + judge.generation.max_new_tokens)
    return max(lengths)
