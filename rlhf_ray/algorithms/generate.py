"""Batch generation, scored if the job has rewards. The samples are the result; nothing is trained."""

from ..graph import Graph
from ..settings import Generation, Model, Reward
from .arguments import algorithm


@algorithm
def generate(actor: Model, generation: Generation, rewards: list[Reward] | None = None) -> Graph:
    graph = Graph()
    rollout = graph.model("actor", actor).generate(graph.prompts, generation)
    if rewards:
        graph.reward(rollout, rewards)
    return graph
