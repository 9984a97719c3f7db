"""Loads a whole data set in one pass, so that no row can fail once training has begun."""

import hashlib
import pickle
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import JobError
from ...images.files import map_images
from ...images.tokens import ImageInput, image_positions
from ..dialects.formats import RawExample, RowParser
from ..example import (
    BrokenRow,
    DataKind,
    DataOptions,
    DecodedRow,
    Example,
    MaskedTokens,
    Row,
    read_data_source,
)
from ..reading.image_columns import RowImageReader
from ..reading.sources import Source, read_rows
from ..reading.text_files import MAX_ROW_SIZE, TOO_LARGE, Rows
from ..templates.image_markup import image_inputs, markup_of
from ..templates.shielding import is_shielded
from .encode import ExampleEncoder, MarkedText, align_pair, refuse_losses
from .store import RecordStore
from .tally import RowTally

_BATCH_ROWS = 256
_BATCH_CHARACTERS = 500_000
MAX_DATA_SOURCES = 256  # beyond which `data_source` is some kind of id, and gets no metrics of its own
_MAX_COUNTED = 1000  # invalid rows, after which the rest of a file that will be refused is not read
_DEFAULTS = DataOptions()


@dataclass(frozen=True)
class DatasetLengths:
    """Tokens a sequence. The prompt is what precedes the first trained token; `trained` is the rest."""

    prompt_mean: float
    prompt_max: int
    trained_mean: float
    trained_max: int
    prompt_common: int = 0  # with which all prompts start
    images_mean: float = 0.0  # of a row
    image_tokens_mean: float = 0.0  # of an image
    image_tokens_max: int = 0


@dataclass(frozen=True, eq=False)
class Dataset:
    """Validated examples, in the order of their source."""

    column_names: tuple[str, ...]  # of the other columns; a row that lacks one has None there
    dropped: int
    truncated: int
    fingerprint: str  # of the tokens and columns, whatever the files are called
    lengths: DatasetLengths
    end_tokens: tuple[int, ...]  # with which the turns of its conversations end
    notices: tuple[str, ...]  # what a user should know of how its rows were read
    tolerated: str  # the rows that only `lenient` has let through, if any
    as_first_release: bool  # whether the first release surely made the same tokens and columns of it
    source_sizes: tuple[int, ...]  # the examples of each source, which lie one after the other
    # The values of the column `data_source`, with None if a row lacks it. It ends at one over MAX_DATA_SOURCES.
    data_sources: frozenset[str | None]
    _records: RecordStore = field(repr=False)
    _spool: Any = field(default=None, repr=False)  # the file with its images lasts as long as this does

    def __len__(self) -> int:
        return len(self._records)

    def take(self, indices: Iterable[int]) -> list[Example]:
        return [self._example(int(index)) for index in indices]

    def _example(self, index: int) -> Example:
        row, where, prompt, prompt_text, packed, columns, *later_fields = pickle.loads(self._records[index])
        sequences = tuple(
            MaskedTokens(np.frombuffer(ids, np.int32).copy(), np.frombuffer(mask, np.bool_).copy())
            for ids, mask in packed
        )
        filled = {name: columns.get(name) for name in self.column_names}
        return Example(row, where, prompt, prompt_text, sequences, filled, *later_fields)


def load_dataset(
    source: Source,
    kind: DataKind,
    tokenizer: Any,
    options: DataOptions = _DEFAULTS,
    *,
    held_out: bool = False,
) -> Dataset:
    """Read, check and tokenize every row. A JobError counts the invalid ones, and names the first.

    Where a source has several splits and names none, `held_out` picks validation or test over train.
    """
    encoder = ExampleEncoder(tokenizer, kind == "pairs", options.chat_template_kwargs)
    takes_images = markup_of(tokenizer) is not None
    parser = RowParser(kind, options, takes_images)
    image_reader = RowImageReader(options.columns)
    builder = _Builder(kind, options, encoder, tokenizer)
    rows = _limited(source, parser.header_names, held_out, options.max_rows, builder.source_starts)
    read = image_reader.read_rows(rows) if takes_images else rows
    for batch in _batches(read, parser, encoder, builder.invalid):
        encoded = iter(encoder.encode([marked for item in batch for marked in item.marked]) if batch else [])
        for item in batch:
            builder.add(item, tuple(next(encoded) for _ in item.marked))
        if builder.gives_up:
            break
    loaded = builder.finish(str(source) if isinstance(source, str | Path) else "The data")
    return replace(loaded, _spool=image_reader.spool)


