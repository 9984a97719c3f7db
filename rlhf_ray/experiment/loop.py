"""A step's loop: the nodes that run before its rows are picked. What cannot mean anything there is refused."""

from ..errors import JobError
from ..graph.definition import GraphDefinition
from ..graph.nodes import BATCH, GenerateNode, InferNode, MapNode, TrainNode, Value


def picking_values(graph: GraphDefinition) -> list[Value]:
    """What a step picks its rows by: which groups partial rollouts have completed, and which are tied."""
    values = [node.outputs[0] for node in _samplers(graph) if node.carry]
    if graph.group_filter:
        values.append(graph.group_filter.value)
    return values


def loop_nodes(graph: GraphDefinition) -> frozenset[str]:
    """The names of the loop's nodes. There are none if a step simply trains the next rows."""
    return frozenset(name for value in picking_values(graph) for name in graph.ancestors(value.node))


def check_loop(graph: GraphDefinition, loop: frozenset[str]) -> None:
    """Raises JobError for a node whose weights or state the loop cannot have."""
    if not loop:
        return
    samplers = _samplers(graph)
    partial = [node for node in samplers if node.carry]
    if len(partial) > 1:
        raise JobError(
            f"{partial[1].name} answers the rows that the partial rollouts of {partial[0].name} complete, so it can "
            "have no partial_rollouts of its own."
        )
    looping = partial + [node for node in samplers if node.name in loop]
    if not looping:
        raise JobError(
            "Dynamic sampling compares the rewards of a rollout, but its value needs no generate call."
        )
    lead = looping[0]
    for node in samplers:
        if node.staleness > lead.staleness or (node.name in loop and node.staleness != lead.staleness):
            raise JobError(
                f"The weights of {node.name} lag by {node.staleness} steps, and those of {lead.name}, which picks the "
                f"step's rows, by {lead.staleness}. Give {node.name} a max_staleness of {lead.staleness}."
            )
    trained = {node.role for node in graph.nodes.values() if isinstance(node, TrainNode)}
    for name in sorted(loop - {BATCH}):
        member = graph.nodes[name]
        if isinstance(member, InferNode) and (lead.staleness or lead.carry):
            changes = member.role in trained or graph.models[member.role].follows
            if changes and not member.base_only:
                raise JobError(
                    f"Dynamic sampling compares a value of {name}, whose model changes before a stale group is "
                    "trained. Compare a value that needs no trained model, or set max_staleness to 0."
                )
        if isinstance(member, MapNode) and member.state and lead.carry:
            raise JobError(
                f"Dynamic sampling compares a value of the map {name}, which has a state, but with partial rollouts "
                "its groups come from several steps. Compare the reward before that map, or turn one of them off."
            )


def _samplers(graph: GraphDefinition) -> list[GenerateNode]:
    return [node for node in graph.nodes.values() if isinstance(node, GenerateNode)]
