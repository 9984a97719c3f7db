"""Refuses a judge that could not do its work on some domain's rows, before any worker starts."""

from collections.abc import Mapping

import numpy as np

from ..data import Dataset, Example
from ..data.example import BrokenRow, Messages
from ..data.templates.shielding import TokenShield
from ..errors import JobError
from ..graph.judge_nodes import encode_question
from ..graph.nodes import JudgeNode, runs_on
from ..rewards.conventions import RewardInput
from ..rewards.judge_question import JudgeQuestion
from ..rewards.scores import RewardSample
from ..settings import JudgeSettings
from ..settings.domains import naming_domain
from .prepared_graph import PreparedGraph


def refuse_unfit_judges(prepared: PreparedGraph, rows_by_domain: Mapping[str, Dataset]) -> None:
    resolved = prepared.resolved
    on_cluster = {node.reward: node for node in resolved.judges}
    for name, config in resolved.graph.reward_functions.items():
        for domain, rows in rows_by_domain.items():
            if not (config.judge and runs_on(resolved.nodes[name], domain)):
                continue
            with naming_domain(domain):
                JudgeQuestion(config.judge).check_placeholders(
                    name, rows.column_names, rows.take([0])[0].columns
                )
                if name in on_cluster:
                    _refuse_long_questions(prepared, on_cluster[name], config.judge, rows, domain)


def _refuse_long_questions(
    prepared: PreparedGraph, node: JudgeNode, judge: JudgeSettings, rows: Dataset, domain: str
) -> None:
    """Their samples would rank last, which is a penalty on length that nobody has asked for."""
    resolved = prepared.resolved
    most = prepared.max_question_tokens(node)
    remedy = "Raise its max_question_tokens as far as its positions allow, or choose a judge with more."
    sampler = next(each for each in resolved.samplers if each.name == node.sampler)
    longest = sampler.generation.of_domain(domain).max_new_tokens
    if longest >= most:
        raise JobError(
            f"generation.max_new_tokens allows {longest:,} tokens, and the judge {judge.model} reads a question of "
            f"{most:,}. {remedy}"
        )

    question = JudgeQuestion(judge)
    sees = prepared.sees_images(node.role)

    def asked_of(example: Example) -> Messages:
        return question.messages_for(RewardInput.of(RewardSample(example, np.zeros(0), "", "")), sees)

    looked_at = range(len(rows) if question.shows_columns else 1)
    example = max(
        (rows.take([index])[0] for index in looked_at), key=lambda each: len(asked_of(each)[-1]["content"])
    )
    tokenizer = resolved.tokenizers[node.role]
    try:
        tokens = len(encode_question(tokenizer, TokenShield(tokenizer), judge, asked_of(example)))
    except BrokenRow as error:
        raise JobError(f"Reward {node.reward}: {judge.model} cannot be asked a question: {error}.") from None
    if tokens >= most:
        raise JobError(
            f"{example.where}: its question has {tokens:,} tokens without any response, and the judge {judge.model} "
            f"reads one of {most:,}. {remedy}"
        )
