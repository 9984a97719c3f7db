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
    tokens, trained, paired = graph.map(
        mismatched, texts.tokens, texts.trained, outputs=3, scope="batch", state={}
    )
    others = Sequences(tokens, trained)
    other_logprobs = policy.infer(others, label="kl")
    other_ref_logprobs = reference.infer(others, label="kl")
    kl = graph.map(mean_kl, other_logprobs, other_ref_logprobs, paired, scope="batch")
    graph.log("kl", kl)
    loss = partial(kto_loss, beta=beta, weights=(desirable_weight, undesirable_weight))
    label = graph.column("label", kind=bool)
    policy.train(loss, texts, unit="sample", minibatches=minibatches, ref=ref_logprobs, kl=kl, label=label)
    return graph


def mismatched(tokens: Tensor, trained: Tensor, state: dict) -> tuple[list[Tensor], list[Tensor], bool]:
    """Each prompt with the completion of the row before it. Both are [samples, tokens], padded.

    A row that is alone in its step gets the last completion of the step before. The third result is false if there
    was none.
    """
    starts = []
    completions = []
    for row_tokens, row_trained in zip(tokens, trained, strict=True):
        places = row_trained.nonzero()
        span = slice(int(places[0]), int(places[-1]) + 1)
        starts.append(span.start)
        completions.append([row_tokens[span].tolist(), row_trained[span].tolist()])
    paired = len(tokens) > 1 or "_completion" in state
    earlier = state["_completion"] if len(tokens) == 1 and paired else completions[-1]
    state["_completion"] = completions[-1]
    new_tokens = []
    new_trained = []
    for row, (ids, mask) in enumerate([earlier, *completions[:-1]]):
        new_tokens.append(torch.cat([tokens[row, : starts[row]], tokens.new_tensor(ids)]))
        new_trained.append(torch.cat([trained[row, : starts[row]], trained.new_tensor(mask)]))
    return new_tokens, new_trained, paired


def mean_kl(logprobs: Tensor, ref_logprobs: Tensor, paired: Tensor) -> Tensor:
    return ((logprobs - ref_logprobs).sum(1) * paired).mean().clamp(min=0)


def kto_loss(
    outputs: Outputs, ref: Tensor, kl: Tensor, label: Tensor, beta: float, weights: tuple[float, float]
) -> tuple[Tensor, dict[str, Tensor]]:
    assert outputs.logprobs is not None
    margin = beta * ((outputs.logprobs - ref).sum(1) - kl) * (2 * label - 1)
    return torch.where(label > 0, *weights) * torch.sigmoid(-margin), {"margin": margin}
