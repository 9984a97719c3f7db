"""From the outputs of a generate call to the texts and samples that rewards read.

A response is decoded once, by its call's text map. All rewards, and the stored samples, read that map's output.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ..episodes.summary import episode_sample, response_texts
from ..images.tokens import pack_images, unpack_images
from ..rewards.scores import RewardSample
from .definition import GraphDefinition
from .nodes import GenerateNode, MapContext, NodeDomains, Value

_EPISODE_FIELDS = ("tokens", "trained", "episode", "environment", "images")


def text_of(graph: GraphDefinition, sampler: GenerateNode) -> Value:
    """The responses as rewards get them; of an episode, the model's own turns. The first use adds the map."""
    if sampler.name not in graph.texts:
        name = f"{sampler.name}_text"
        if sampler.generation.has_episodes:
            inputs = [sampler.output("episode"), sampler.output("response")]
            outputs = graph.add_map(name, partial(_own_turns, sampler.name), inputs, remote=True)
        else:
            decode = partial(_decode_responses, sampler.name)
            outputs = graph.add_map(name, decode, [sampler.output("response")], remote=True)
        graph.texts[sampler.name] = outputs[0]
    return graph.texts[sampler.name]


def is_scored(domain: str, domains: NodeDomains) -> bool:
    """Whether a reward of those domains takes a call's samples of this one. Its name is empty if the call has none."""
    return not (domain and domains) or domain in domains


def scored_values(graph: GraphDefinition, sampler: GenerateNode, domains: NodeDomains) -> list[Value]:
    """What `reward_samples` takes for those domains: the values of plain samples, of episodes, or both."""
    kinds = set()
    for name, generation in sampler.generation.by_domain.items():
        if is_scored(name, domains):
            kinds.add(generation.has_episodes)
    values = []
    if True in kinds:
        values += [sampler.output(name) for name in _EPISODE_FIELDS]
    if False in kinds:
        values += [sampler.output("response"), text_of(graph, sampler)]
    return values


def reward_samples(
    context: MapContext, sampler: str, inputs: Sequence[list], convention: str | None
) -> list[RewardSample]:
    """The samples as a reward reads them, from the entries of `scored_values`.

    Only OpenRLHF's `convention` reads special tokens, and only TRL's a parsed reply. None may read both.
    """
    if len(inputs) < len(_EPISODE_FIELDS):
        return _plain_samples(context, sampler, *inputs, convention=convention)
    read_episode = partial(
        episode_sample, context.decoders[sampler], with_specials=_reads_specials(convention)
    )
    samples: dict[int, RewardSample] = {}
    plain = []
    for place, (row, _) in enumerate(context.ids):
        tokens, trained, episode, environment, images = (
            column[place] for column in inputs[: len(_EPISODE_FIELDS)]
        )
        if episode:
            example = context.examples[row]
            samples[place] = read_episode(
                example, tokens, trained, episode, environment, unpack_images(images)
            )
        else:
            plain.append(place)
    if plain:
        own = [[column[place] for place in plain] for column in inputs[len(_EPISODE_FIELDS) :]]
        plain_context = replace(context, ids=[context.ids[place] for place in plain])
        found = _plain_samples(plain_context, sampler, *own, convention=convention)
        samples.update(zip(plain, found, strict=True))
    return [samples[place] for place in range(len(context.ids))]


def episode_images(context: MapContext, inputs: Sequence[list]) -> list[np.ndarray]:
    """From the same entries: the images that each sample has brought, packed."""
    if len(inputs) < len(_EPISODE_FIELDS):
        return [pack_images(())] * len(context.ids)
    return inputs[_EPISODE_FIELDS.index("images")]


def _plain_samples(
    context: MapContext, sampler: str, *inputs: list, convention: str | None
) -> list[RewardSample]:
    decoder = context.decoders[sampler]
    examples = [context.examples[row] for row, _ in context.ids]
    responses, texts = inputs
    whole_texts = decoder.continuations(responses) if _reads_specials(convention) else [""] * len(texts)
    messages = decoder.parsed(examples, responses) if convention in ("trl", None) else [None] * len(texts)
    samples = zip(examples, responses, texts, whole_texts, messages, strict=True)
    return [RewardSample(*fields) for fields in samples]


def _reads_specials(convention: str | None) -> bool:
    return convention in ("openrlhf", None)


def _decode_responses(sampler: str, context: MapContext, responses: list[np.ndarray]) -> list[list]:
    examples = [context.examples[row] for row, _ in context.ids]
    return [context.decoders[sampler].texts(examples, responses)]


def _own_turns(
    sampler: str, context: MapContext, episodes: list[str], responses: list[np.ndarray]
) -> list[list]:
    examples = [context.examples[row] for row, _ in context.ids]
    return [response_texts(context.decoders[sampler], examples, responses, episodes)]
