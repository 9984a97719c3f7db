"""From the outputs of a generate call to the texts and samples that rewards read.

A response is decoded once, by its call's text map. All rewards, and the stored samples, read that map's output.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from ..episodes.summary import EpisodeSummary, episode_sample
from ..rewards.scores import RewardSample
from .definition import GraphDefinition
from .nodes import GenerateNode, MapContext, Value


def text_of(graph: GraphDefinition, sampler: GenerateNode) -> Value:
    """The responses as rewards get them; of an episode, the model's own turns. The first use adds the map."""
    if sampler.name not in graph.texts:
        name = f"{sampler.name}_text"
        if sampler.generation.has_episodes:
            outputs = graph.add_map(name, _own_turns, [sampler.output("episode")], remote=True)
        else:
            decode = partial(_decode_responses, sampler.name)
            outputs = graph.add_map(name, decode, [sampler.output("response")], remote=True)
        graph.texts[sampler.name] = outputs[0]
    return graph.texts[sampler.name]


def scored_values(graph: GraphDefinition, sampler: GenerateNode) -> list[Value]:
    """What `reward_samples` takes."""
    if sampler.generation.has_episodes:
        return [sampler.output(name) for name in ("tokens", "trained", "episode", "environment")]
    return [sampler.output("response"), text_of(graph, sampler)]


def reward_samples(
    context: MapContext, sampler: str, inputs: Sequence[list], convention: str | None
) -> list[RewardSample]:
    """The samples as a reward reads them, from the entries of `scored_values`.

    Only OpenRLHF's `convention` reads special tokens, and only TRL's a parsed reply. None may read both.
    """
    decoder = context.decoders[sampler]
    examples = [context.examples[row] for row, _ in context.ids]
    with_specials = convention in ("openrlhf", None)
    if len(inputs) > 2:
        read_episode = partial(episode_sample, decoder, with_specials=with_specials)
        return list(map(read_episode, examples, *inputs))
    responses, texts = inputs
    whole_texts = decoder.continuations(responses) if with_specials else [""] * len(texts)
    messages = decoder.parsed(examples, responses) if convention in ("trl", None) else [None] * len(texts)
    samples = zip(examples, responses, texts, whole_texts, messages, strict=True)
    return [RewardSample(*fields) for fields in samples]


def _decode_responses(sampler: str, context: MapContext, responses: list[np.ndarray]) -> list[list]:
    examples = [context.examples[row] for row, _ in context.ids]
    return [context.decoders[sampler].texts(examples, responses)]


def _own_turns(_: MapContext, episodes: list[str]) -> list[list]:
    return [[EpisodeSummary.from_json(episode).text for episode in episodes]]
