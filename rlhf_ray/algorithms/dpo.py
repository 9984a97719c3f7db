"""Direct preference optimisation (arXiv 2305.18290)."""

from functools import partial

from pydantic import PositiveFloat, PositiveInt

from ..blocks import algorithm
from ..engines.messages import Outputs
from ..graph.builder import Graph
from ..settings import Model
from ..util.lazy import Tensor, torch

TIE = 1e-4  # a smaller margin is rounding between the two models' passes, as at the first step


@algorithm
def dpo(
    actor: Model, ref: Model | None = None, *, beta: PositiveFloat = 0.1, minibatches: PositiveInt = 1
) -> Graph:
    """DPO on pairs of a chosen and a rejected response.

    Its arguments are a job file's `models`, and the options in docs/algorithms.md. It returns the graph
    of one step, and raises JobError for a wrong argument.
    """
    graph = Graph()
    policy = graph.model("actor", actor)
    ref_logprobs = graph.reference(policy, ref).infer(graph.pairs)
    loss = partial(dpo_loss, beta=beta)
    policy.train(loss, graph.pairs, unit="group", minibatches=minibatches, ref=ref_logprobs)
    return graph


def dpo_loss(outputs: Outputs, ref: Tensor, beta: float) -> tuple[Tensor, dict[str, Tensor]]:
    assert outputs.logprobs is not None
    chosen, rejected = (beta * (outputs.logprobs - ref).sum(1)).view(-1, 2).T
    margin = chosen - rejected
    return -torch.nn.functional.logsigmoid(margin), {"margin": margin, "accuracy": (margin > TIE).float()}