def _limited(
    source: Source, header_names: set[str], held_out: bool, most: int | None, starts: list[int]
) -> Rows:
    """Notes in `starts` the number of each source's first row. Rows that are given as dicts are one source."""
    listed = not isinstance(source, str | Path) and all(isinstance(item, str | Path) for item in source)
    sources: list[Any] = [[item] for item in source] if listed else [source]  # type: ignore[union-attr]
    count = 0
    for rows in [read_rows(each, header_names, held_out) for each in sources]:
        starts.append(count)
        for row in islice(rows, most):
            count += 1
            yield row


@dataclass(frozen=True)
class _Item:
    row: int
    where: str
    source: Row
    draft: RawExample
    prompt_text: str
    marked: list[MarkedText]


def _batches(
    rows: Iterable[tuple[str, Row | BrokenRow]], parser: RowParser, encoder: ExampleEncoder, invalid: RowTally
) -> Iterator[list[_Item]]:
    batch: list[_Item] = []
    characters = 0
    for number, (where, row) in enumerate(rows):
        try:
            if isinstance(row, BrokenRow):
                raise row
            items = [_Item(number, where, row, draft, *encoder.mark(draft)) for draft in parser.parse(row)]
        except BrokenRow as error:
            invalid.add(number, where, error)
            items = []
        batch += items
        characters += sum(len(marked.text) for item in items for marked in item.marked)
        if (number + 1) % _BATCH_ROWS == 0 or characters >= _BATCH_CHARACTERS:
            yield batch
            batch = []
            characters = 0
    yield batch


