"""From the outputs of a generate call to the samples that rewards read."""

from collections.abc import Sequence

from .. import rewards as scorers
from ..episodes.summary import episode_sample
from .nodes import GenerateNode, MapContext, Value


def scored_values(sampler: GenerateNode) -> list[Value]:
    """What `reward_samples` takes."""
    names = (
        ("tokens", "trained", "episode", "environment") if sampler.generation.has_episodes else ("response",)
    )
    return [sampler.output(name) for name in names]


def reward_samples(context: MapContext, sampler: str, inputs: Sequence[list]) -> list[scorers.RewardSample]:
    decoder = context.decoders[sampler]
    examples = [context.examples[row] for row, _ in context.ids]
    if len(inputs) > 1:
        return [episode_sample(decoder, *each) for each in zip(examples, *inputs, strict=True)]
    (responses,) = inputs
    texts = decoder.texts(examples, responses)
    whole = decoder.continuations(responses)
    messages = decoder.parsed(examples, responses)
    return [
        scorers.RewardSample(*each) for each in zip(examples, responses, texts, whole, messages, strict=True)
    ]
