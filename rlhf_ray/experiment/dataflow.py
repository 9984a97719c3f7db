"""The planner's view of a resolved graph: its calls, what each waits for, and how much work each is."""

from dataclasses import dataclass, replace

from planner.dataflow import graph as flow
from planner.dataflow.graph import EpisodeShape
from planner.dataflow.lengths import with_quantiles

from ..graph.nodes import BATCH, GROUP_FILTER, GenerateNode, InferNode, MapNode, TrainNode, Value
from .resolved_graph import ResolvedGraph


@dataclass(frozen=True)
class TokenLengths:
    """Tokens per sequence: means, and the most."""

    prompt: float
    max_prompt: int
    response: float | None  # None where only `max_new_tokens` bounds it
    max_response: int | None
    common: int  # with which all prompts start
    quantiles: flow.Quantiles = ()  # of responses, in place of their mean
    correlation: float = 0.0  # of their lengths within a group
    episodes: EpisodeShape | None = None  # with it, the lengths of responses count observations too


def step_dataflow(
    resolved: ResolvedGraph, rows: int, lengths: TokenLengths, reward_seconds: float
) -> flow.Dataflow:
    """The planner's view of a step of that many rows."""
    source = tuple(Value(BATCH, name).key for name in ("row", "tokens", "trained"))
    calls = [flow.Call(BATCH, "map", outputs=source)]
    for node in resolved.nodes.values():
        inputs = tuple(dict.fromkeys(value.key for value in node.inputs))
        outputs = tuple(value.key for value in node.outputs)
        picker = resolved.partial_sampler
        if picker and node is not picker and set(inputs) & set(source):  # it picks the step's rows
            inputs = tuple(dict.fromkeys([*inputs, picker.outputs[0].key]))
        if isinstance(node, TrainNode):
            inputs += _rewards_to_await(resolved, node)
        call = flow.Call(node.name, "map", None, inputs, outputs)
        if isinstance(node, MapNode):
            work = flow.CallWorkload(seconds=reward_seconds * (node.name in resolved.graph.reward_functions))
            call = replace(
                call, work=work, per_sample=node.scope == "sample", per_group=node.scope == "group"
            )
            if node.name == GROUP_FILTER:  # it runs as far ahead as what it judges
                lags = [
                    each.staleness
                    for each in resolved.samplers
                    if each.name in resolved.graph.ancestors(node.name)
                ]
                call = replace(call, filters=True, staleness=max(lags, default=0))
        else:
            call = _placed(
                resolved, replace(call, model=node.role, work=_work(resolved, node, rows, lengths)), node
            )
        calls.append(call)
    models = {
        role: flow.DataflowModel(resolved.outline(role).shape, model.follows)
        for role, model in resolved.models.items()
    }
    return flow.Dataflow(models, tuple(calls))


def _rewards_to_await(resolved: ResolvedGraph, node: TrainNode) -> tuple[str, ...]:
    """An update waits even for a reward that is only logged. If that fails, the step before can still be saved."""
    needed = resolved.graph.ancestors(node.name)
    return tuple(
        resolved.nodes[name].outputs[0].key for name in resolved.graph.reward_functions if name not in needed
    )


def _placed(
    resolved: ResolvedGraph, call: flow.Call, node: GenerateNode | InferNode | TrainNode
) -> flow.Call:
    if isinstance(node, GenerateNode):
        work, fp8 = replace(call.work, slices=node.carry + 1), node.generation.kv_cache_dtype == "fp8"
        return replace(call, kind="generate", work=work, staleness=node.staleness, fp8_cache=fp8)
    if isinstance(node, TrainNode):  # the load-balancing loss cannot be scaled afterwards with the rest
        balances = resolved.models[node.role].config.balance_coef or resolved.outline(node.role).balance_coef
        return replace(call, kind="train", per_group=not balances)
    stale = any(each.role == node.role and (each.staleness or each.carry) for each in resolved.samplers)
    train = resolved.nodes.get(f"{node.role}_train")
    call = replace(call, kind="infer", base_only=node.base_only)
    if stale and isinstance(train, TrainNode) and train.arguments.get("old") == node.outputs[0]:
        return replace(call, off_policy=True, spared_passes=train.old_passes)
    return call


def _work(
    resolved: ResolvedGraph, node: GenerateNode | InferNode | TrainNode, rows: int, lengths: TokenLengths
) -> flow.CallWorkload:
    tokens = node.outputs[0] if isinstance(node, GenerateNode) else node.sequences.tokens
    while isinstance(source := resolved.nodes.get(tokens.node), MapNode):
        tokens = source.inputs[0]
    most = lengths.max_response or 1
    if isinstance(source, GenerateNode):
        most = max(source.generation.max_new_tokens, lengths.max_response or 0)
    episodes = (
        lengths.episodes if isinstance(source, GenerateNode) and source.generation.has_episodes else None
    )
    if episodes:
        assert isinstance(source, GenerateNode)
        given, positions = source.generation, resolved.outline(source.role).shape.max_positions
        fitting = positions - int(lengths.prompt) if positions and not given.agent else given.episode_tokens
        most = max(1, min(given.episode_tokens, fitting))
    passes, updates = (node.epochs, node.epochs * node.minibatches) if isinstance(node, TrainNode) else (1, 1)
    response = min(most, lengths.response or most)
    sizes = lengths.prompt, response, lengths.max_prompt, most
    work = flow.CallWorkload(rows * passes, tokens.per_row, *sizes, updates, common_tokens=lengths.common)
    work = replace(work, correlation=lengths.correlation, episodes=episodes)
    if isinstance(node, TrainNode) and node.rounded and node.rounded.old_argument:
        work = replace(work, old_passes=node.old_passes)
    if node.generation.routing_replay if isinstance(node, GenerateNode) else node.sequences.routes:
        shape = resolved.outline(node.role).shape
        work = replace(work, route_bytes=2 * shape.active_experts * len(shape.expert_layers))  # as int16
    return with_quantiles(work, lengths.quantiles, lengths.correlation) if lengths.quantiles else work
