"""Batch generation, scored if the job has rewards. The samples are the result; nothing is trained."""

from ..blocks import algorithm
from ..graph.builder import Graph
from ..settings import Generation, Model, Reward


@algorithm
def generate(actor: Model, generation: Generation, rewards: list[Reward] | None = None) -> Graph:
    """Generation with no training.

    Its arguments are a job file's `models`, `rewards` and `generation`, and the options in docs/algorithms.md.
    It returns the graph of one step, and raises JobError for a wrong argument.
    """
    graph = Graph()
    rollout = graph.model("actor", actor).generate(graph.prompts, generation)
    if rewards or generation.reward_source:
        graph.reward(rollout, rewards or [])
    return graph
