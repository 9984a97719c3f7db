"""Rows of published measurements, turned into the planner's own calls and placements, and priced."""

from dataclasses import replace
from math import ceil
from typing import Any, Literal, NamedTuple

from planner.dataflow.graph import Call, CallKind, CallWorkload, Dataflow, DataflowModel
from planner.estimator.call_time import call_seconds
from planner.estimator.machine import EngineTraits, Machine
from planner.estimator.memory import rank_sizes_for, resident_bytes, working_bytes
from planner.geometry.layout import Layout, Placement
from planner.hardware.cluster import Cluster
from planner.hardware.profiles import GIB, Hardware, recognise_gpu
from planner.plan import Plan
from planner.search.call_options import CallOptions
from planner.search.planning import estimate, make_plan
from planner.shapes.model import ModelShape

from .flows import fixed_work, grpo, ppo
from .sources import RECOMPUTING, Row, Software, software_of

Table = Literal["training", "generation", "rlhf", "grpo"]


class Prediction(NamedTuple):
    seconds: float
    memory_gib: float


def table(row: Row) -> Table:
    if "mean_gen_len" in row:
        return "grpo"
    return "rlhf" if "actor_layers" in row else "generation" if "gen_len" in row else "training"


def measured_seconds(row: Row) -> float | None:
    text = (row.get("latency_s") or row.get("step_time_s") or "").strip()
    return float(text) if text else None


def gpu(row: Row) -> Hardware:
    hardware = recognise_gpu(f"{row['gpu']} {_whole(row, 'gpu_mem_gb', 80)}GB")
    if hardware is None:
        raise ValueError(f"there is no profile for the GPU {row['gpu']!r}")
    return hardware


