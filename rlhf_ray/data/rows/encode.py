"""Tokenizes examples, and is the one owner of special tokens.

A conversation has exactly the tokens of its template. Plain text gets the tokenizer's BOS unless it
starts with one, and a completion an EOS unless it ends in one. Masks come from positions in the text.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ...images.files import ImageFile
from ...images.tokens import image_positions, keep_whole_images
from ..dialects.formats import RawExample
from ..example import BrokenRow, DataOptions, MaskedTokens
from ..templates.chat import CharSpan, ChatTemplate, common_length
from ..templates.image_markup import markup_of
from ..templates.image_parts import images_of
from ..templates.shielding import encode_shielded, is_shielded, unshielded
from ..templates.survival import RowPart
from ..templates.turns import TurnEnd, control_tokens, message_end, turn_end

MAX_TEXT_CHARACTERS = 2_000_000  # tokenizing takes about 150 bytes of memory a character

_LEAST_TEXT_TOKENS = 8  # of a truncated prompt, beside its images


@dataclass(frozen=True)
class MarkedText:
    """The text of one sequence, and the parts of it that are trained."""

    text: str
    spans: Sequence[CharSpan]
    chat: bool
    lost: Sequence[RowPart] = ()  # what the chat template left out
    images: Sequence[ImageFile] = ()  # in the order of their places


def added_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The ids that the tokenizer puts before and after a plain text."""
    bare, full = (tokenizer("a", add_special_tokens=add)["input_ids"] for add in (False, True))
    start = next((at for at in range(len(full)) if full[at : at + len(bare)] == bare), 0)
    return full[:start], full[start + len(bare) :]


