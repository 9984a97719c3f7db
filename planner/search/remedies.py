"""Changes to a job that would make it fit the cluster at hand."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from ..dataflow.graph import CallWorkload, Dataflow
from ..dataflow.lengths import longest_lengths
from ..dataflow.selection import on_policy

LORA_RANK = 32
DIVISORS = (2, 4, 8)


def remedies(flow: Dataflow, fits: Callable[[Dataflow], bool]) -> Iterator[str]:
    """Each alone is enough. Those that change the result least come first."""
    samplers = [call for call in flow.placed if call.kind == "generate"]
    on_vllm = [call.name for call in samplers if call.engine == "vllm" and not call.fp8_cache]
    if on_vllm and fits(flow.on_engines(dict.fromkeys(on_vllm, "builtin"))):
        yield "generation.engine=builtin"
    if (flow.has_slices or any(call.staleness for call in flow.calls)) and fits(on_policy(flow)):
        yield "algorithm.max_staleness=0, without partial rollouts"
    if samplers and "ref" in flow.models and fits(_without(flow, "ref")):
        yield "algorithm.kl_coef=0, which needs no reference model"

    rows = min(call.work.groups for call in flow.placed)
    for divisor in (each for each in DIVISORS if each <= rows):
        if fits(_with_work(flow, lambda work: replace(work, groups=max(1, work.groups // divisor)))):  # noqa: B023
            yield f"batch_size={rows // divisor}"
            break
    longest = max(longest_lengths(call.work)[1] for call in samplers or flow.placed)
    for tokens in (longest // each for each in DIVISORS if each <= longest):
        if fits(_with_work(flow, lambda work: _shortened(work, tokens))):  # noqa: B023
            key = (
                "generation.max_episode_tokens"
                if samplers and samplers[0].work.episodes
                else "generation.max_new_tokens"
            )
            yield (
                f"{key}={tokens}"
                if samplers
                else f"completions of at most {tokens:,} tokens, by data.max_tokens"
            )
            break

    whole = [name for name, model in flow.models.items() if flow.trainer(name) and not model.shape.lora_rank]
    adapted = {
        name: replace(flow.models[name], shape=replace(flow.models[name].shape, lora_rank=LORA_RANK))
        for name in whole
    }
    lean = replace(flow, models={**flow.models, **adapted})
    if (
        whole
        and not any(model.follows for model in flow.models.values())
        and fits(_without(lean, "ref") if "actor" in whole else lean)
    ):
        yield " ".join(f"models.{name}.lora.rank={LORA_RANK}" for name in whole)


def _with_work(flow: Dataflow, change: Callable[[CallWorkload], CallWorkload]) -> Dataflow:
    return replace(
        flow,
        calls=tuple(replace(call, work=change(call.work)) if call.model else call for call in flow.calls),
    )


def _shortened(work: CallWorkload, tokens: int) -> CallWorkload:
    return replace(work, max_response_tokens=tokens, response_tokens=min(work.response_tokens, tokens))


def _without(flow: Dataflow, model: str) -> Dataflow:
    """Its calls become maps that take no time."""
    calls = (
        replace(call, kind="map", model=None, work=CallWorkload()) if call.model == model else call
        for call in flow.calls
    )
    return replace(
        flow, models={name: each for name, each in flow.models.items() if name != model}, calls=tuple(calls)
    )
