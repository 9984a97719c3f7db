"""The nodes of a judge on the cluster: a map that asks, its generate call, and a map that reads each verdict."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from .. import settings
from ..data.example import BrokenRow, Messages
from ..data.templates.chat import ChatTemplate
from ..data.templates.image_markup import image_inputs, markup_of, with_images
from ..data.templates.image_parts import images_of
from ..data.templates.messages import message_text
from ..data.templates.shielding import TokenShield, encode_shielded
from ..images.tokens import pack_images
from ..rewards.conventions import RewardInput
from ..rewards.judge_question import JudgeQuestion
from ..rewards.replies import MAX_EXTRA_CHARACTERS, ScoreFailure
from ..rewards.scores import RewardVerdict
from ..util.redaction import redact
from .columns import Columns
from .definition import GraphDefinition, ModelDefinition, first_free_name
from .nodes import GenerateNode, JudgeNode, MapContext, SampleId, Value
from .reward_samples import reward_samples, scored_values

VERDICT_TOKENS = 4096  # at most, by default: enough for a judge that thinks first
_CHARACTERS_PER_TOKEN = 3.5
_TEMPLATE_TOKENS = 32  # that a chat template puts around one message


def add_judge(
    graph: GraphDefinition, sampler: GenerateNode, config: settings.Reward
) -> tuple[str, tuple[Value, ...]]:
    """Adds a judge's nodes, and returns the reward's name and the values of its verdict and its failure."""
    judge = config.judge
    assert judge
    domains = config.domains
    role = _add_model(graph, config)
    name = graph.free_name((config.name or "judge") + "{}")
    ask = partial(_encode_questions, sampler.name, role, judge)
    inputs = scored_values(graph, sampler, domains)
    questions, images, lengths = graph.add_map(
        f"{name}_question", ask, inputs, outputs=3, remote=True, domains=domains
    )
    node = JudgeNode(
        name=graph.call_name(role, "gen", label=config.name if f"{role}_gen" in graph.nodes else None),
        role=role,
        questions=questions,
        images=images,
        generation=_generation_of(judge, sampler),
        sampler=sampler.name,
        reward=name,
        own_tokens=_TEMPLATE_TOKENS + round(JudgeQuestion(judge).own_characters / _CHARACTERS_PER_TOKEN),
        max_question_tokens=judge.max_question_tokens,
        domains=domains,
    )
    graph.nodes[node.name] = node
    graph.reward_functions[name] = config
    read = partial(_read_verdicts, node.name, name, judge)
    return name, graph.add_map(name, read, [*node.outputs, lengths], outputs=2, remote=True, domains=domains)


def encode_question(
    tokenizer: Any, shield: TokenShield, judge: settings.JudgeSettings, messages: Messages
) -> list[int]:
    """The judge's prompt. A sample cannot end its turn, since the text of a control token stays text.

    Raises BrokenRow if the chat template refuses the messages, or leaves one out.
    """
    messages = shield.result(messages)
    if tokenizer.chat_template:
        rendering = ChatTemplate(tokenizer, judge.sampling.chat_template_kwargs).prompt(messages)
        if rendering.lost:
            raise BrokenRow(f"its chat template leaves out {rendering.lost[0].name}")
        return with_images(tokenizer, encode_shielded(tokenizer, rendering.text), messages)
    opening = [token for token in tokenizer.encode("a")[:1] if token == tokenizer.bos_token_id]
    return opening + encode_shielded(tokenizer, "\n\n".join(map(message_text, messages)))


def split_questions(
    node: JudgeNode, questions: Mapping[SampleId, Any], most_tokens: int
) -> tuple[dict[SampleId, Any], Columns]:
    """Those that the judge is asked, and its outputs for the rest, which are empty or too long."""
    asked = {id: question for id, question in questions.items() if 0 < question.size <= most_tokens}
    rest = [id for id in questions if id not in asked]
    answers, truncated = node.outputs
    unanswered: Columns = {
        answers.key: dict.fromkeys(rest, np.zeros(0, np.int32)),
        truncated.key: dict.fromkeys(rest, False),
    }
    return asked, unanswered


def _add_model(graph: GraphDefinition, config: settings.Reward) -> str:
    """Judges that differ only in their questions share one model."""
    options = {key: value for key, value in config.options.items() if key != "max_failure_rate"}
    model = settings.parse_settings(settings.Model, config.model_path, "judge.model").but(**options)
    for role in graph.judge_roles:
        if graph.models[role].config == model:
            return role
    role = first_free_name("judge{}", graph.models, separator="")
    graph.models[role] = ModelDefinition(role, model, "lm")
    graph.judge_roles.add(role)
    return role


def _generation_of(judge: settings.JudgeSettings, sampler: GenerateNode) -> settings.Generation:
    given = judge.sampling
    return settings.Generation(
        max_new_tokens=given.max_completion_tokens or given.max_tokens or VERDICT_TOKENS,
        temperature=given.temperature,
        top_p=given.top_p,
        top_k=given.top_k,
        stop=given.stop,
        engine=sampler.generation.engine,
        # A head or a small model is the actor's alone.
        drafter="none" if sampler.generation.drafter == "none" else "auto",
    )


def _encode_questions(
    sampler: str, role: str, judge: settings.JudgeSettings, context: MapContext, *inputs: list
) -> list[list]:
    """Each sample's question, its images, and its length. The judge is spared an episode that has failed."""
    tokenizer = context.tokenizers[role]
    shield = TokenShield(tokenizer)
    question = JudgeQuestion(judge)
    questions = []
    images = []
    for sample in reward_samples(context, sampler, inputs, convention="text"):
        ids = []
        messages = []
        if not (sample.episode and sample.episode.failed):
            messages = question.messages_for(RewardInput.of(sample), sees=markup_of(tokenizer) is not None)
            ids = encode_question(tokenizer, shield, judge, messages)
        questions.append(np.array(ids, np.int32))
        images.append(pack_images(image_inputs(tokenizer, images_of(messages))))
    return [questions, images, [len(ids) for ids in questions]]


