"""The one owner of where a turn ends: for training, sampling, reward models, exports and serving."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ..example import BrokenRow
from ..syntax.reasoning import reasoning_syntax
from .chat import STAND_IN, ChatTemplate, common_length


class TurnEnd(NamedTuple):
    """What a chat template writes after the assistant's words."""

    closing: str = ""  # ordinary text, such as " [END]"
    token: int | None = None  # the special token after that, if there is one


def control_tokens(tokenizer: Any) -> set[int]:
    """The tokens that may end a turn. Some tokenizers add runs of spaces as tokens, which are not among them."""
    added = {number for text, number in tokenizer.get_added_vocab().items() if text.strip(" \t\n▁")}
    return added | set(tokenizer.all_special_ids)


def message_end(tokenizer: Any) -> int | None:
    """In a model with channels, such as gpt-oss: the token that ends one message of a turn, and so is no stop token."""
    syntax = reasoning_syntax(tokenizer)
    return tokenizer.get_added_vocab().get(syntax.closing) if syntax and syntax.has_channels else None


def turn_end(tokenizer: Any, template_kwargs: Mapping[str, Any]) -> TurnEnd:
    question, reply = {"role": "user", "content": "?"}, {"role": "assistant", "content": STAND_IN}
    try:
        chat = ChatTemplate(tokenizer, template_kwargs)
        last, earlier = (
            chat.render(messages).partition(STAND_IN)[2]
            for messages in ([question, reply], [question, reply, question])
        )
    except BrokenRow:  # there is no template, or it asks for more than such a conversation has
        return TurnEnd()
    control = control_tokens(tokenizer) - {message_end(tokenizer)}
    for token in tokenizer.encode(last, add_special_tokens=False):
        if token in control:
            return TurnEnd(last.partition(tokenizer.convert_ids_to_tokens(token))[0].rstrip(), token)
    return TurnEnd(last[: common_length(last, earlier)].rstrip())


def stop_token_ids(tokenizer: Any, *others: Iterable[int | None]) -> tuple[int, ...]:
    """The tokenizer's EOS, and then those that the model's files state and those that end the data's turns."""
    ids = [tokenizer.eos_token_id, *(token for tokens in others for token in tokens)]
    return tuple(dict.fromkeys(token for token in ids if token is not None))
