"""Supervised fine-tuning: the mean negative log-likelihood of the trained tokens."""

from pydantic import PositiveInt

from ..engines.messages import Outputs
from ..graph import Graph
from ..lazy import Tensor
from ..settings import Model
from .arguments import algorithm


@algorithm
def sft(actor: Model, *, minibatches: PositiveInt = 1) -> Graph:
    graph = Graph()
    graph.model("actor", actor).train(negative_log_likelihood, graph.texts, minibatches=minibatches)
    return graph


def negative_log_likelihood(outputs: Outputs) -> Tensor:
    assert outputs.logprobs is not None
    return -outputs.logprobs