class ExampleEncoder:
    def __init__(self, tokenizer: Any, pairs: bool, template_kwargs: Mapping[str, Any] | None = None) -> None:
        self._tokenizer, self._pairs, self._template_kwargs = tokenizer, pairs, template_kwargs or {}
        self._opening, _ = added_tokens(tokenizer)
        self._control = control_tokens(tokenizer)
        self._message_end = message_end(tokenizer)
        self._markup = markup_of(tokenizer)
        self._bos, self._eos = tokenizer.bos_token_id, tokenizer.eos_token_id

    @cached_property
    def turn_end(self) -> TurnEnd:
        return turn_end(self._tokenizer, self._template_kwargs)

    def mark(self, draft: RawExample) -> tuple[str, list[MarkedText]]:
        """The prompt as rendered, and the text of each sequence."""
        prompt = draft.prompt
        if isinstance(prompt, str):
            completions = list(draft.completions)
            if self._markup:
                prompt, *completions = self._markup.shield([prompt, *completions])
            texts = [f"{prompt}{completion}" for completion in completions]
            marked = [MarkedText(text, [(len(prompt), len(text))], False) for text in texts]
            marked = marked or [MarkedText(prompt, [], False)]
        else:
            chat = ChatTemplate(self._tokenizer, draft.template_kwargs)
            replies = [reply for reply in draft.completions if isinstance(reply, list)]
            rendered = [chat.replies(prompt, reply, draft.continues) for reply in replies] or [
                chat.prompt(prompt)
            ]
            marked = []
            for (text, spans, lost), reply in zip(rendered, replies or [[]], strict=True):
                marked.append(MarkedText(text, spans, True, lost, images_of(prompt + reply)))
            prompt = marked[0].text[: marked[0].spans[0][0]] if replies else marked[0].text
        for sequence in marked:
            _check_text(sequence.text)
        return unshielded(prompt), marked

    def end_tokens(self, tokens: MaskedTokens) -> set[int]:
        """The tokens with which the turns of a conversation end, or will end once they are sampled."""
        usual = set() if self.turn_end.token is None else {self.turn_end.token}
        if not tokens.mask.any():
            return usual
        is_last = tokens.mask & ~np.append(tokens.mask[1:], False)
        ends = set(tokens.ids[is_last].tolist()) & self._control
        if self._message_end in ends:  # it stands for the usual end in the turns before the last
            return (ends - {self._message_end}) | usual
        return ends

    def encode(self, batch: Sequence[MarkedText]) -> list[MaskedTokens]:
        """Tokenize each text whole: in parts, the tokens at the seams would differ from those in use."""
        with_offsets = self._tokenizer.is_fast and any(marked.spans for marked in batch)
        encoded = self._tokenizer(
            [marked.text for marked in batch],
            add_special_tokens=False,
            return_attention_mask=False,
            return_token_type_ids=False,
            return_offsets_mapping=with_offsets,
            verbose=False,
        )
        offsets = encoded["offset_mapping"] if with_offsets else [None] * len(batch)
        return [self._tokens(*each) for each in zip(batch, encoded["input_ids"], offsets, strict=True)]

    def shorten(self, tokens: MaskedTokens, options: DataOptions) -> MaskedTokens | None:
        """Keep the BOS, the prompt's images and its end, and then as much as fits. No EOS is written in.

        None if those images leave no room for a question. A later image that would be cut goes whole.
        """
        is_prompt = not tokens.mask.any()
        limits = [options.max_prompt_tokens, options.max_tokens if is_prompt else None]
        room = min([tokens.prompt_length, *filter(None, limits)])
        stays = np.zeros(tokens.prompt_length, bool)
        stays[:1] = tokens.ids[0] == self._bos and room > 1
        images = image_positions(tokens.ids[: tokens.prompt_length])
        for positions in images:
            # With the tokens that frame it.
            stays[max(0, positions[0] - 2) : positions[-1] + 2] = True
        text_room = room - np.count_nonzero(stays)
        if images and room < tokens.prompt_length and text_room < _LEAST_TEXT_TOKENS:
            return None
        text = np.flatnonzero(~stays)
        stays[text[len(text) - text_room :]] = True
        keep = np.r_[np.flatnonzero(stays), tokens.prompt_length : len(tokens.ids)][: options.max_tokens]
        keep = keep_whole_images(tokens.ids, keep)
        return MaskedTokens(tokens.ids[keep], tokens.mask[keep])

    def _tokens(self, marked: MarkedText, ids: list[int], offsets: list[CharSpan] | None) -> MaskedTokens:
        if is_shielded(marked.text):
            ids = encode_shielded(self._tokenizer, marked.text)
            offsets = None
        trained, closed = [], False
        for start, end in marked.spans:
            if marked.chat and marked.text.startswith(self.turn_end.closing, end):
                end += len(self.turn_end.closing)
            first, stop, cut = self._token_range(marked.text, ids, offsets, (start, end))
            if marked.chat:
                stop, closed = self._through_end_of_turn(ids, stop, cut)
            else:
                closed = ids[-1:] == [self._eos]
            trained.append((first, stop))
        if trained and closed and self._pairs:
            ids = ids[: trained[-1][1]]  # a score is read at the last token, which in RL is the end of turn
        elif trained and not closed and self._eos is not None:
            first, stop = trained[-1]
            ids = [*(ids if self._is_blank(ids[stop:]) else ids[:stop]), self._eos]
            trained[-1] = (first, len(ids))
        opening = [] if marked.chat or ids[: len(self._opening)] == self._opening else self._opening
        mask = np.zeros(len(opening) + len(ids), dtype=np.bool_)
        for first, stop in trained:
            mask[max(1, len(opening) + first) : len(opening) + stop] = True
        tokens = np.array(opening + ids, dtype=np.int32)
        if not (self._markup and marked.images):
            return MaskedTokens(tokens, mask)
        expanded, repeats = self._markup.expand(tokens, marked.images)
        return MaskedTokens(expanded, np.repeat(mask, repeats))

    def _token_range(
        self, text: str, ids: list[int], offsets: list[CharSpan] | None, span: CharSpan
    ) -> tuple[int, int, bool]:
        """The tokens that overlap a span, and whether the span ends inside the last of them."""
        if offsets is None:
            # As with a tokenizer written in Python: see how far the tokens of each prefix agree.
            heads = [encode_shielded(self._tokenizer, text[:at]) for at in span]
            first, stop = (common_length(head, ids) for head in heads)
            cut = stop < len(heads[1])
            return first, stop + cut, cut
        first = bisect_right(offsets, span[0], key=lambda offset: offset[1])
        stop = (
            len(ids) if span[1] == len(text) else bisect_left(offsets, span[1], key=lambda offset: offset[0])
        )
        return first, stop, stop > 0 and offsets[stop - 1][1] > span[1]

    def _through_end_of_turn(self, ids: list[int], stop: int, cut: bool) -> tuple[int, bool]:
        """Extend a reply over the token that ends it, if the template has one."""
        if cut and ids[stop - 1] in self._control and not self._is_blank([ids[stop - 1]]):
            return stop, True
        for at in range(stop, len(ids)):
            if not self._is_blank([ids[at]]):
                return (at + 1, True) if ids[at] in self._control else (stop, False)
        return stop, ids[stop - 1] == self._eos

    def _is_blank(self, ids: list[int]) -> bool:
        return not ids or not self._tokenizer.decode(ids).strip()


def align_pair(chosen: MaskedTokens, rejected: MaskedTokens) -> tuple[MaskedTokens, MaskedTokens]:
    """Train both plain texts from where they part: a token may join the prompt's end with only one."""
    shared = min(chosen.prompt_length, rejected.prompt_length)
    start = max(1, common_length(chosen.ids[:shared].tolist(), rejected.ids[:shared].tolist()))
    first, second = (MaskedTokens(side.ids, np.arange(len(side.ids)) >= start) for side in (chosen, rejected))
    return first, second


def refuse_losses(sequences: Sequence[MarkedText]) -> None:
    """Raises BrokenRow if the chat template has left out anything but the reasoning of earlier turns."""
    if lost := [part.name for each in sequences for part in each.lost if not part.optional]:
        raise BrokenRow(
            f"the chat template leaves out {lost[0]}. Set a chat_template that keeps it, or remove it from the row"
        )


def _check_text(text: str) -> None:
    if len(text) > MAX_TEXT_CHARACTERS:
        raise BrokenRow(f"the text has {len(text):,} characters, over the limit of {MAX_TEXT_CHARACTERS:,}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BrokenRow(f"the text has half of a character, {text[error.start]!a}. Remove it") from None
