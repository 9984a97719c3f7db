"""The processes that torchrun or accelerate would start for TRL, and their layout."""

from collections.abc import Callable
from typing import Any, NamedTuple

from pydantic import PositiveInt

from planner.search.hand_layouts import HandLayout

from ...cluster.discovery import local_cluster
from ...errors import JobError
from ..draft import JobDraft
from ..flags import flatten_sections, read_config_file
from ..project import ImportedProject

# The ZeRO stage of each accelerate config that TRL ships. All ask for 8 processes, which `single_gpu` does not start.
BUILT_IN_CONFIGS = {
    "multi_gpu": 0,
    "single_gpu": 0,
    "zero1": 1,
    "zero2": 2,
    "zero3": 3,
    "fsdp1": 3,
    "fsdp2": 3,
}
BUILT_IN_PROCESSES = 8


class Launch(NamedTuple):
    processes: int
    zero_stage: int


def import_launch(draft: JobDraft) -> Launch:
    """Sets the job's `cluster`. TRL's batch grows with its processes, so those decide the result too."""
    settings = draft.settings
    config_source = _find_given(draft, "accelerate_config", "config_file")
    config = _read_accelerate_config(settings.read(config_source, str)) if config_source else {}
    nodes = settings.parse("num_machines", config.get("num_machines", 1), PositiveInt)
    nodes_source = _find_given(draft, "nnodes", "num_machines")
    if nodes_source:
        nodes = settings.read(nodes_source, PositiveInt)

    source = _find_given(draft, "nproc_per_node", "num_processes") or config_source
    if config.get("distributed_type") in ("NO", False):
        processes = 1
    elif source == "nproc_per_node":
        processes = nodes * settings.read(source, PositiveInt)
    elif source == "num_processes":
        processes = settings.read(source, PositiveInt)
    elif "num_processes" in config:
        processes = settings.parse("num_processes", config["num_processes"], PositiveInt)
    else:
        here = local_cluster()
        processes = nodes * (here.size if here.hardware.kind == "gpu" else 1)
        draft.note(
            f"TRL's batch grows with its processes. As on this machine, this job takes them to be {processes}. "
            "For another number, import again with --nproc_per_node."
        )
    if processes % nodes:
        raise JobError(f"{processes} processes cannot be shared evenly among {nodes} machines.")
    remark = settings.spell(source) if source else "as TRL would start on this machine"
    draft.set("cluster.nodes", nodes, remark=settings.spell(nodes_source) if nodes_source else remark)
    draft.set("cluster.devices_per_node", processes // nodes, remark=remark)
    if settings.read("use_cpu", bool):
        draft.set("cluster.device", "cpu", "use_cpu")
    return Launch(processes, _find_zero_stage(draft, config_source, config))


def import_layout(draft: JobDraft, launch: Launch) -> ImportedProject:
    settings = draft.settings
    uses_vllm = settings.peek("use_vllm", bool)
    layout = HandLayout(
        engine="vllm" if uses_vllm else "builtin",
        generation_tp=settings.peek("vllm_tensor_parallel_size", PositiveInt) if uses_vllm else 1,
        memory_share=settings.peek("vllm_gpu_memory_utilization", float) if uses_vllm else 0.5,
        zero=1 if launch.zero_stage == 2 else launch.zero_stage,
        micro_batch_samples=settings.peek("per_device_train_batch_size", PositiveInt),
        recompute=settings.peek("gradient_checkpointing", bool | None) is not False,
        engine_sleeps=settings.peek("vllm_enable_sleep_mode", bool) or settings.peek("vllm_mode") == "server",
        offloads_frozen=False,
        always_rescores=False,
    )
    keys: dict[str, Callable[[Any], str]] = {
        "recompute": "--gradient_checkpointing {}".format,
    }
    if not (settings.peek("deepspeed") or settings.peek("fsdp")):
        keys["zero"] = lambda stage: f"--accelerate_config zero{stage} --num_processes {launch.processes}"
    caveats = []
    if not uses_vllm:
        caveats.append("transformers' generate is priced as our built-in engine, which is faster.")
    elif settings.peek("vllm_mode") == "server":
        caveats.append("The GPUs of vLLM's server are not known, so it is priced on those of the trainer.")
    else:
        keys["generation_tp"] = "--vllm_tensor_parallel_size {}".format
        keys["engine_sleeps"] = "--vllm_enable_sleep_mode {}".format
        keys["memory_share"] = "--vllm_gpu_memory_utilization {}".format
    if launch.zero_stage == 2:
        caveats.append("ZeRO 2 is priced as ZeRO 1, which holds more gradients.")
    return ImportedProject(draft, layout, keys, layout_caveat=" ".join(caveats))


def _find_given(draft: JobDraft, *names: str) -> str | None:
    """Of several names for one thing, the one that counts. The command line goes before a config file."""
    settings = draft.settings
    settings.carried.update(names)
    given = [name for name in names if settings.given.get(name) is not None]
    return min(given, key=lambda name: name in settings.from_file, default=None)


def _read_accelerate_config(name: str) -> dict[str, Any]:
    if name not in BUILT_IN_CONFIGS:
        return read_config_file(name)
    if name == "single_gpu":
        return {"distributed_type": "NO"}
    return {"num_processes": BUILT_IN_PROCESSES, "deepspeed_config": {"zero_stage": BUILT_IN_CONFIGS[name]}}


def _find_zero_stage(draft: JobDraft, config_source: str | None, config: dict[str, Any]) -> int:
    """It also refuses what the configs of accelerate and DeepSpeed would change about training."""
    settings = draft.settings
    of_accelerate = dict(flatten_sections(config))
    if of_accelerate.get("mixed_precision") in ("fp16", "fp8"):
        settings.refuse(str(config_source), "Its mixed_precision must be bf16 or no.")
    if "gradient_accumulation_kwargs" in str(settings.peek("accelerator_config")):
        settings.refuse("accelerator_config", "Give --gradient_accumulation_steps instead.")
    if settings.peek("fsdp") or of_accelerate.get("distributed_type") == "FSDP":
        return 3

    source = "deepspeed" if settings.peek("deepspeed") else str(config_source)
    deepspeed = (
        settings.peek("deepspeed") or of_accelerate.get("deepspeed_config.deepspeed_config_file") or {}
    )
    if not isinstance(deepspeed, dict):
        deepspeed = read_config_file(str(deepspeed))
    of_deepspeed = dict(flatten_sections(deepspeed))
    for name, value in of_deepspeed.items():
        is_adam = name == "optimizer.type" and str(value).lower() in ("adam", "adamw")
        if name.startswith(("optimizer.", "scheduler.")) and value != "auto" and not is_adam:
            settings.refuse(
                source, f"DeepSpeed's config sets {name}, in place of TRL's flags. Take that section out."
            )
    stage = settings.given.get("zero_stage", of_accelerate.get("deepspeed_config.zero_stage", 0))
    return settings.parse("zero_stage", of_deepspeed.get("zero_optimization.stage", stage), int)
