"""What goes into a reward model, and how its outputs become scores."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..data.chat import ChatTemplate
from ..data.encode import ExampleEncoder, added_tokens
from ..data.example import BrokenRow, Messages
from ..data.formats import RawExample
from ..data.messages import message_text
from ..errors import RunError
from .scores import RewardSample


def classifier_ids(
    samples: Sequence[RewardSample], tokenizer: Any, max_tokens: int | None, at_turn_end: bool = False
) -> list[NDArray[np.int32]]:
    """Prompt and response as the reward model saw its training data, with special tokens exactly once.

    An overlong text keeps its opening special tokens and its end, where the response is. `at_turn_end` is
    for a model trained here: its input goes through the encoder of its training data, and ends with the end token.
    """
    if not samples:
        return []
    if at_turn_end:
        return [_last(ids, tokenizer, max_tokens) for ids in _as_trained_here(samples, tokenizer)]
    texts, templated = zip(*(_text(sample, tokenizer) for sample in samples), strict=True)
    added, bos = added_tokens(tokenizer), tokenizer.bos_token_id
    encoded = tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"]
    sequences = []
    for ids, is_chat in zip(encoded, templated, strict=True):
        opening, closing = ([bos] if ids[:1] == [bos] else [], []) if is_chat else added
        if ids[: len(opening)] == opening:
            ids = ids[len(opening) :]
        if ids[len(ids) - len(closing) :] != closing:
            ids = ids + closing
        if max_tokens is not None:
            opening = opening[: max_tokens - 1]
            ids = ids[-(max_tokens - len(opening)) :]
        sequences.append(np.array(opening + ids, dtype=np.int32))
    return sequences


def classifier_scores(outputs: Sequence[NDArray[Any]], label: int) -> NDArray[np.float64]:
    """From each sample's logits [labels]. One label scores by its logit; several, by the probability of one."""
    logits = np.stack(outputs).astype(np.float64)
    if logits.shape[1] == 1:
        return logits[:, 0]
    return np.exp(logits[:, label] - np.logaddexp.reduce(logits, axis=1))


def _as_trained_here(samples: Sequence[RewardSample], tokenizer: Any) -> list[NDArray[np.int32]]:
    encoder, marked = ExampleEncoder(tokenizer, pairs=True), []
    for sample in samples:
        prompt = sample.example.prompt
        if isinstance(prompt, str) or not tokenizer.chat_template:
            draft = RawExample("", (_text(sample, tokenizer)[0],), {}, {})
        else:
            draft = RawExample(prompt, (_reply(sample),), {}, {}, continues=prompt[-1]["role"] == "assistant")
        try:
            marked += encoder.mark(draft)[1]
        except BrokenRow as error:
            raise RunError(f"{sample.example.where}: for the reward model, {error}.") from None
    return [tokens.ids for tokens in encoder.encode(marked)]


def _reply(sample: RewardSample) -> Messages:
    """An episode's calls and results become plain turns, which every template takes."""
    if not sample.episode or sample.episode.failed:
        return [{"role": "assistant", "content": sample.response}]
    turns = groupby(sample.episode.messages, lambda message: message["role"] == "assistant")
    return [
        {"role": "assistant" if own else "user", "content": "\n".join(map(message_text, messages))}
        for own, messages in turns
    ]


def _last(ids: NDArray[np.int32], tokenizer: Any, count: int | None) -> NDArray[np.int32]:
    kept = ids[-count:].copy() if count else ids
    if len(kept) > 1 and ids[0] in (tokenizer.bos_token_id, tokenizer.cls_token_id):
        kept[0] = ids[0]
    return kept


def _text(sample: RewardSample, tokenizer: Any) -> tuple[str, bool]:
    """The text, and whether the reward model's chat template made it. Never the policy's own markup."""
    prompt = sample.example.prompt
    if isinstance(prompt, str):
        return prompt + sample.response, False
    if prompt[-1]["role"] == "assistant":  # the response continues this message
        messages = [*prompt[:-1], {**prompt[-1], "content": prompt[-1]["content"] + sample.response}]
    else:
        messages = [*prompt, *_reply(sample)]
    if not tokenizer.chat_template:
        return "\n\n".join(message["content"] for message in messages), False
    try:
        return ChatTemplate(tokenizer, {}).render(messages), True
    except BrokenRow as error:
        raise RunError(f"{sample.example.where}: for the reward model, {error}.") from None
