"""Whole steps of GRPO that others have published, and their price under the planner's own estimator.

A step has the peer's layout, and does what a peer does beyond our runtime: it has a pass for the old log-probs,
computes each sample's prompt, and brings all of the model to each device that generates.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from planner.dataflow.graph import Call, CallWorkload, Dataflow, DataflowModel
from planner.estimator.engine_costs import BuiltinCosts
from planner.estimator.estimate import estimate, shared_machine
from planner.estimator.machine import BUILTIN, EngineTraits
from planner.estimator.samples import DECODE_SECONDS, REWARD_SECONDS
from planner.estimator.transfer_time import TransferEnd
from planner.geometry.layout import Layout, Placement
from planner.hardware.cluster import Cluster
from planner.hardware.profiles import GIB, GPUS
from planner.plan import Plan
from planner.search.call_options import CallOptions

from .flows import shape
from .published import read

PHASES = ("generate", "logprobs", "train", "reshard")

_NEMO_MODELS = {"llama3.1-8b": "meta-llama/Llama-3.1-8B", "qwen3-32b": "Qwen/Qwen3-32B"}
# From NVIDIA's post on NeMo-RL 0.3 with Megatron-Core (July 2025), on H100s. The model, the GPUs, the mean response,
# generation's TP (assumed for the last two), training's degrees, and the seconds of the step and of PHASES.
_NEMO_0_3: tuple[tuple[str, int, int, int, dict[str, int], tuple[int, ...]], ...] = (
    ("meta-llama/Llama-3.1-8B", 8, 795, 1, {}, (112, 58, 18, 28, 5)),
    ("meta-llama/Llama-3.1-70B", 64, 398, 4, {"tp": 4, "pp": 4}, (147, 84, 18, 28, 14)),
    ("Qwen/Qwen3-32B", 64, 3283, 4, {"tp": 4, "pp": 2}, (213, 96, 40, 68, 7)),
    ("Qwen/Qwen3-30B-A3B", 64, 3251, 4, {"tp": 2, "ep": 8}, (167, 78, 23, 50, 12)),
)


@dataclass(frozen=True)
class PublishedStep:
    source: str
    model: str
    cluster: Cluster
    work: CallWorkload
    generate: Mapping[str, Any]  # as in whole_steps.json
    train: Mapping[str, Any]
    measured: Mapping[str, float]  # seconds of the step, and of those of PHASES that are known
    staleness: int = 0


def read_steps(folder: Path) -> list[PublishedStep]:
    """Those of whole_steps.json and rlhf_steps.csv, and NeMo-RL 0.3's."""
    steps = [_json_step(row) for row in json.loads((folder / "whole_steps.json").read_bytes())]
    for row in read(folder / "rlhf_steps.csv"):
        response = int(row["mean_gen_len"])
        degrees = {"tp": int(row["train_tp"]), "pp": int(row["train_pp"]), "recompute": "8b" in row["model"]}
        step = _nemo_step(
            _NEMO_MODELS[row["model"]], int(row["n_gpus"]), response, int(row["gen_tp"]), degrees
        )
        steps.append(
            replace(step, source="NeMo-RL 0.4 and 0.5", measured={"step": float(row["step_time_s"])})
        )
    return steps + steps_with_phases()


def steps_with_phases() -> list[PublishedStep]:
    steps = []
    for model, gpus, response, tp, degrees, seconds in _NEMO_0_3:
        step = _nemo_step(model, gpus, response, tp, degrees)
        measured = dict(zip(("step", *PHASES), seconds, strict=True))
        steps.append(replace(step, source="NeMo-RL 0.3", measured=measured))
    return steps


def plan_of(step: PublishedStep, engine: EngineTraits = BUILTIN) -> Plan:
    flow = _flow_of(step)
    return estimate(flow, step.cluster, _placements_of(step, flow, engine), engine=engine)


def predicted_seconds(step: PublishedStep, engine: EngineTraits = BUILTIN) -> dict[str, float]:
    """Of the step, and of each of PHASES."""
    plan = plan_of(step, engine)
    machine = shared_machine(step.cluster, None, step.cluster.devices_per_node, engine)
    trainer = plan.calls["train"]
    devices = plan.calls["generate"].devices
    source = TransferEnd(trainer.devices, trainer.layout, trainer.shards_weights, trainer.offload)
    everywhere = TransferEnd(devices, Layout(dp=len(devices)))
    whole_model = BuiltinCosts().fill(machine, shape(step.model), source, everywhere, routed=False)
    moving = whole_model.seconds * engine.overheads.transfers
    changing = engine.overheads.sleep_seconds + engine.overheads.handover_seconds
    return {
        "step": plan.step_seconds - plan.transfers[0].seconds + moving,
        "generate": plan.call_seconds["generate"] - changing,
        "logprobs": plan.call_seconds["old"] + plan.call_seconds["reference"],
        "train": plan.call_seconds["train"],
        "reshard": moving + changing,
    }


