"""Figures by which a reader can check a plan against what they know."""

from dataclasses import asdict, dataclass
from math import prod
from typing import Any

from ..dataflow.graph import Call, Dataflow
from ..dataflow.lengths import longest_lengths, response_lengths
from ..geometry.layout import Layout
from ..geometry.rank_sizes import rank_sizes
from ..geometry.shards import is_trained, logical_tensors
from ..plan import Plan
from ..shapes.model import ModelShape

# By the origin of the hardware's constants: how many times as fast, or as slow, a real step may be. The first two cover
# nine in ten of the runs in docs/benchmarks.md. Nothing has checked the others.
ERROR_FACTORS = {"fitted": 1.4, "measured": 1.4, "datasheet": 1.6, "assumed": 2.0}


@dataclass(frozen=True)
class AssumedWorkload:
    """Of one step. With dynamic sampling, more rows are drawn than trained."""

    rows: int
    drawn_rows: int
    samples_per_row: int
    prompt_tokens: float
    response_tokens: float
    max_response_tokens: int
    turns: float | None
    longest_wait_seconds: float | None


@dataclass(frozen=True)
class PlanFigures:
    workload: AssumedWorkload
    tokens_per_second: float  # of prompts and responses, as the metric `tokens` counts them
    mfu: float  # FLOPs, with no recomputation and a group's prompt once, over the peak of the devices in use
    step_seconds_range: tuple[float, float]
    checkpoint_gib: float
    steps: int | None
    hours: float | None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def plan_figures(plan: Plan, flow: Dataflow, steps: int | None) -> PlanFigures:
    first, hardware = flow.placed[0].work, plan.cluster.hardware
    rows, episodes = min(call.work.groups for call in flow.placed), first.episodes
    turns = (episodes.turns, episodes.longest_wait_seconds) if episodes else (None, None)
    lengths = first.prompt_tokens, first.response_tokens, longest_lengths(first)[1]
    workload = AssumedWorkload(rows, first.groups, first.group_size, *lengths, *turns)
    nodes = len({device // plan.cluster.devices_per_node for device in plan.devices})
    peak = 1e12 * hardware.tflops * (len(plan.devices) if hardware.kind == "gpu" else nodes * hardware.cores)
    seconds, factor = plan.step_seconds, ERROR_FACTORS[hardware.origin]
    saved = sum(
        (12 if flow.trainer(name) else 4)
        * _trained_parameters(model.shape)  # float32, with Adam's two moments
        for name, model in flow.models.items()
        if flow.trainer(name) or model.follows
    )
    return PlanFigures(
        workload,
        rows * first.group_size * (first.prompt_tokens + first.response_tokens) / seconds,
        sum(_flops(flow.shape(call), call) for call in flow.placed) / seconds / peak,
        (seconds / factor, seconds * factor),
        saved / 2**30,
        steps,
        steps and steps * seconds / 3600,
    )


def _trained_parameters(shape: ModelShape) -> int:
    return sum(prod(dims) for name, dims in logical_tensors(shape).items() if is_trained(shape, name))


def _flops(shape: ModelShape, call: Call) -> float:
    if call.is_tower:
        return 0.0
    work, sizes = call.work, rank_sizes(shape, Layout())
    weights = sum(
        count * (sum(map(prod, kind.products)) + kind.expert_passes * sum(map(prod, kind.expert_products)))
        for kind, count in sizes.stages[0].mix
    )
    prompt, response, copies = work.prompt_tokens, work.response_tokens, work.sequences
    tokens = work.groups * prompt + copies * response
    pairs = work.groups * prompt**2 / 2 + copies * (
        prompt * response + response_lengths(work).mean_square / 2
    )
    products = 2 * (tokens * weights + copies * response * shape.hidden * (shape.labels or shape.vocab))
    attention = 4 * pairs * sum(count * kind.query for kind, count in sizes.stages[0].mix if kind.cached)
    if call.kind != "train":
        return products + attention
    return (2 if shape.lora_rank else 3) * products + 3 * attention
