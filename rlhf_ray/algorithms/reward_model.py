"""A Bradley-Terry reward model: the chosen sequence should score above the rejected one."""

from pydantic import PositiveInt

from ..blocks import algorithm
from ..engines.messages import Outputs
from ..graph.builder import Graph
from ..settings import Model
from ..util.lazy import Tensor, torch


@algorithm
def reward_model(reward: Model, *, minibatches: PositiveInt = 1) -> Graph:
    """Trains a reward model on pairs.

    Its arguments are a job file's `models`, and the options in docs/algorithms.md. It returns the graph
    of one step, and raises JobError for a wrong argument.
    """
    graph = Graph()
    scorer = graph.model("reward", reward, head="value")
    margin = graph.column("margin", default=0.0)
    scorer.train(pairwise_loss, graph.pairs, unit="group", minibatches=minibatches, margin=margin)
    return graph


def pairwise_loss(outputs: Outputs, margin: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """`margin` is by how much a row's chosen sequence should lead, as in Llama 2."""
    assert outputs.scores is not None
    chosen, rejected = outputs.scores.view(-1, 2).T
    lead = chosen - rejected
    return -torch.nn.functional.logsigmoid(lead - margin[::2]), {
        "margin": lead,
        "accuracy": (lead > 0).float(),
    }
