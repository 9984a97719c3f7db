"""The nodes of a reward model: a map that encodes its input, its placed call, and a map that picks the score."""

from functools import partial

import numpy as np

from .. import settings
from ..data.templates.image_markup import image_inputs
from ..data.templates.image_parts import images_of
from ..images.tokens import pack_images
from ..rewards.models import TrainedEnding, classifier_ids, classifier_scores, fitted_ids
from .definition import GraphDefinition, ModelDefinition
from .nodes import GenerateNode, InferNode, MapContext, Sequences, Value
from .reward_samples import episode_images, reward_samples, scored_values


def add_reward_model(
    graph: GraphDefinition, sampler: GenerateNode, config: settings.Reward
) -> tuple[str, tuple[Value, ...]]:
    """Adds a reward model's nodes, and returns its role and the values of its score."""
    # A graph that scores two rollouts, or two domains, holds each reward model once.
    role = next((role for role, known in graph.reward_models.items() if _is_same_model(known, config)), None)
    if role is None:
        count = len(graph.reward_models) + 1
        role = config.name or ("reward" if count == 1 else f"reward_{count}")
        if config.domains and role in graph.reward_models:
            role = f"{role}_{count}"
        options = {key: value for key, value in config.options.items() if key != "label"}
        graph.check_new_role(role)
        model = settings.parse_settings(settings.Model, config.model, f"models.{role}").but(**options)
        graph.models[role] = ModelDefinition(role, model, "classifier")
        graph.reward_models[role] = config
    domains = config.domains
    encode = partial(_classifier_input, sampler.name, sampler.role, role)
    inputs = [sampler.output("tokens"), *scored_values(graph, sampler, domains)]
    tokens, trained, images = graph.add_map(
        f"{role}_input", encode, inputs, outputs=3, remote=True, domains=domains
    )
    sequences = Sequences(tokens, trained, images=images)
    node = InferNode(graph.call_name(role, "inf"), role, sequences, "scores", domains=domains)
    graph.nodes[node.name] = node
    pick_label = partial(_pick_label, role, config.label)
    return role, graph.add_map(f"{role}_score", pick_label, node.outputs, domains=domains)


def _is_same_model(known: settings.Reward, config: settings.Reward) -> bool:
    if not config.domains:
        return known == config
    return (known.model, known.options) == (config.model, config.options)


def _classifier_input(
    sampler: str, actor: str, role: str, context: MapContext, tokens: list[np.ndarray], *inputs: list
) -> list[list]:
    spec = context.specs[role]
    tokenizer = context.tokenizers[role]
    images = episode_images(context, inputs)
    if tokenizer is not context.tokenizers[actor]:
        samples = reward_samples(context, sampler, inputs, convention="text")
        images = [pack_images(image_inputs(tokenizer, images_of(each.example.prompt))) for each in samples]
        whole = classifier_ids(samples, tokenizer, None, spec.scores_at_turn_end)
    elif spec.scores_at_turn_end:
        ending = TrainedEnding(tokenizer, context.decoders[sampler].reader.ends)
        whole = []
        for (row, _), sequence in zip(context.ids, tokens, strict=True):
            is_chat = not isinstance(context.examples[row].prompt, str)
            whole.append(np.array(ending.applied(sequence.tolist(), is_chat), np.int32))
    else:
        whole = tokens
    if spec.processor is None and any(sequence.min() < 0 for sequence in whole):
        # It has the policy's tokenizer, but reads only text.
        samples = reward_samples(context, sampler, inputs, convention="text")
        as_text = classifier_ids(samples, tokenizer, None, spec.scores_at_turn_end, sees=False)
        whole = [text if ids.min() < 0 else ids for ids, text in zip(whole, as_text, strict=True)]
    ids = fitted_ids(whole, tokenizer, spec.shape.max_positions or None)
    cut = [len(kept) < len(sequence) for kept, sequence in zip(ids, whole, strict=True)]
    context.metrics[f"reward/{role}/inputs_cut"] = sum(cut) / max(1, len(cut))
    return [ids, [np.zeros(len(sequence), bool) for sequence in ids], images]


def _pick_label(
    role: str, label: int | str | None, context: MapContext, outputs: list[np.ndarray]
) -> list[list]:
    scores = classifier_scores(outputs, context.specs[role].label_index(label))
    return [scores.tolist()]
