"""What a model's processor writes for an image, and the ids that follow from that.

A rendered text has one image token for each run of an image's features, and no other: where someone has typed that
token's text, it is shielded. Once the text is tokenized, each such token becomes its run of the image's own ids.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np

from ...images.files import BadImage, ImageFile
from ...images.processors import (
    GemmaProcessor,
    IdeficsProcessor,
    ImageGeometry,
    ImageProcessor,
    QwenProcessor,
    StockProcessor,
)
from ...images.tokens import ImageInput
from ..example import BrokenRow, Messages
from .image_parts import BrokenImage, as_text_alone, images_of, with_parts
from .shielding import any_of, shield_texts

_IDEFICS_FRAME = "<fake_token_around_image>"
_PROBE = "q90417probe71409q"


class ImageMarkup:
    """A tokenizer whose model reads images has one, as its attribute `image_markup`."""

    def __init__(self, tokenizer: Any, processor: ImageProcessor, config: Mapping[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._processor = processor
        self._config = config
        self.token_id = self._stated_id("image_token")
        self._token = tokenizer.convert_ids_to_tokens(self.token_id)

    @cached_property
    def placeholder_ids(self) -> tuple[int, ...]:
        """The tokens that stand for features, and so mean nothing where a model draws them."""
        video = self._config.get("video_token_id")
        return (self.token_id, video) if isinstance(video, int) else (self.token_id,)

    def sized(self, file: ImageFile) -> ImageInput:
        geometry = self.geometry(file.width, file.height)
        return ImageInput(file, sum(geometry.runs), geometry.grid)

    def geometry(self, width: int, height: int) -> ImageGeometry:
        try:
            if isinstance(self._processor, StockProcessor):
                ids = self._processor.expanded_ids(width, height)
                return ImageGeometry(tuple(len(list(run)) for id, run in groupby(ids) if id == self.token_id))
            return self._processor.geometry(width, height)
        except BadImage as error:
            raise BrokenImage(f"an image of {width:,} x {height:,} cannot be used: {error}") from None

    def shield(self, value: Any) -> Any:
        return shield_texts(value, self._reserved)

    def shield_tools(self, template_kwargs: dict[str, Any]) -> dict[str, Any]:
        return template_kwargs | self.shield(
            {key: template_kwargs[key] for key in template_kwargs.keys() & {"tools"}}
        )

    def render(self, messages: Messages, apply_template: Callable[[Messages], str]) -> str:
        """The template places each image if it can. Otherwise the image's markup is a part of its message's text."""
        messages = self.shield(messages)
        images = images_of(messages)
        if None in images:
            raise BrokenImage("a message has a place for an image, but no image")
        if not images and not self._needs_parts:
            return apply_template(messages)
        in_parts = []
        for message in messages:
            is_listed = message.get("images") or self._needs_parts
            in_parts.append(with_parts(message, lambda _: {"type": "image"}) if is_listed else message)
        try:
            pieces = apply_template(in_parts).split(self._placeholder)
        except BrokenRow:
            pieces = []
        if len(pieces) != len(images) + 1:
            in_text = [as_text_alone(message, self._framed_placeholder) for message in messages]
            pieces = apply_template(in_text).split(self._placeholder)
        if len(pieces) != len(images) + 1:
            raise BrokenRow(f"the chat template shows {len(pieces) - 1} of the {len(images)} images")
        return pieces[0] + "".join(self._text_for(*each) for each in zip(images, pieces[1:], strict=True))

    def expand(self, ids: np.ndarray, images: Sequence[ImageFile]) -> tuple[np.ndarray, np.ndarray]:
        """A rendered text's ids with those of its images, and how many each of the given ones has become."""
        runs = [run for image in images for run in self.geometry(image.width, image.height).runs]
        is_run = ids == self.token_id
        if np.count_nonzero(is_run) != len(runs):
            raise BrokenImage(f"the tokenizer does not keep {self._token!r} as one token")
        repeats = np.ones(len(ids), np.int64)
        repeats[is_run] = runs
        expanded = np.repeat(ids, repeats)
        expanded[np.repeat(is_run, repeats)] = np.concatenate([self.sized(image).ids for image in images])
        return expanded, repeats

    def _text_for(self, image: ImageFile, after: str) -> str:
        processor = self._processor
        token = self._token
        rows, columns = self.geometry(image.width, image.height).tiles
        if isinstance(processor, StockProcessor):
            ids: list[int] = []
            for id, run in groupby(processor.expanded_ids(image.width, image.height)):
                ids += [id] if id == self.token_id else run
            return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False) + after
        if isinstance(processor, GemmaProcessor):
            return f"\n\n{self._placeholder}{token}{self._stated_token('eoi_token')}\n\n{after}"
        if not isinstance(processor, IdeficsProcessor):
            return token + after
        lines = []
        for row in range(1, rows + 1):
            tiles = (f"{_IDEFICS_FRAME}<row_{row}_col_{column}>{token}" for column in range(1, columns + 1))
            lines.append("".join(tiles) + "\n")
        if lines:
            lines.append("\n")
        return "".join(lines) + f"{_IDEFICS_FRAME}<global-img>{token}{_IDEFICS_FRAME}{after}"

    @cached_property
    def _placeholder(self) -> str:
        """What its chat template writes for an image, and its processor then replaces."""
        if isinstance(self._processor, GemmaProcessor):
            return self._stated_token("boi_token")
        return self._token

    @cached_property
    def _framed_placeholder(self) -> str:
        if isinstance(self._processor, QwenProcessor):
            return (
                self._stated_token("vision_start_token")
                + self._token
                + self._stated_token("vision_end_token")
            )
        return self._placeholder

    @cached_property
    def _reserved(self) -> Any:
        tokens = self._tokenizer.convert_ids_to_tokens(list(self.placeholder_ids))
        return any_of({self._placeholder, *filter(None, tokens)})

    @cached_property
    def _needs_parts(self) -> bool:
        """Whether its template loses a content that is a plain text, as Idefics3's does."""
        try:
            asked = [{"role": "user", "content": _PROBE}]
            return _PROBE not in self._tokenizer.apply_chat_template(asked, tokenize=False)
        except Exception:  # a template is a program, and may raise anything
            return True

    def _stated_id(self, name: str) -> int:
        return self._config[f"{name}_id"]

    def _stated_token(self, name: str) -> str:
        return self._tokenizer.convert_ids_to_tokens(self._stated_id(name))