def _read_verdicts(
    call: str,
    name: str,
    judge: settings.JudgeSettings,
    context: MapContext,
    answers: list[np.ndarray],
    truncated: list[bool],
    question_lengths: list[int],
) -> list[list]:
    decoder = context.decoders[call]
    question = JudgeQuestion(judge)
    verdicts = []
    for answer, cut, question_tokens in zip(answers, truncated, question_lengths, strict=True):
        if len(answer):
            ids = answer[:-1] if answer[-1] in decoder.stop_ids else answer
            verdicts.append(_verdict_of(question, decoder.tokenizer.decode(ids.tolist()), cut))
        elif question_tokens:
            failure = ScoreFailure(
                f"With this sample the question has {question_tokens:,} tokens, too many to judge."
            )
            verdicts.append(RewardVerdict(math.nan, failure))
        else:
            verdicts.append(RewardVerdict(math.nan))
    answered = [place for place, answer in enumerate(answers) if len(answer)]
    totals = {
        "question_tokens": sum(question_lengths[place] for place in answered),
        "verdict_tokens": sum(map(len, answers)),
    }
    for key, total in totals.items():
        context.metrics[f"reward/{name}/{key}"] = total / max(1, len(answered))
        context.weights[f"reward/{name}/{key}"] = len(answered)
    return [verdicts, [verdict.failure for verdict in verdicts]]


def _verdict_of(question: JudgeQuestion, text: str, cut: bool) -> RewardVerdict:
    score = question.score_of(text, cut)
    extras = {"verdict": redact(text[-MAX_EXTRA_CHARACTERS:])}
    if isinstance(score, ScoreFailure):
        return RewardVerdict(math.nan, score, extras)
    return RewardVerdict(score, extras=extras)