def predict(
    row: Row, hardware: Hardware | None = None, software: Software | None = None
) -> Prediction | None:
    """By default on the shipped constants. None for a row of another RLHF system, which gives no placement."""
    hardware = hardware or gpu(row)
    engine, step_seconds = software or software_of(row)
    if table(row) == "grpo":
        return _of_plan(_grpo_plan(row, hardware, engine), step_seconds)
    if table(row) == "rlhf":
        if not row.get("tp") and "search" not in row.get("system", ""):
            return None
        return _of_plan(_rlhf_plan(row, hardware, engine))

    tp, pp, cp = (_whole(row, degree) for degree in ("tp", "pp", "cp"))
    dp = _whole(row, "dp", max(1, _whole(row, "n_gpus") // (tp * pp * cp)))
    layout = Layout(dp, tp, pp, cp, vpp=_whole(row, "virtual_stages") if pp > 1 else 1)
    at = Placement(range(layout.size), layout)
    kind: CallKind = "generate"
    if table(row) == "generation":
        work = fixed_work(_whole(row, "batch_seqs"), _whole(row, "prompt_len"), _whole(row, "gen_len"))
    else:
        kind, micro, recompute = "train", _whole(row, "micro_batch_seqs"), row.get("recompute") or "none"
        batch = _whole(row, "global_batch_seqs", layout.dp * micro * _whole(row, "micro_batches"))
        length = int(float(row["seq_len"]))
        work = fixed_work(batch, 1, length - 1)
        at = replace(
            at,
            zero={0: 0, 3: 3}.get(_whole(row, "zero_stage", 0), 1),
            micro_batch_tokens=micro * length,
            recompute=recompute == "full",
            sequence_parallel=bool(_whole(row, "sequence_parallel", 0)),
        )
        if "unfused" in row.get("kernels", ""):
            engine = replace(engine, attention="stored" if recompute in ("none", "full") else "recomputed")
    dtype_bytes = 4 if row.get("dtype") in ("fp32", "float32") else 2
    machine = Machine(hardware, _whole(row, "gpus_per_node", 8), dtype_bytes, engine=engine)
    shape = _shape(row)
    if kind == "generate":  # with the KV cache that memory allows, and so in waves where that is too small
        at = CallOptions(
            machine, DataflowModel(shape), Call("run", kind, work=work), at, {"micro_batch_tokens": 16384}
        ).alone.placement
    return Prediction(
        call_seconds(machine, kind, shape, work, at), _tensor_gib(machine, kind, shape, work, at)
    )


def _of_plan(plan: Plan, fixed_seconds: float = 0.0) -> Prediction:
    return Prediction(plan.step_seconds + fixed_seconds, max(plan.peak_memory_gib))


def _tensor_gib(
    machine: Machine, kind: CallKind, shape: ModelShape, work: CallWorkload, at: Placement
) -> float:
    """Published memory is the allocator's, so it leaves out the process and its libraries."""
    stages = rank_sizes_for(machine, shape, at).stages
    return (
        max(
            sum(resident_bytes(machine, kind, stage, at))
            + sum(working_bytes(machine, kind, shape, work, at, index).values())
            for index, stage in enumerate(stages)
            if stages.index(stage) == index
        )
        / GIB
    )


def _rlhf_plan(row: Row, hardware: Hardware, engine: EngineTraits) -> Plan:
    """A row with degrees is ReaL's heuristic plan. One without is searched."""
    batch, prompt, new = (_whole(row, key) for key in ("batch_seqs", "prompt_len", "gen_len"))
    work = fixed_work(batch, prompt, new, minibatches=_whole(row, "ppo_minibatches"))
    flow = ppo(_shape(row, "actor_"), _shape(row, "critic_"), work)
    cluster = _cluster(row, hardware)
    if not row.get("tp"):
        return make_plan(flow, cluster, engine=engine)
    layout = Layout(_whole(row, "dp"), _whole(row, "tp"), _whole(row, "pp"))
    return estimate(flow, cluster, _heuristic(flow, layout, prompt + new), engine=engine)


def _grpo_plan(row: Row, hardware: Hardware, engine: EngineTraits) -> Plan:
    """Whole calls on all devices, at the row's degrees. Lengths spread from their mean up to the cap.

    Unlike ours, such a step computes the old log-probs in a pass of its own. A micro-batch holds one sequence of
    the greatest length, and the models leave the device to the generation engine between their calls.
    """
    batch, new = _whole(row, "batch_seqs"), _whole(row, "mean_gen_len")
    prompt, cluster = _whole(row, "implied_mean_total_len") - new, _cluster(row, hardware)
    updates = batch // _whole(row, "minibatch_seqs", batch)
    work = CallWorkload(batch, 1, prompt, new, prompt, _whole(row, "max_seq_len") - prompt, updates)

    def pin(kind: str) -> dict[str, Any]:
        tp, pp = _whole(row, f"{kind}_tp"), _whole(row, f"{kind}_pp")
        return {"devices": f"0-{cluster.size - 1}", "dp": cluster.size // (tp * pp), "tp": tp, "pp": pp}

    passes = pin("train") | {"micro_batch_tokens": _whole(row, "max_seq_len")}
    pins = {"actor_gen": pin("gen"), "old_inf": passes} | dict.fromkeys(
        ("ref_inf", "actor_train"), passes | {"offload": True}
    )
    if row.get("recompute") == "full" or (row.get("source"), row.get("model")) in RECOMPUTING:
        pins["actor_train"] = pins["actor_train"] | {"recompute": True}
    flow = grpo(_shape(row), work)
    *before, train = flow.calls
    old = Call("old_inf", "infer", "actor", ("rollout",), ("old_logprobs",), work)
    flow = replace(flow, calls=(*before, old, replace(train, inputs=train.inputs + old.outputs)))
    return make_plan(flow, cluster, pins, streaming=False, engine=engine)


def _cluster(row: Row, hardware: Hardware) -> Cluster:
    return Cluster(1, _whole(row, "gpus_per_node", 8), hardware).resized(_whole(row, "n_gpus"))


def _heuristic(flow: Dataflow, layout: Layout, length: int) -> dict[str, Placement]:
    """All calls on all devices, two micro-batches per stage, recomputation, and frozen models offloaded."""
    placements = {}
    for call in flow.placed:
        sequences = call.work.sequences / layout.dp / (call.work.minibatches if call.kind == "train" else 1)
        micro = ceil(sequences / (2 * layout.pp if layout.pp > 1 else 1))
        placements[call.name] = Placement(
            range(layout.size),
            layout,
            micro_batch_tokens=micro * (call.work.max_prompt_tokens if call.kind == "generate" else length),
            recompute=call.kind == "train",
            sequence_parallel=call.kind != "generate",
            offload=flow.trainer(str(call.model)) is None,
        )
    return placements


def _shape(row: Row, prefix: str = "") -> ModelShape:
    layers, hidden, heads, ffn, vocab = (
        int(float(row[prefix + key])) for key in ("layers", "hidden", "heads", "ffn", "vocab")
    )
    kv_heads, head_dim = _whole(row, prefix + "kv_heads", heads), _whole(row, "head_dim", hidden // heads)
    gated, tied = bool(_whole(row, "gated_mlp")), bool(_whole(row, "tied_embeddings", 0))
    return ModelShape(layers, hidden, heads, kv_heads, head_dim, ffn, vocab, gated, tied)


def _whole(row: Row, key: str, default: int = 1) -> int:
    text = (row.get(key) or "").strip()
    return int(float(text)) if text else default
