"""How verl's settings place a job on its GPUs, and how to write another placement in them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pydantic import PositiveInt

from planner.search.hand_layouts import HandLayout

from ..draft import JobDraft
from ..peer_settings import PeerSettings
from ..project import ImportedProject
from .arguments import find_engine
from .table import ACTOR, MODEL, ROLLOUT

MEGATRON = f"{ACTOR}.megatron"
TRANSFORMER = f"{MEGATRON}.override_transformer_config"

_HOST_OPTIMIZERS = (
    f"{ACTOR}.fsdp_config.offload_policy",
    f"{ACTOR}.veomni.enable_fsdp_offload",
    f"{ACTOR}.optim.override_optimizer_config.optimizer_cpu_offload",
)

LayoutKeys = dict[str, Callable[[Any], str]]


def import_layout(draft: JobDraft) -> ImportedProject:
    settings = draft.settings
    generation_tp = settings.peek(f"{ROLLOUT}.tensor_model_parallel_size", PositiveInt)
    generation_ep = settings.peek(f"{ROLLOUT}.expert_parallel_size", PositiveInt)
    layout = HandLayout(
        generation_tp=generation_tp,
        generation_pp=settings.peek(f"{ROLLOUT}.pipeline_model_parallel_size", PositiveInt),
        generation_ep=generation_ep if generation_ep > generation_tp else 1,
        optimizer_on_host=any(settings.peek(name, bool | None) for name in _HOST_OPTIMIZERS),
        memory_share=settings.peek(f"{ROLLOUT}.gpu_memory_utilization", float),
        engine_sleeps=settings.peek(f"{ROLLOUT}.free_cache_engine", bool),
        shares_prompts=settings.peek(f"{ACTOR}.use_prefix_grouper", bool),
    )
    if settings.peek(f"{ACTOR}.use_dynamic_bsz", bool):
        tokens = settings.peek(f"{ACTOR}.ppo_max_token_len_per_gpu", PositiveInt)
        layout = replace(layout, micro_batch_tokens=tokens)
    else:
        samples = settings.peek(f"{ACTOR}.ppo_micro_batch_size_per_gpu", PositiveInt | None)
        layout = replace(layout, micro_batch_samples=samples or 1)
    keys: LayoutKeys = {
        "generation_tp": _assign(f"{ROLLOUT}.tensor_model_parallel_size"),
        "engine_sleeps": _assign(f"{ROLLOUT}.free_cache_engine"),
        "memory_share": _assign(f"{ROLLOUT}.gpu_memory_utilization"),
        "micro_batch_tokens": lambda tokens: (
            f"{ACTOR}.use_dynamic_bsz=True {ACTOR}.ppo_max_token_len_per_gpu={tokens}"
        ),
    }
    if layout.generation_ep > 1:
        # verl ties the two to each other, and to the rollout's data_parallel_size.
        del keys["generation_tp"]
    read_trainer = _read_megatron if find_engine(settings.given) == "megatron" else _read_fsdp
    layout, trainer_keys = read_trainer(settings, layout)
    return ImportedProject(draft, layout, keys | trainer_keys)


def _read_fsdp(settings: PeerSettings, layout: HandLayout) -> tuple[HandLayout, LayoutKeys]:
    is_veomni = find_engine(settings.given) == "veomni"
    section = f"{ACTOR}.veomni" if is_veomni else f"{ACTOR}.fsdp_config"
    cp_source = (
        f"{section}.ulysses_parallel_size" if is_veomni else f"{section}.ulysses_sequence_parallel_size"
    )
    if not is_veomni and settings.is_changed(f"{ACTOR}.ulysses_sequence_parallel_size"):
        cp_source = f"{ACTOR}.ulysses_sequence_parallel_size"
    layout = replace(
        layout,
        cp=settings.peek(cp_source, PositiveInt),
        ep=settings.peek(f"{section}.expert_parallel_size", PositiveInt) if is_veomni else 1,
        zero=3,
        recompute=settings.peek(f"{MODEL}.enable_gradient_checkpointing", bool),
        offload=_offloads(settings, section),
    )
    keys: LayoutKeys = {
        "cp": _assign(cp_source),
        "recompute": _assign(f"{MODEL}.enable_gradient_checkpointing"),
        "offload": _assign(f"{section}.param_offload", f"{section}.optimizer_offload"),
    }
    if is_veomni:
        keys["ep"] = _assign(f"{section}.expert_parallel_size")
    return layout, keys


def _read_megatron(settings: PeerSettings, layout: HandLayout) -> tuple[HandLayout, LayoutKeys]:
    degrees = {
        "tp": "tensor_model_parallel_size",
        "pp": "pipeline_model_parallel_size",
        "cp": "context_parallel_size",
        "ep": "expert_model_parallel_size",
    }
    keys: LayoutKeys = {}
    for field, name in degrees.items():
        layout = replace(layout, **{field: settings.peek(f"{MEGATRON}.{name}", PositiveInt)})
        keys[field] = _assign(f"{MEGATRON}.{name}", f"actor_rollout_ref.ref.megatron.{name}")
    layout = replace(
        layout,
        vpp=settings.peek(f"{MEGATRON}.virtual_pipeline_model_parallel_size", PositiveInt | None) or 1,
        zero=1,
        recompute=settings.peek(f"{TRANSFORMER}.recompute_granularity") == "full",
        offload=_offloads(settings, MEGATRON),
    )
    keys["recompute"] = _write_megatron_recompute
    keys["offload"] = _assign(f"{MEGATRON}.param_offload", f"{MEGATRON}.optimizer_offload")
    return layout, keys


def _offloads(settings: PeerSettings, section: str) -> bool:
    return any(settings.peek(f"{section}.{name}", bool) for name in ("param_offload", "optimizer_offload"))


def _write_megatron_recompute(recompute: bool) -> str:
    values = {"granularity": "full", "method": "uniform", "num_layers": 1}
    return " ".join(
        f"++{TRANSFORMER}.recompute_{name}={value if recompute else 'null'}" for name, value in values.items()
    )


def _assign(*names: str) -> Callable[[Any], str]:
    return lambda value: " ".join(f"{name}={value}" for name in names)
