"""The planner's view of a resolved graph: its calls, what each waits for, and how much work each is."""

from dataclasses import replace

from planner.dataflow import graph as flow
from planner.dataflow.lengths import with_quantiles
from planner.dataflow.selection import with_selection
from planner.estimator.samples import DEAL_SECONDS, DECODE_SECONDS, MAP_SECONDS, REWARD_SECONDS

from ..graph.nodes import (
    BATCH,
    GenerateNode,
    InferNode,
    JudgeNode,
    MapNode,
    Node,
    TrainNode,
    Value,
)
from ..settings import WorkloadSettings
from .drafters import planned_drafter
from .judges import judge_workload
from .loop import picking_values
from .resolved_graph import ResolvedGraph
from .token_lengths import TokenLengths, longest_response
from .towers import add_image_work

_BATCH_KEYS = tuple(Value(BATCH, name).key for name in ("row", "tokens", "trained"))


def step_dataflow(
    resolved: ResolvedGraph, rows: int, lengths: TokenLengths, workload: WorkloadSettings
) -> flow.Dataflow:
    """The planner's view of a step that trains that many rows."""
    calls = [flow.Call(BATCH, "map", outputs=_BATCH_KEYS)]
    for node in resolved.nodes.values():
        outputs = tuple(value.key for value in node.outputs)
        call = flow.Call(node.name, "map", inputs=_input_keys(resolved, node), outputs=outputs)
        if isinstance(node, MapNode):
            work = _map_work(resolved, node, rows, lengths, workload.reward_seconds)
            call = replace(
                call, work=work, per_sample=node.scope == "sample", per_group=node.scope == "group"
            )
        elif isinstance(node, JudgeNode):
            work = _judge_work(resolved, node, rows, lengths, workload.verdict_tokens)
            call = replace(call, kind="generate", model=node.role, work=work, per_sample=True)
        else:
            call = replace(call, model=node.role, work=_placed_work(resolved, node, rows, lengths))
            call = _as_placed(resolved, call, node)
        if isinstance(node, GenerateNode | JudgeNode):
            generator = node.as_sampler if isinstance(node, JudgeNode) else node
            spec = resolved.drafter_outline(generator)
            call = replace(
                call, drafter=planned_drafter(node.generation.drafter, spec, workload.draft_acceptance)
            )
        calls.append(call)
    models = {}
    for role, model in resolved.models.items():
        models[role] = flow.DataflowModel(resolved.outline(role).shape, model.follows)
    step = add_image_work(flow.Dataflow(models, tuple(calls)), resolved, rows, lengths.images)
    if not resolved.loop:
        return step
    selection = flow.Selection(batch_rows=rows)
    group_filter = resolved.graph.group_filter
    if group_filter:
        selection = replace(
            selection, max_batches=group_filter.max_batches, kept_share=1 - workload.tied_groups
        )
    return with_selection(step, selection, tuple(value.key for value in picking_values(resolved.graph)))


def _input_keys(resolved: ResolvedGraph, node: Node) -> tuple[str, ...]:
    keys = [value.key for value in node.inputs]
    partial = resolved.partial_sampler
    if partial and node is not partial and set(keys) & set(_BATCH_KEYS):
        # It gets only complete groups.
        keys.append(partial.outputs[0].key)
    if isinstance(node, TrainNode):
        keys += _rewards_to_await(resolved, node)
    return tuple(dict.fromkeys(keys))


def _map_work(
    resolved: ResolvedGraph, node: MapNode, rows: int, lengths: TokenLengths, reward_seconds: float | None
) -> flow.CallWorkload:
    is_scorer = node.name in resolved.graph.scorers
    work = flow.CallWorkload(seconds=(reward_seconds or 0.0) if is_scorer else 0.0)
    if not node.remote or not resolved.samplers:
        return work
    share, lengths = lengths.of_domains(node.domains)
    sampled = _placed_work(resolved, resolved.samplers[0], rows, lengths).response_tokens
    samples = share * rows * node.outputs[0].per_row
    tokenized = [*resolved.graph.texts.values(), *(judge.questions for judge in resolved.judges)]
    sample_seconds = sampled * (DECODE_SECONDS if node.outputs[0] in tokenized else MAP_SECONDS)
    if is_scorer and reward_seconds is None:
        sample_seconds += REWARD_SECONDS
    return replace(work, helper_seconds=samples * sample_seconds)