def _json_step(row: Mapping[str, Any]) -> PublishedStep:
    given = row["measured_seconds"]
    measured = {key: given[key] for key in ("step", *PHASES) if key in given}
    if "reference" in given:
        measured["logprobs"] = given["old_logprob"] + given["reference"]
    return PublishedStep(
        source="verl, by RLinf" if "RLinf" in row["system"] else "NeMo-RL 0.6",
        model=row["planned_as"],
        cluster=_cluster_of(row["gpu"], row["gpus"], row["gpus_per_node"], is_nemo="NeMo" in row["system"]),
        work=CallWorkload(
            groups=row["prompts"],
            group_size=row["samples_per_prompt"],
            prompt_tokens=row["mean_prompt_tokens"],
            response_tokens=row["mean_response_tokens"],
            max_response_tokens=row["max_response_tokens"],
            minibatches=row["updates_per_step"],
        ),
        generate=row["generate"],
        train=row["train"],
        measured=measured,
        staleness=row.get("staleness", 0),
    )


def _nemo_step(model: str, gpus: int, response: int, tp: int, degrees: Mapping[str, Any]) -> PublishedStep:
    """With the settings that its recipes for 4,096 tokens share."""
    return PublishedStep(
        source="",
        model=model,
        cluster=_cluster_of("h100", gpus, 8, is_nemo=True),
        work=CallWorkload(64, 32, 110, response, max_response_tokens=3986, minibatches=4),
        generate={"tp": tp, "memory_share": 0.6},
        train={"zero": 1, "recompute": False, "tokens": 4096, "offload": True, **degrees},
        measured={},
    )


def _cluster_of(gpu: str, gpus: int, per_node: int, is_nemo: bool) -> Cluster:
    """No recipe overlaps TP's collectives. NeMo-RL has Transformer Engine's attention, and verl FlashAttention-2."""
    return Cluster(
        gpus // per_node, per_node, replace(GPUS[gpu], lacks=("tp_overlap",), flash_attention_3=is_nemo)
    )


def _flow_of(step: PublishedStep) -> Dataflow:
    work = step.work
    unshared = replace(work, groups=work.sequences, group_size=1)
    scoring = CallWorkload(
        helper_seconds=work.sequences * (REWARD_SECONDS + work.response_tokens * DECODE_SECONDS)
    )
    calls = (
        Call("generate", "generate", "actor", (), ("samples",), work, step.staleness, engine="vllm"),
        Call("reward", "map", None, ("samples",), ("rewards",), scoring),
        Call("old", "infer", "actor", ("rewards",), ("old",), unshared),
        Call("reference", "infer", "reference", ("rewards",), ("reference",), unshared),
        Call("train", "train", "actor", ("old", "reference"), (), unshared),
    )
    return Dataflow(dict.fromkeys(("actor", "reference"), DataflowModel(shape(step.model))), calls)


def _placements_of(step: PublishedStep, flow: Dataflow, engine: EngineTraits) -> dict[str, Placement]:
    size = step.cluster.size
    given = step.train
    devices = range(size - given.get("gpus", size), size)
    tp, pp, cp, ep = (given.get(degree, 1) for degree in ("tp", "pp", "cp", "ep"))
    train = Placement(
        devices,
        Layout(len(devices) // (tp * pp * cp), tp, pp, cp, ep),
        zero=given["zero"],
        micro_batch_tokens=given["tokens"],
        recompute=given["recompute"],
        sequence_parallel=tp > 1,
        offload=given.get("offload", False),
    )
    infer = replace(train, zero=3 if train.zero == 3 else 0, recompute=False)
    return {
        "generate": _generation_of(step, flow, engine),
        "old": infer,
        "reference": replace(infer, offload=True),
        "train": train,
    }


def _generation_of(step: PublishedStep, flow: Dataflow, engine: EngineTraits) -> Placement:
    """Samples are dealt out in advance, and the cache has what the weights leave of the engine's share of memory."""
    given = step.generate
    devices = range(given.get("gpus", step.cluster.size))
    machine = shared_machine(step.cluster, None, step.cluster.devices_per_node, engine)
    base = Placement(devices, Layout(len(devices) // given["tp"], given["tp"]))
    fixed = {"queue": False, "micro_batch_tokens": 8192}
    options = CallOptions(machine, flow.models["actor"], flow.call("generate"), base, fixed)
    share_bytes = given.get("memory_share", 0.8) * step.cluster.hardware.memory_gib * GIB
    return options.within(share_bytes - options.held.weights + options.staging_bytes).placement
