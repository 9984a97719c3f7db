"""A layout as other trainers' users set it by hand: one for generation, and one for all other calls.

It is priced as the published steps of those trainers are, to which the estimator's overheads were fitted.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from ..dataflow.graph import Call, Dataflow, EngineName
from ..errors import PlanError
from ..estimator.estimate import estimate, shared_machine
from ..estimator.machine import BUILTIN
from ..estimator.memory import cache_bytes_per_token
from ..geometry.layout import Layout, Placement
from ..hardware.cluster import Cluster
from ..hardware.profiles import GIB
from ..pins import PinnedCall, check_pins
from ..plan import Plan
from .call_options import CallOptions
from .cluster_search import plan_merit

GENERATION = "generation"  # among the meshes, beside the models' roles
PREFILL_TOKENS = 8192

_DEGREES = (1, 2, 4, 8, 16, 32, 64)
_CANDIDATES: dict[str, tuple[Any, ...]] = {
    "generation_tp": _DEGREES[:5],
    "memory_share": (0.3, 0.4, 0.5, 0.6, 0.7, 0.8),
    "tp": _DEGREES[:4],
    "pp": _DEGREES[:5],
    "cp": _DEGREES[:4],
    "ep": _DEGREES,
    "zero": (1, 3),
    "micro_batch_tokens": (4096, 8192, 16384, 24576, 32768, 49152),
    "recompute": (False, True),
    "offload": (False, True),
    "engine_sleeps": (False, True),
}
# A change must gain this share of the step, so that the advice has no key that hardly matters.
LEAST_GAIN = 0.02
MOST_ROUNDS = 4


@dataclass(frozen=True)
class HandLayout:
    engine: EngineName = "vllm"
    generation_tp: int = 1
    generation_pp: int = 1
    generation_ep: int = 1
    memory_share: float = 0.8  # of a device, for the engine's weights and cache
    engine_sleeps: bool = True  # otherwise vLLM keeps that share while the other calls run
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    vpp: int = 1
    zero: int = 0
    micro_batch_tokens: int | None = None  # on each CP rank
    micro_batch_samples: int = 1  # without a number of tokens
    recompute: bool = False
    offload: bool = False  # of the trained models
    optimizer_on_host: bool = False
    offloads_frozen: bool = True
    shares_prompts: bool = False  # whether training computes a group's prompt once
    always_rescores: bool = True  # whether it takes all old log-probs in a pass of their own
    # By role, and for GENERATION. What is not named has all devices.
    meshes: Mapping[str, range] = field(default_factory=dict)


def estimate_hand_layout(flow: Dataflow, cluster: Cluster, layout: HandLayout) -> Plan:
    """Its time and memory, whether or not it fits. Raises PlanError if the model or cluster cannot be split so."""
    flow = _as_run_by_hand(flow, layout)
    placements = {call.name: _place_call(flow, cluster, call, layout) for call in flow.placed}
    check_pins({name: PinnedCall.of(placement) for name, placement in placements.items()}, flow, cluster)
    # FSDP and ZeRO 3 hold 16 bytes for each parameter where we hold 18, of which 12 are the optimizer's.
    optimizer_share = 10 / 12 if layout.zero == 3 else 1.0
    trainer = replace(BUILTIN, optimizer_share=0.0 if layout.optimizer_on_host else optimizer_share)

    def estimate_with(memory_share: float) -> Plan:
        sized = dict(placements)
        for call in flow.placed:
            if call.kind == "generate":
                sized[call.name] = _size_cache(flow, cluster, call, placements[call.name], memory_share)
        return estimate(flow, cluster, sized, engine=trainer)

    plan = estimate_with(layout.memory_share)
    is_apart = GENERATION in layout.meshes and layout.meshes[GENERATION] != layout.meshes["actor"]
    if layout.engine != "vllm" or layout.engine_sleeps or is_apart:
        return plan
    share_gib = layout.memory_share * cluster.hardware.memory_gib
    return replace(plan, peak_memory_gib=tuple(peak + share_gib for peak in estimate_with(0).peak_memory_gib))


def tune_hand_layout(
    flow: Dataflow, cluster: Cluster, start: HandLayout, fields: Collection[str]
) -> tuple[HandLayout, Plan] | None:
    """The best colocated layout that changing one of those fields at a time leads to. None if that does not fit."""
    best = replace(start, meshes={})
    plans: dict[str, Plan | None] = {}

    def judge(layout: HandLayout) -> tuple[float, float, float]:
        if repr(layout) not in plans:
            plans[repr(layout)] = None
            with suppress(PlanError):
                plans[repr(layout)] = estimate_hand_layout(flow, cluster, layout)
        plan = plans[repr(layout)]
        return plan_merit(plan) if plan else (float("inf"), 0.0, 0.0)

    for _ in range(MOST_ROUNDS):
        before = best
        for name in fields:
            changed = min(
                (replace(best, **{name: value}) for value in _list_candidates(flow, name)), key=judge
            )
            *fill, seconds = judge(changed)
            if (*fill, seconds / (1 - LEAST_GAIN)) < judge(best):
                best = changed
        if best == before:
            break
    plan = plans.get(repr(best))
    return (best, plan) if plan and plan.fits else None


def _list_candidates(flow: Dataflow, name: str) -> tuple[Any, ...]:
    if name != "micro_batch_tokens":
        return _CANDIDATES[name]
    # Other trainers refuse a budget that a sequence could exceed.
    longest = max(call.work.max_prompt_tokens + call.work.max_response_tokens for call in flow.placed)
    return (longest, *[tokens for tokens in _CANDIDATES[name] if tokens > longest])


def _as_run_by_hand(flow: Dataflow, layout: HandLayout) -> Dataflow:
    flow = flow.without_drafters()
    rescored = {call.model for call in flow.placed if call.kind == "infer" and not call.base_only}
    for call in flow.placed:
        work = call.work
        if call.kind == "generate":
            flow = flow.with_call(replace(call, engine=layout.engine))
            continue
        if not layout.shares_prompts and not call.is_tower:
            work = replace(work, groups=work.sequences, group_size=1, common_tokens=0)
        if call.kind == "train" and call.model not in rescored and layout.always_rescores:
            # We need none for the first update, whose ratio is 1.
            work = replace(work, old_passes=min(work.minibatches, work.old_passes + 1))
        flow = flow.with_call(replace(call, work=work))
    return flow


def _place_call(flow: Dataflow, cluster: Cluster, call: Call, layout: HandLayout) -> Placement:
    everywhere = range(cluster.size)
    if call.kind == "generate":
        devices = layout.meshes.get(GENERATION, everywhere)
        split = _split_devices(
            devices, layout.generation_tp, layout.generation_pp, 1, layout.generation_ep, 1
        )
        return Placement(devices, split, micro_batch_tokens=PREFILL_TOKENS, queue=False)
    if call.is_tower:
        devices = layout.meshes.get("actor", everywhere)
        return Placement(devices, Layout(dp=len(devices)))
    devices = layout.meshes.get(str(call.model), everywhere)
    ep = layout.ep if flow.shape(call).experts else 1
    is_trained = flow.trainer(str(call.model)) is not None
    tokens = layout.micro_batch_samples * round(call.work.prompt_tokens + call.work.response_tokens)
    if layout.micro_batch_tokens:
        tokens = layout.micro_batch_tokens * layout.cp
    return Placement(
        devices,
        _split_devices(devices, layout.tp, layout.pp, layout.cp, ep, layout.vpp if layout.pp > 1 else 1),
        zero=layout.zero if call.kind == "train" or layout.zero == 3 else 0,
        micro_batch_tokens=tokens,
        recompute=layout.recompute and call.kind == "train",
        sequence_parallel=layout.tp > 1,
        offload=layout.offload if is_trained else layout.offloads_frozen,
    )


def _split_devices(devices: range, tp: int, pp: int, cp: int, ep: int, vpp: int) -> Layout:
    replica = tp * pp * cp
    if len(devices) % replica:
        raise PlanError(f"A replica takes {replica} devices, which does not divide {len(devices)}.")
    return Layout(len(devices) // replica, tp, pp, cp, ep, vpp)


def _size_cache(
    flow: Dataflow, cluster: Cluster, call: Call, base: Placement, memory_share: float
) -> Placement:
    """The cache has what the weights and the engine's process leave of the engine's share of memory."""
    machine = shared_machine(cluster, None, cluster.devices_per_node, BUILTIN)
    fixed = {"queue": False, "micro_batch_tokens": PREFILL_TOKENS}
    options = CallOptions(machine, flow.models[str(call.model)], call, base, fixed)
    share_bytes = memory_share * cluster.hardware.memory_gib * GIB - options.engine_bytes
    free_bytes = share_bytes - options.held.weights + options.staging_bytes
    option = options.within(free_bytes)
    placement = option.placement
    if call.engine != "vllm" or option.working_bytes >= free_bytes:
        return placement
    # vLLM takes all of its share, however little cache the samples need.
    stages = [stage for stage, _ in options.part.kinds]
    token_bytes = max(
        cache_bytes_per_token(options.machine, options.part, stage, call.work, placement) for stage in stages
    )
    spare_tokens = int((free_bytes - option.working_bytes) / max(token_bytes, 1))
    return replace(placement, kv_cache_tokens=(placement.kv_cache_tokens or 0) + spare_tokens)
