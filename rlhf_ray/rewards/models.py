"""What goes into a reward model, and how its outputs become scores."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..data.dialects.formats import RawExample
from ..data.example import BrokenRow, Messages
from ..data.rows.encode import ExampleEncoder, added_tokens
from ..data.templates.chat import STAND_IN, ChatTemplate, common_length
from ..data.templates.image_markup import markup_of, readable_ids, with_images
from ..data.templates.image_parts import as_text_alone
from ..data.templates.messages import message_text
from ..data.templates.shielding import TokenShield, encode_shielded
from ..data.templates.turns import turn_end
from ..errors import RunError
from ..images.tokens import keep_whole_images
from .scores import RewardSample


def classifier_ids(
    samples: Sequence[RewardSample],
    tokenizer: Any,
    max_tokens: int | None,
    at_turn_end: bool = False,
    sees: bool = True,
) -> list[NDArray[np.int32]]:
    """Prompt and response as the reward model saw its training data, with special tokens exactly once.

    A control token's text in a response stays text. An overlong input is cut by `fitted_ids`. `at_turn_end` is for a
    model trained here: its input goes through the encoder of its training data, and ends with the end token.
    """
    if not samples:
        return []
    shield = TokenShield(tokenizer)
    if not (sees and markup_of(tokenizer) and tokenizer.chat_template):
        samples = list(map(_without_images, samples))
    if at_turn_end:
        sequences = _as_trained_here(samples, tokenizer, shield)
    else:
        added = added_tokens(tokenizer)
        sequences = []
        for sample in samples:
            text, is_chat = _text(sample, tokenizer, shield)
            ids = with_images(tokenizer, encode_shielded(tokenizer, text), sample.example.prompt)
            sequences.append(np.array(ids if is_chat else _between(ids, *added), np.int32))
    return fitted_ids(sequences, tokenizer, max_tokens)


def query_ids(queries: Sequence[str], tokenizer: Any, at_turn_end: bool) -> list[NDArray[np.int32]]:
    """Of texts that are a prompt and a response already, with any markup of a chat template."""
    opening, closing = added_tokens(tokenizer)
    ending = TrainedEnding(tokenizer)
    sequences = []
    for query in queries:
        ids = tokenizer.encode(query, add_special_tokens=False, verbose=False)
        is_chat = ending.is_chat(query)
        if at_turn_end:
            ids = ending.applied(ids if is_chat else _between(ids, opening, []), is_chat)
        else:
            ids = _between(ids, opening, closing)
        sequences.append(np.array(ids, np.int32))
    return sequences


def fitted_ids(
    sequences: Sequence[NDArray[np.int32]], tokenizer: Any, max_tokens: int | None
) -> list[NDArray[np.int32]]:
    """An overlong sequence keeps its opening special tokens and its end, where the response is."""
    if max_tokens is None:
        return list(sequences)
    added, _ = added_tokens(tokenizer)
    fitted = []
    for ids in sequences:
        if len(ids) > max_tokens:
            opens = int(ids[0] in (tokenizer.bos_token_id, tokenizer.cls_token_id))
            kept = min(max(opens, common_length(added, ids[: len(added)].tolist())), max_tokens - 1)
            ids = ids[keep_whole_images(ids, np.r_[:kept, len(ids) + kept - max_tokens : len(ids)])]
        fitted.append(ids)
    return fitted


class TrainedEnding:
    """How every text ended in the training of a reward model here. Its score means something only at that token."""

    def __init__(self, tokenizer: Any, stop_ids: Collection[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._turn_end = turn_end(tokenizer, {})
        self._stop_ids = {*stop_ids, tokenizer.eos_token_id, self._turn_end.token}
        self._header = ""  # what the chat template puts between a question and its answer
        with suppress(BrokenRow):
            chat = ChatTemplate(tokenizer, {})
            question = {"role": "user", "content": STAND_IN}
            asked = chat.render([question], add_generation_prompt=True).partition(STAND_IN)[2]
            answered = chat.render([question, {"role": "assistant", "content": "."}]).partition(STAND_IN)[2]
            self._header = asked[: common_length(asked, answered)].strip()

    def is_chat(self, text: str) -> bool:
        return bool(self._header) and self._header in text

    def applied(self, ids: list[int], is_chat: bool) -> list[int]:
        """The same text with that ending, whether it had it, had another stop token, or was cut before any."""
        closing, token = self._turn_end if is_chat else ("", None)
        token = self._tokenizer.eos_token_id if token is None else token
        if token is None:
            return ids
        ids = ids[: self._words_end(ids)]
        if closing and not self._decode(ids[-len(closing.encode()) :]).endswith(closing):
            ids = ids + encode_shielded(self._tokenizer, closing)
        return [*ids, token]

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(readable_ids(self._tokenizer, ids))

    def _words_end(self, ids: list[int]) -> int:
        """Before the stop tokens at its end, and the blanks that a template puts after them."""
        end = len(ids)
        for at in reversed(range(len(ids))):
            if ids[at] in self._stop_ids:
                end = at
            elif end < len(ids) or self._decode([ids[at]]).strip():
                break
        return end


def classifier_scores(outputs: Sequence[NDArray[Any]], label: int) -> NDArray[np.float64]:
    """From each sample's logits [labels]. One label scores by its logit; several, by the probability of one."""
    logits = np.stack(outputs).astype(np.float64)
    if logits.shape[1] == 1:
        return logits[:, 0]
    return np.exp(logits[:, label] - np.logaddexp.reduce(logits, axis=1))


