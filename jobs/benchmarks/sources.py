"""The software behind published runs: what each source says of it, and the overheads that its runs show."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from statistics import median
from typing import NamedTuple

from planner.estimator.machine import EngineTraits
from planner.estimator.overheads import Overheads

Row = Mapping[str, str]
Fitted = Mapping[str, Mapping[str, float]]  # by software, then by field of `Overheads`

PLAIN = EngineTraits(chunked_head=False, lean_layers=False, prefetches=False, overlaps_tp=False)
TRANSFORMER_ENGINE = replace(PLAIN, native_attention=True, overlaps_tp=True)
# What each source's description states. No number here comes from its runs.
STATED = {
    "ultrascale": replace(PLAIN, balanced_stages=True, scatters_gradients=False),
    "llm_foundry": replace(PLAIN, gradient_bytes=2),
    "real_v1": replace(PLAIN, cuda_graphs=False, gradient_bytes=2),
    "nemo_rl": replace(PLAIN, native_attention=True),
}
GENERATORS = {"nemo_rl": "vLLM"}  # the framework that a whole system generates with
RECOMPUTING = {("nemo_rl", "llama3.1-8b")}  # by its recipe; the rows do not say

# These two are from `python -m jobs.benchmarks.fit`.
FITTED: Fitted = {
    "ultrascale": {
        "products": 1.35,
        "attention": 1.16,
        "elementwise": 1.36,
        "launch": 1.42,
        "contention": 1.91,
    },
    "llm_foundry": {
        "products": 1.17,
        "a100_products": 0.932,
        "attention": 1.56,
        "elementwise": 1.1,
        "contention": 1.15,
    },
    "megatron_2205": {"a100_products": 0.811},
    "llm_inference_bench/vLLM": {
        "kernels": 1.04,
        "scheduling": 1.84,
        "sampling": 4.85,
        "grouped_queries": 1.16,
        "latency": 1.29,
    },
    "llm_inference_bench/TensorRT-LLM": {
        "kernels": 0.766,
        "scheduling": 0.944,
        "sampling": 1.03,
        "grouped_queries": 1.26,
        "latency": 0.761,
    },
    "trtllm_docs/TensorRT-LLM": {"a100_products": 0.899, "sampling": 0.762, "grouped_queries": 1.38},
    "real_v1": {"a100_products": 1.54, "decode_launch": 1.91},
}
STEP_SECONDS = 24.4  # fixed, of NeMo-RL's GRPO step


class Software(NamedTuple):
    engine: EngineTraits
    step_seconds: float  # fixed, of a GRPO step: to swap engines, move samples and compute rewards


def software_name(row: Row) -> str:
    return "/".join(part for part in (row.get("source"), row.get("framework")) if part)


def medians(fitted: Fitted) -> dict[str, float]:
    """Each overhead's median, over the software whose runs show it."""
    seen = defaultdict(list)
    for values in fitted.values():
        for key, value in values.items():
            seen[key].append(value)
    return {key: median(values) for key, values in seen.items()}


def typical(fitted: Fitted) -> dict[str, float]:
    found = medians(fitted)
    launch = found.get("launch", found.get("decode_launch", 1.0))  # either stands in for the other
    return {"launch": launch, "decode_launch": launch} | found


def _has_transformer_engine(row: Row) -> bool:
    """Whether its kernels are said to be those, or it is of Megatron's family and recent enough to fuse attention."""
    kernels = row.get("kernels", "")
    is_megatron = re.search("megatron|nemo", software_name(row), re.IGNORECASE) is not None
    return "transformer_engine" in kernels or (is_megatron and "unfused" not in kernels)


def software_of(row: Row, fitted: Fitted = FITTED, step_seconds: float = STEP_SECONDS) -> Software:
    """Software that is not among `fitted` gets the overheads of its framework's other runs, or the typical ones."""
    source, name = row.get("source", ""), software_name(row)
    framework = f"/{row.get('framework') or GENERATORS.get(source)}"
    values = dict(
        fitted.get(name) or medians({key: fitted[key] for key in fitted if key.endswith(framework)})
    )
    if not values or source in GENERATORS:
        values = typical(fitted) | values
    engine = STATED.get(source, TRANSFORMER_ENGINE if _has_transformer_engine(row) else PLAIN)
    if engine.native_attention:  # as new as the kernels that were measured alone
        values |= {"attention": 1.0, "grouped_queries": 1.0}
    return Software(replace(engine, overheads=Overheads(**values)), step_seconds)