class _Builder:
    """Applies the policies for invalid and overlong rows to each example, stores it, and keeps the totals."""

    def __init__(self, kind: DataKind, options: DataOptions, encoder: ExampleEncoder, tokenizer: Any) -> None:
        self._kind = kind
        self._options = options
        self._encoder = encoder
        # A lenient run must be able to resume.
        self._drops_invalid = options.invalid == "drop" or options.lenient
        self._tokenizer = tokenizer
        self._template = str(tokenizer.chat_template)
        self._records = RecordStore()
        self._hash = hashlib.sha256()
        self._columns: dict[str, None] = {}
        self.source_starts: list[int] = []
        self._source_sizes: Counter[int] = Counter()
        self._data_sources: set[str | None] = set()
        self._dropped = 0
        self._truncated = 0
        self._sequences = 0
        self._prompt_sum = 0
        self._prompt_max = 0
        self._trained_sum = 0
        self._trained_max = 0
        self._images = 0
        self._image_tokens_sum = 0
        self._image_tokens_max = 0
        self._common: np.ndarray | None = None
        self.invalid = RowTally()
        self._overlong = RowTally()
        self._lossy = RowTally()
        self._without_reasoning = RowTally()
        self._typed_markup = RowTally()
        self._end_tokens: set[int] = set()
        self._unread_kwargs: set[str] = set()
        self._as_first_release = True

    @property
    def gives_up(self) -> bool:
        """Whether the data will be refused anyway, and enough rows have been counted."""
        invalid = 0 if self._drops_invalid else self.invalid.count
        return self._overlong.count + invalid >= _MAX_COUNTED

    def add(self, item: _Item, sequences: tuple[MaskedTokens, ...]) -> None:
        try:
            self._add(item, sequences)
        except BrokenRow as error:
            self.invalid.add(item.row, item.where, error)

    def finish(self, name: str) -> Dataset:
        self._refuse_rows(name)
        assert self._common is not None
        lengths = DatasetLengths(
            prompt_mean=self._prompt_sum / self._sequences,
            prompt_max=self._prompt_max,
            trained_mean=self._trained_sum / self._sequences,
            trained_max=self._trained_max,
            prompt_common=len(self._common),
            images_mean=self._images / len(self._records),
            image_tokens_mean=self._image_tokens_sum / max(1, self._images),
            image_tokens_max=self._image_tokens_max,
        )
        tolerated = ""
        if self._lossy.count:
            tolerated = f"{self._lossy} that a new run would refuse, such as {self._lossy.first}"
        return Dataset(
            column_names=tuple(self._columns),
            dropped=self._dropped,
            truncated=self._truncated,
            fingerprint=self._hash.hexdigest()[:32],
            lengths=lengths,
            end_tokens=tuple(sorted(self._end_tokens)),
            notices=tuple(self._notices()),
            tolerated=tolerated,
            as_first_release=self._as_first_release and not self.invalid.count,
            source_sizes=tuple(self._source_sizes[source] for source in range(len(self.source_starts))),
            data_sources=frozenset(self._data_sources),
            _records=self._records,
        )

    def _add(self, item: _Item, sequences: tuple[MaskedTokens, ...]) -> None:
        if not all(len(tokens.ids) for tokens in sequences):
            raise BrokenRow("the tokenizer makes no tokens of the text")
        is_chat = item.marked[0].chat
        if self._kind == "pairs" and not is_chat:
            sequences = align_pair(*sequences)
        end_tokens = [self._encoder.end_tokens(tokens) for tokens in sequences if is_chat]
        self._check_whole(item, sequences, all(end_tokens))
        # One side of a pair may be an empty reply, which then trains only the end of its turn.
        if item.draft.completions and all(start == end for each in item.marked for start, end in each.spans):
            raise BrokenRow("there is nothing to train: the assistant's messages are empty")
        if not self._trainable(sequences):
            raise BrokenRow("there is nothing to train: no token follows the prompt")
        self._note(item)
        if excess := next(filter(None, map(self._excess, sequences)), None):
            if self._options.overlong == "error":
                advice = "Raise the limit, or set data.overlong to drop or truncate"
                if in_images := np.count_nonzero(sequences[0].ids < 0):
                    advice += f". Images have {in_images} of those tokens, which data.max_image_pixels lowers"
                return self._overlong.add(item.row, item.where, f"{excess}. {advice}")
            shortened = [self._encoder.shorten(tokens, self._options) for tokens in sequences]
            sequences = tuple(tokens for tokens in shortened if tokens is not None)
            is_lost = len(sequences) < len(shortened) or _tied(sequences) or not self._trainable(sequences)
            if self._options.overlong == "drop" or is_lost:
                self._dropped += 1
                return
            self._truncated += 1
        self._store(item, sequences)
        self._end_tokens.update(*end_tokens)

    def _check_whole(self, item: _Item, sequences: tuple[MaskedTokens, ...], ends: bool) -> None:
        """Whether the tokens teach what the row says."""
        try:
            refuse_losses(item.marked)
            if _tied(sequences):
                raise BrokenRow("chosen and rejected are the same, so there is nothing to prefer")
            if self._kind == "texts" and not ends and self._trainable(sequences):
                raise BrokenRow(
                    "the model could not learn to stop: the chat template ends a turn with no special token, and "
                    "the tokenizer has no EOS. Set a chat_template that has one"
                )
        except BrokenRow as error:
            if not self._options.lenient:
                raise
            self._lossy.add(item.row, item.where, error)

    def _note(self, item: _Item) -> None:
        draft = item.draft
        end = self._encoder.turn_end
        if lost := [part.name for each in item.marked for part in each.lost if part.optional]:
            self._without_reasoning.add(item.row, item.where, lost[0])
        if any(each.images and is_shielded(each.text) for each in item.marked):
            self._typed_markup.add(item.row, item.where, "write <image> for an image's place")
        self._unread_kwargs.update(key for key in draft.template_kwargs if key not in self._template)
        parts = [part for part in (draft.prompt, *draft.completions) if isinstance(part, list)]
        is_rich = any(len(message) > 2 or message["role"] == "tool" for part in parts for message in part)
        is_reworked = bool(parts) and (
            is_rich
            or "tools" in draft.template_kwargs
            or "strftime_now" in self._template
            or (bool(draft.completions) and (bool(end.closing) or end.token is None))
        )
        if is_reworked or isinstance(item.source, DecodedRow) or draft.continues or draft.has_context:
            self._as_first_release = False

    def _refuse_rows(self, name: str) -> None:
        at_least = "At least " if self.gives_up else ""
        is_usable = bool(self._records or self._dropped or self._overlong.count)
        if self.invalid.count and not is_usable:
            others = f" None of {self.invalid} is valid." if self.invalid.count > 1 else ""
            raise JobError(self.invalid.first + others)
        if self.invalid.count and not self._drops_invalid:
            raise JobError(
                f"{self.invalid.first} {at_least}{self.invalid} cannot be used. To go on without them, set "
                "data.invalid to drop."
            )
        if self._overlong.count:
            others = f" {at_least}{self._overlong} are too long." if self._overlong.count > 1 else ""
            raise JobError(self._overlong.first + others)
        if not self._records and self._dropped:
            raise JobError(
                f"{name}: all {self._dropped} rows are too long. "
                "Raise data.max_prompt_tokens or data.max_tokens."
            )
        if not self._records:
            raise JobError(f"{name} has no rows.")

    def _notices(self) -> Iterator[str]:
        if self.invalid.count:
            yield f"{self.invalid} dropped as invalid. The first is {self.invalid.first}"
        if self._without_reasoning.count:
            yield (
                f"in {self._without_reasoning}, the chat template leaves out the reasoning of turns before the "
                f"last, as it does in use. The first is {self._without_reasoning.first}"
            )
        if self._typed_markup.count:
            yield (
                f"in {self._typed_markup} with images, the text has the model's own image token, which stays text. "
                f"The first is {self._typed_markup.first}"
            )
        if unread := sorted(self._unread_kwargs - {"tools"}):
            yield f"the chat template does not read {', '.join(unread)}, so that has no effect."

    def _trainable(self, sequences: tuple[MaskedTokens, ...]) -> bool:
        return self._kind == "prompts" or all(tokens.mask.any() for tokens in sequences)

    def _excess(self, tokens: MaskedTokens) -> str | None:
        prompt_limit = self._options.max_prompt_tokens
        limit = self._options.max_tokens
        if prompt_limit and tokens.prompt_length > prompt_limit:
            return (
                f"the prompt has {tokens.prompt_length} tokens and data.max_prompt_tokens is {prompt_limit}"
            )
        if limit and len(tokens.ids) > limit:
            return f"the sequence has {len(tokens.ids)} tokens and data.max_tokens is {limit}"
        return None

    def _images_in(self, item: _Item, sequences: tuple[MaskedTokens, ...]) -> tuple[ImageInput, ...]:
        """Those that truncation has left."""
        files = [file for marked in item.marked for file in marked.images]
        if not files:
            return ()
        left = {tokens.ids[places[0]] for tokens in sequences for places in image_positions(tokens.ids)}
        return tuple(image for image in image_inputs(self._tokenizer, files) if image.ids[0] in left)

    def _store(self, item: _Item, sequences: tuple[MaskedTokens, ...]) -> None:
        packed = [(tokens.ids.tobytes(), tokens.mask.tobytes()) for tokens in sequences]
        columns = item.draft.columns
        images = self._images_in(item, sequences)
        for_episodes = (
            (dict(item.source), item.draft.template_kwargs, item.draft.plain_prompt)
            if self._options.episodes
            else ()
        )
        try:
            record = pickle.dumps(
                (
                    item.row,
                    item.where,
                    item.draft.prompt,
                    item.prompt_text,
                    packed,
                    columns,
                    images,
                    markup_of(self._tokenizer) is not None and map_images(columns, str) is not columns,
                    *for_episodes,
                )
            )
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise BrokenRow(f"a column holds something that is not data ({error})") from None
        if len(record) > MAX_ROW_SIZE:
            raise BrokenRow(TOO_LARGE)
        self._records.append(record)
        self._source_sizes[bisect_right(self.source_starts, item.row) - 1] += 1
        self._columns.update(dict.fromkeys(columns))
        if len(self._data_sources) <= MAX_DATA_SOURCES:
            self._data_sources.add(read_data_source(columns))
        for ids, mask in packed:
            self._hash.update(len(mask).to_bytes(8, "little") + ids + mask)
        # Not the pickle, whose bytes depend on which equal strings are one object.
        self._hash.update(ascii(sorted(pair for pair in columns.items() if pair[1] is not None)).encode())
        for image in images:
            self._images += 1
            self._image_tokens_sum += image.tokens
            self._image_tokens_max = max(self._image_tokens_max, image.tokens)
        for tokens in sequences:
            prompt = tokens.prompt_length
            total = len(tokens.ids)
            self._sequences += 1
            self._prompt_sum += prompt
            self._trained_sum += total - prompt
            self._prompt_max = max(self._prompt_max, prompt)
            self._trained_max = max(self._trained_max, total - prompt)
            common = (tokens.ids if self._common is None else self._common)[:prompt]
            self._common = common[: np.append(common != tokens.ids[: len(common)], True).argmax()]


def _tied(sequences: tuple[MaskedTokens, ...]) -> bool:
    return len(sequences) == 2 and np.array_equal(sequences[0].ids, sequences[1].ids)
