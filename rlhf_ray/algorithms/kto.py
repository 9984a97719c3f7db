"""KTO (arXiv 2402.01306): learns from single responses, each labelled good or bad."""

from functools import partial

from pydantic import PositiveFloat, PositiveInt

from ..blocks import algorithm
from ..engines.messages import Outputs
from ..graph.builder import Graph
from ..graph.nodes import Sequences
from ..settings import Model
from ..util.lazy import Tensor, torch


@algorithm
def kto(
    actor: Model,
    ref: Model | None = None,
    *,
    beta: PositiveFloat = 0.1,
    desirable_weight: PositiveFloat = 1.0,
    undesirable_weight: PositiveFloat = 1.0,
    minibatches: PositiveInt = 1,
) -> Graph:
    """KTO on rows with a prompt, a completion and a `label` that is true or false.

    Its arguments are a job file's `models`, and the options in docs/algorithms.md. It returns the graph
    of one step, and raises JobError for a wrong argument.
    """
    graph = Graph()
    policy, texts = graph.model("actor", actor), graph.texts
    reference = graph.reference(policy, ref)
    ref_logprobs = reference.infer(texts)
    tokens, trained = graph.map(mismatched, texts.tokens, texts.trained, outputs=2, scope="batch")
    others = Sequences(tokens, trained)
    kl = graph.map(
        mean_kl, policy.infer(others, label="kl"), reference.infer(others, label="kl"), scope="batch"
    )
    graph.log("kl", kl)
    loss = partial(kto_loss, beta=beta, weights=(desirable_weight, undesirable_weight))
    label = graph.column("label", kind=bool)
    policy.train(loss, texts, unit="sample", minibatches=minibatches, ref=ref_logprobs, kl=kl, label=label)
    return graph


def mismatched(tokens: Tensor, trained: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """Each prompt with the completion of the row before it. Both are [samples, tokens], padded."""
    spans = [(int(places[0]), int(places[-1]) + 1) for places in (row.nonzero() for row in trained)]

    def swapped(values: Tensor) -> list[Tensor]:
        return [
            torch.cat([values[n, : spans[n][0]], values[n - 1, slice(*spans[n - 1])]])
            for n in range(len(spans))
        ]

    return swapped(tokens), swapped(trained)


def mean_kl(logprobs: Tensor, ref_logprobs: Tensor) -> Tensor:
    return (logprobs - ref_logprobs).sum(1).mean().clamp(min=0)


def kto_loss(
    outputs: Outputs, ref: Tensor, kl: Tensor, label: Tensor, beta: float, weights: tuple[float, float]
) -> tuple[Tensor, dict[str, Tensor]]:
    assert outputs.logprobs is not None
    margin = beta * ((outputs.logprobs - ref).sum(1) - kl) * (2 * label - 1)
    return torch.where(label > 0, *weights) * torch.sigmoid(-margin), {"margin": margin}
