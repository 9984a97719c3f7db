"""Direct preference optimisation (arXiv 2305.18290)."""

from functools import partial
from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from ..blocks import algorithm, sample_mean
from ..engines.messages import Outputs
from ..graph.builder import Graph
from ..settings import Model
from ..util.lazy import Tensor, torch

TIE = 1e-4  # a smaller margin is rounding between the two models' passes, as at the first step


@algorithm
def dpo(
    actor: Model,
    ref: Model | None = None,
    *,
    beta: PositiveFloat = 0.1,
    loss_type: Literal["sigmoid", "ipo"] = "sigmoid",
    minibatches: PositiveInt = 1,
) -> Graph:
    """DPO on pairs of a chosen and a rejected response.

    Its arguments are a job file's `models`, and the options in docs/algorithms.md. It returns the graph
    of one step, and raises JobError for a wrong argument.
    """
    graph = Graph()
    policy = graph.model("actor", actor)
    ref_logprobs = graph.reference(policy, ref).infer(graph.pairs)
    loss = partial(dpo_loss, beta=beta, loss_type=loss_type)
    policy.train(loss, graph.pairs, unit="group", minibatches=minibatches, ref=ref_logprobs)
    return graph


def dpo_loss(
    outputs: Outputs, ref: Tensor, beta: float, loss_type: str = "sigmoid"
) -> tuple[Tensor, dict[str, Tensor]]:
    assert outputs.logprobs is not None
    chosen, rejected = (beta * (outputs.logprobs - ref).sum(1)).view(-1, 2).T
    margin = chosen - rejected
    metrics = {"margin": margin, "accuracy": (margin > TIE).float()}
    if loss_type == "ipo":  # on means over tokens, as its authors ran it
        chosen, rejected = sample_mean(outputs.logprobs - ref, outputs.mask).view(-1, 2).T
        return (chosen - rejected - 1 / (2 * beta)) ** 2, metrics
    return -torch.nn.functional.logsigmoid(margin), metrics