def _without_images(sample: RewardSample) -> RewardSample:
    prompt = sample.example.prompt
    if isinstance(prompt, str):
        return sample
    return replace(
        sample, example=replace(sample.example, prompt=[as_text_alone(each, "") for each in prompt])
    )


def _between(ids: list[int], opening: list[int], closing: list[int]) -> list[int]:
    """With each of the two once."""
    if ids[: len(opening)] != opening:
        ids = opening + ids
    if ids[len(ids) - len(closing) :] != closing:
        ids = ids + closing
    return ids


def _as_trained_here(
    samples: Sequence[RewardSample], tokenizer: Any, shield: TokenShield
) -> list[NDArray[np.int32]]:
    encoder = ExampleEncoder(tokenizer, pairs=True)
    marked = []
    for sample in samples:
        prompt = sample.example.prompt
        if isinstance(prompt, str) or not tokenizer.chat_template:
            draft = RawExample("", (_text(sample, tokenizer, shield)[0],), {}, {})
        else:
            continues = prompt[-1]["role"] == "assistant"
            draft = RawExample(
                _prompt(sample, shield), (_reply(sample, shield),), {}, {}, continues=continues
            )
        try:
            marked += encoder.mark(draft)[1]
        except BrokenRow as error:
            raise RunError(f"{sample.example.where}: for the reward model, {error}.") from None
    return [tokens.ids for tokens in encoder.encode(marked)]


def _prompt(sample: RewardSample, shield: TokenShield) -> Messages:
    """An episode's may hold what an environment or a tool has written."""
    prompt = sample.example.prompt
    assert not isinstance(prompt, str)
    return shield.conversation(prompt) if sample.episode else prompt


def _reply(sample: RewardSample, shield: TokenShield) -> Messages:
    """An episode's calls and results become plain turns, which every template takes."""
    if not sample.episode or sample.episode.failed:
        return [{"role": "assistant", "content": shield.words(sample.response)}]
    turns = []
    for is_own, messages in groupby(sample.episode.messages, lambda message: message["role"] == "assistant"):
        text = "\n".join(map(message_text, messages))
        if is_own:
            turns.append({"role": "assistant", "content": shield.words(text)})
        else:
            turns.append({"role": "user", "content": shield.result(text)})
    return turns


def _text(sample: RewardSample, tokenizer: Any, shield: TokenShield) -> tuple[str, bool]:
    """The text, and whether the reward model's chat template made it. Never the policy's own markup."""
    if isinstance(sample.example.prompt, str):
        return sample.example.prompt + shield.words(sample.response), False
    *earlier, last = _prompt(sample, shield)
    if last["role"] == "assistant":  # the response continues this message
        messages = [*earlier, last | {"content": last["content"] + shield.words(sample.response)}]
    else:
        messages = [*earlier, last, *_reply(sample, shield)]
    if not tokenizer.chat_template:
        return "\n\n".join(message["content"] for message in messages), False
    try:
        return ChatTemplate(tokenizer, {}).render(messages), True
    except BrokenRow as error:
        raise RunError(f"{sample.example.where}: for the reward model, {error}.") from None
