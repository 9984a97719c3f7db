"""Supervised fine-tuning: the mean negative log-likelihood of the trained tokens."""

from pydantic import PositiveInt

from ..blocks import algorithm
from ..engines.messages import Outputs
from ..graph.builder import Graph
from ..settings import Model
from ..util.lazy import Tensor


@algorithm
def sft(actor: Model, *, minibatches: PositiveInt = 1) -> Graph:
    """Supervised fine-tuning.

    Its arguments are a job file's `models`, and the options in docs/algorithms.md. It returns the graph
    of one step, and raises JobError for a wrong argument.
    """
    graph = Graph()
    graph.model("actor", actor).train(negative_log_likelihood, graph.texts, minibatches=minibatches)
    return graph


def negative_log_likelihood(outputs: Outputs) -> Tensor:
    assert outputs.logprobs is not None
    return -outputs.logprobs