def _judge_work(
    resolved: ResolvedGraph, node: JudgeNode, rows: int, lengths: TokenLengths, verdict_tokens: int | None
) -> flow.CallWorkload:
    sampler = resolved.graph.sampler_of(Value(node.sampler, "response"))
    share, lengths = lengths.of_domains(node.domains)
    judged = _placed_work(resolved, sampler, max(1, round(share * rows)), lengths)
    return judge_workload(node, judged, resolved.outline(node.role).shape.max_positions, verdict_tokens)


def _rewards_to_await(resolved: ResolvedGraph, node: TrainNode) -> tuple[str, ...]:
    """An update waits even for a reward that is only logged. If that fails, the step before can still be saved."""
    needed = resolved.graph.ancestors(node.name)
    return tuple(
        resolved.nodes[name].outputs[0].key for name in resolved.graph.reward_functions if name not in needed
    )


def _as_placed(
    resolved: ResolvedGraph, call: flow.Call, node: GenerateNode | InferNode | TrainNode
) -> flow.Call:
    if isinstance(node, GenerateNode):
        work = replace(call.work, slices=node.carry + 1)
        return replace(
            call,
            kind="generate",
            work=work,
            staleness=node.staleness,
            fp8_cache=node.generation.kv_cache_dtype == "fp8",
            fp8_weights=node.generation.weight_dtype == "fp8",
            records_routes=node.generation.routing_replay,
        )
    if isinstance(node, TrainNode):
        # The routers' losses cannot be scaled afterwards with the rest.
        config = resolved.models[node.role].config
        has_router_loss = (
            config.balance_coef or config.router_z_coef or resolved.outline(node.role).has_router_loss
        )
        return replace(call, kind="train", per_group=not has_router_loss)
    call = replace(call, kind="infer", base_only=node.base_only)
    stale = any(each.role == node.role and (each.staleness or each.carry) for each in resolved.samplers)
    train = resolved.nodes.get(f"{node.role}_train")
    if node.off_policy and stale and isinstance(train, TrainNode):
        return replace(call, off_policy=True, spared_passes=train.old_passes)
    return call


def _placed_work(
    resolved: ResolvedGraph, node: GenerateNode | InferNode | TrainNode, rows: int, lengths: TokenLengths
) -> flow.CallWorkload:
    if isinstance(node, InferNode) and node.domains:
        share, lengths = lengths.of_domains(node.domains)
        rows = max(1, round(share * rows))
    tokens = node.outputs[0] if isinstance(node, GenerateNode) else node.sequences.tokens
    source = resolved.nodes.get(tokens.node)
    while isinstance(source, MapNode):
        tokens = source.inputs[0]
        source = resolved.nodes.get(tokens.node)
    sampler = source if isinstance(source, GenerateNode) else None
    longest = _longest_response(resolved, sampler, lengths)
    response = min(longest, lengths.response or longest)
    work = flow.CallWorkload(
        groups=rows,
        group_size=tokens.per_row,
        prompt_tokens=lengths.prompt,
        response_tokens=response,
        max_prompt_tokens=lengths.max_prompt,
        max_response_tokens=longest,
        common_tokens=lengths.common,
        correlation=lengths.correlation,
        episodes=lengths.episodes if sampler and sampler.generation.has_episodes else None,
    )
    if lengths.quantiles:
        work = with_quantiles(work, lengths.quantiles, lengths.correlation)
    if isinstance(node, GenerateNode):
        has_routes = node.generation.routing_replay
    else:
        has_routes = node.sequences.routes is not None
        dealt_tokens = work.sequences * (work.prompt_tokens + work.response_tokens)
        work = replace(work, helper_seconds=dealt_tokens * DEAL_SECONDS)
    if isinstance(node, TrainNode):
        work = replace(work, groups=rows * node.epochs, minibatches=node.epochs * node.minibatches)
        if node.rounded and node.rounded.old_argument:
            work = replace(work, old_passes=node.old_passes)
    if has_routes:
        shape = resolved.outline(node.role).shape
        # Each expert's number is an int16.
        work = replace(work, route_bytes=2 * shape.active_experts * len(shape.expert_layers))
    return work


def _longest_response(resolved: ResolvedGraph, sampler: GenerateNode | None, lengths: TokenLengths) -> int:
    if sampler is None:
        return lengths.max_response or 1
    if lengths.domains:
        return lengths.max_response or 1
    return longest_response(sampler.generation, lengths, resolved.outline(sampler.role).shape.max_positions)
