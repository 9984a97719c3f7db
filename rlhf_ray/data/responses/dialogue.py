"""A conversation that grows turn by turn, as tokens.

Sampled tokens are never rendered again, so a template that rewrites history cannot change them. To encode an
observation, we render it after a stand-in for the model's turn, and keep what follows that turn. So an
observation costs the same however many turns came before it.
"""

from collections.abc import Collection, Mapping
from functools import cached_property
from itertools import takewhile
from typing import Any

from ..dialects.formats import RawExample
from ..example import BrokenRow, Messages
from ..rows.encode import ExampleEncoder, refuse_losses
from ..syntax.stop_strings import StopFinder
from ..syntax.tool_calls import Schemas, ToolCall
from ..templates.call_probe import written_call
from ..templates.chat import ChatTemplate, common_length
from ..templates.image_markup import with_images
from ..templates.messages import with_one_system_message
from ..templates.shielding import TokenShield, encode_shielded
from ..templates.spellings import spellings
from .replies import ReplyReader

# The characters that the tokens of a long text have on average, at the very most.
MAX_TOKEN_CHARACTERS = 64
_MARK = "q90417turn71409q"
_CUT = "\n[... cut ...]\n"


class Dialogue:
    """Encodes turns and observations. Its methods raise BrokenRow where the chat template cannot do what is asked."""

    def __init__(
        self,
        tokenizer: Any,
        stop_ids: Collection[int],
        tool_format: str = "auto",
        skip_special_tokens: bool = True,
        why_blind: str = "",
    ) -> None:
        """`why_blind` says why the model is to be shown no further images, if it is not."""
        self.tokenizer = tokenizer
        self.why_blind = why_blind
        self.reader = ReplyReader(tokenizer, stop_ids, tool_format, skip_special_tokens)
        self.stop_finder = StopFinder(tokenizer)
        self._encoder = ExampleEncoder(tokenizer, pairs=False)
        self._shield = TokenShield(tokenizer)

    @property
    def end_token(self) -> int:
        """The token with which a turn usually ends."""
        own = self.reader.turn_end
        return self.tokenizer.eos_token_id if own is None else own

    def opening(self, messages: Messages, kwargs: Mapping[str, Any]) -> list[int]:
        """The tokens of a prompt that an environment, an agent or a client has brought."""
        messages = self._shield.conversation(messages)
        try:
            return self._prompt_ids(messages, kwargs)
        except BrokenRow:
            # Some templates take a system message only at the start.
            merged = with_one_system_message(messages)
            if merged == messages:
                raise
            return self._prompt_ids(merged, kwargs)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def decode(self, ids: list[int]) -> str:
        return self.reader.decode(ids)

    def as_turn(self, text: str) -> list[int]:
        """The tokens of a turn in which the model writes this text, and then ends as it would."""
        ids = self.encode(text)
        if ids and ids[-1] in self._ends:
            return ids
        call_end = self.reader.call_end
        if call_end in self.reader.ends and self.reader.call_format.opening.search(text):
            return [*ids, call_end]
        return [*ids, self.end_token]

    def observation(self, prompt: Messages, kwargs: Mapping[str, Any], last: int, new: Messages) -> list[int]:
        """The tokens from a turn that ended with `last` to the next: they close the turn if it did not."""
        shielded = []
        for message in new:
            message = message | {"content": message["content"].replace(_MARK, "")}
            is_reply = message["role"] == "assistant"
            shielded.append(self._shield.words(message) if is_reply else self._shield.result(message))
        after = self._after_turn(ChatTemplate(self.tokenizer, kwargs), prompt, shielded)
        ids = with_images(self.tokenizer, encode_shielded(self.tokenizer, after), new)
        if last not in self._ends:
            return ids
        closing = list(takewhile(self._closers.__contains__, ids))
        # Cohere's template closes a turn with two tokens.
        if last in closing:
            return ids[closing.index(last) + 1 :]
        if closing or ids[:1] == [last]:
            return ids[1:]
        return ids

    def shortened(self, text: str, max_tokens: int) -> str:
        """The text itself if it has no more tokens than that. Both ends of a long output matter."""
        window = max_tokens * MAX_TOKEN_CHARACTERS
        if len(text) > window:
            # Tokenizing takes far more time and memory than the text does.
            head = self.encode(text[: window // 2])
            tail = self.encode(text[-window // 2 :])
        elif len(text.encode()) <= max_tokens:
            return text
        else:
            head = self.encode(text)
            tail = head
            if len(head) <= max_tokens:
                return text
        half = max(1, (max_tokens - len(self.encode(_CUT))) // 2)
        return self.decode(head[:half]) + _CUT + self.decode(tail[-half:])

    def written(self, call: ToolCall, tools: Schemas) -> str:
        """A turn with this call, as the template writes it."""
        prompt, text = written_call(self.tokenizer, call, tools, self._ends.values())
        closing = self.reader.syntax.closing
        if self.reader.leaves_reasoning_open(prompt) and closing not in text:
            return closing + text
        return text

    @cached_property
    def _ends(self) -> dict[int, str]:
        """By id, the tokens with which a turn may end."""
        ends = dict(self.reader.ends)
        if self.reader.call_end is not None:
            ends[self.reader.call_end] = self.reader.call_format.turn_end
        return ends

    @cached_property
    def _closers(self) -> set[int]:
        """The tokens with which the template closes a turn, and for which the model's own last token stands."""
        reader = self.reader
        if reader.turn_end is None:
            # A turn ends with the header of the next, which must stay.
            return set()
        closers = set(self._ends)
        if reader.call_end is not None and reader.call_format.turn_end_opens_result:
            closers.remove(reader.call_end)
        if reader.syntax.has_channels:
            closers.add(self.tokenizer.convert_tokens_to_ids(reader.syntax.closing))
        return closers

    def _prompt_ids(self, messages: Messages, kwargs: Mapping[str, Any]) -> list[int]:
        _, marked = self._encoder.mark(RawExample(messages, (), {}, kwargs))
        refuse_losses(marked)
        return self._encoder.encode(marked)[0].ids.tolist()

    def _after_turn(self, chat: ChatTemplate, prompt: Messages, new: Messages) -> str:
        """From the token that closes the model's turn, to the end of the next generation prompt."""
        calls = []
        for message in new:
            if message["role"] == "tool":
                call = ToolCall(message.get("name") or "tool", {"x": _MARK}, message.get("tool_call_id", ""))
                calls.append(call.to_entry())
        history = prompt[:-1] if prompt[-1]["role"] == "assistant" else prompt
        refusal = None
        for turn in _stand_in_turns(calls):
            for spelt in spellings([*history, turn, *new]):
                try:
                    _, mark, after = chat.render(spelt, add_generation_prompt=True).rpartition(_MARK)
                except BrokenRow as error:
                    refusal = refusal or error
                    continue
                if not mark:
                    continue
                rest = chat.render(spelt[: len(history) + 1]).rpartition(_MARK)[2].rstrip()
                return after[self._turn_end_in(after, rest, bool(calls)) :]
        raise refusal or BrokenRow("the chat template leaves out the assistant's earlier turns")

    def _turn_end_in(self, after: str, rest: str, has_calls: bool) -> int:
        """Where the stand-in's turn ends in the text `after` its mark. `rest` is that text if nothing follows it."""
        shared = common_length(after, rest)
        ends = [after.index(end) for end in self._ends.values() if end in after]
        if ends and min(ends) <= shared:
            return min(ends)
        return shared if has_calls else 0


def _stand_in_turns(calls: list[dict[str, Any]]) -> Messages:
    """The forms of a marked turn with these calls, in the order in which to try them."""
    if not calls:
        return [{"role": "assistant", "content": _MARK}]
    turns = []
    # Some templates write no calls. But Gemma 4's puts a content after the results, so that comes second.
    for content in ("", _MARK):
        # Some templates take one call a turn.
        for shown in (calls, calls[-1:]):
            turns.append({"role": "assistant", "content": content, "tool_calls": shown})
    return turns