def markup_of(tokenizer: Any) -> ImageMarkup | None:
    return vars(tokenizer).get("image_markup")


def image_inputs(tokenizer: Any, files: Sequence[ImageFile]) -> tuple[ImageInput, ...]:
    """Each once, as the tokenizer's model sizes it."""
    markup = markup_of(tokenizer)
    return tuple(map(markup.sized, dict.fromkeys(files))) if markup else ()


def with_images(tokenizer: Any, ids: list[int], messages: str | Messages) -> list[int]:
    """The ids of a text that was rendered from those messages, with their images' own."""
    markup = markup_of(tokenizer)
    images = images_of(messages)
    if not (markup and images):
        return ids
    return markup.expand(np.array(ids, np.int32), images)[0].tolist()


def stored_ids(tokenizer: Any, ids: np.ndarray) -> np.ndarray:
    """As the model's own processor gives them: with its image token for each of an image's."""
    markup = markup_of(tokenizer)
    return np.where(ids < 0, markup.token_id, ids).astype(ids.dtype) if markup else ids


def readable_ids(tokenizer: Any, ids: Sequence[int] | np.ndarray) -> list[int]:
    """For decoding: with one image token for each run of an image's."""
    if markup_of(tokenizer) is None:
        return ids.tolist() if isinstance(ids, np.ndarray) else list(ids)
    ids = np.asarray(ids, np.int64)
    goes_on = (ids < 0) & np.append(False, ids[:-1] < 0)[: len(ids)]
    return stored_ids(tokenizer, ids[~goes_on]).tolist()
