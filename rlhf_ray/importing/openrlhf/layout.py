"""How OpenRLHF's flags place a job on its GPUs, and how to write another placement in them."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pydantic import PositiveInt

from planner.search.hand_layouts import GENERATION, HandLayout

from ..draft import JobDraft
from ..peer_settings import PeerSettings
from ..project import ImportedProject
from .models import has_own_rewards


def import_layout(draft: JobDraft) -> ImportedProject:
    settings = draft.settings
    meshes = _assign_devices(draft)
    devices = max(mesh.stop for mesh in meshes.values())
    # A node is taken to have 8 GPUs, unless one role has more on it.
    per_node = min(devices, max(8, settings.peek("actor.num_gpus_per_node", PositiveInt)))
    if settings.peek("actor.num_nodes", PositiveInt) > 1:
        per_node = settings.peek("actor.num_gpus_per_node", PositiveInt)
    nodes = math.ceil(devices / per_node)
    remark = f"the {devices} GPUs of all roles and engines"
    draft.set("cluster.nodes", nodes, remark=remark)
    draft.set("cluster.devices_per_node", per_node, remark=remark)

    stage = settings.peek("ds.zero_stage", int)
    layout = HandLayout(
        generation_tp=settings.peek("vllm.tensor_parallel_size", PositiveInt),
        memory_share=settings.peek("vllm.gpu_memory_utilization", float),
        tp=settings.peek("ds.tensor_parallel_size", PositiveInt),
        cp=settings.peek("ds.ring_attn_size", PositiveInt),
        zero=1 if stage == 2 else stage,
        micro_batch_samples=settings.peek("train.micro_batch_size", PositiveInt),
        recompute=settings.peek("actor.gradient_checkpointing_enable", bool),
        offload=settings.peek("ds.enable_sleep", bool),
        optimizer_on_host=settings.peek("ds.adam_offload", bool),
        engine_sleeps=settings.peek("vllm.enable_sleep", bool),
        offloads_frozen=settings.peek("ref.offload", bool),
    )
    if settings.peek("train.dynamic_batch_enable", bool):
        layout = replace(layout, micro_batch_tokens=settings.peek("train.max_tokens_per_gpu", PositiveInt))
    colocating_keys = ""
    if any(len(mesh) < nodes * per_node for mesh in meshes.values()):
        layout = replace(layout, meshes=meshes)
        colocating_keys = _write_colocation(settings, meshes, nodes, per_node)
    caveat = "ZeRO 2 is priced as ZeRO 1, which holds more gradients." if stage == 2 else ""
    # With async training, OpenRLHF keeps its engines apart.
    keys = {} if settings.peek("train.async_enable", bool) else _list_layout_keys(settings, nodes * per_node)
    return ImportedProject(draft, layout, keys, colocating_keys, caveat)


def _assign_devices(draft: JobDraft) -> dict[str, range]:
    """By role, for those that this job has."""
    settings = draft.settings
    sizes = {}
    roles = {
        "actor": True,
        "ref": "algorithm.kl_coef" in draft.entries and draft.entries["algorithm.kl_coef"].value > 0,
        "critic": draft.entries["algorithm.name"].value == "ppo",
        "reward": not has_own_rewards(draft),
    }
    for role, exists in roles.items():
        if exists:
            nodes = settings.peek(f"{role}.num_nodes", PositiveInt)
            sizes[role] = nodes * settings.peek(f"{role}.num_gpus_per_node", PositiveInt)
    engines = settings.peek("vllm.num_engines", int | None) or 0
    sizes[GENERATION] = engines * settings.peek("vllm.tensor_parallel_size", PositiveInt)

    hosts = {}
    if settings.peek("train.colocate_actor_ref", bool):
        hosts["ref"] = "actor"
    if settings.peek("train.colocate_critic_reward", bool):
        hosts["reward"] = "critic"
    if settings.peek("train.colocate_all", bool):
        hosts = dict.fromkeys(("ref", "critic", "reward"), "actor")
    if not engines or (
        settings.peek("train.colocate_all", bool) and not settings.peek("train.async_enable", bool)
    ):
        hosts[GENERATION] = "actor"
    meshes: dict[str, range] = {}
    first_free = 0
    for role, size in sizes.items():
        if hosts.get(role) in meshes:
            meshes[role] = meshes[hosts[role]]
        else:
            meshes[role] = range(first_free, first_free + size)
            first_free += size
    return meshes


def _write_colocation(settings: PeerSettings, meshes: dict[str, range], nodes: int, per_node: int) -> str:
    spell = settings.spell
    words = [spell("train.colocate_all")]
    for role in meshes:
        if role != GENERATION:
            words += [
                spell(f"{role}.num_nodes"),
                str(nodes),
                spell(f"{role}.num_gpus_per_node"),
                str(per_node),
            ]
    return " ".join(words)


def _list_layout_keys(settings: PeerSettings, devices: int) -> dict[str, Callable[[Any], str]]:
    spell = settings.spell
    return {
        "generation_tp": lambda tp: (
            f"{spell('vllm.tensor_parallel_size')} {tp} {spell('vllm.num_engines')} {devices // tp}"
        ),
        "memory_share": lambda share: f"{spell('vllm.gpu_memory_utilization')} {share}",
        "engine_sleeps": _switch(spell("vllm.enable_sleep")),
        "micro_batch_tokens": lambda tokens: (
            f"{spell('train.dynamic_batch_enable')} {spell('train.max_tokens_per_gpu')} {tokens}"
        ),
        "zero": lambda stage: f"{spell('ds.zero_stage')} {stage}",
        "recompute": _switch(spell("actor.gradient_checkpointing_enable")),
        "offload": _switch(spell("ds.enable_sleep")),
    }


def _switch(flag: str) -> Callable[[bool], str]:
    return lambda is_on: flag if is_on else f"(without {flag})"
