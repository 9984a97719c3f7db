"""Loads a whole data set in one pass, so that no row can fail once training has begun."""

import hashlib
import pickle
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import JobError
from .encode import ExampleEncoder, MarkedText, align_pair
from .example import BrokenRow, DataKind, DataOptions, Example, MaskedTokens
from .formats import RawExample, RowParser
from .sources import Source, read_rows
from .store import RecordStore
from .text_files import MAX_ROW_SIZE, TOO_LARGE, Rows

_BATCH_ROWS, _BATCH_CHARACTERS = 256, 500_000
_DEFAULTS = DataOptions()


@dataclass(frozen=True)
class DatasetLengths:
    """Tokens a sequence. The prompt is what precedes the first trained token; `trained` is the rest."""

    prompt_mean: float
    prompt_max: int
    trained_mean: float
    trained_max: int
    total_max: int
    prompt_common: int = 0  # with which all prompts start


@dataclass(frozen=True, eq=False)
class Dataset:
    """Validated examples, in the order of their source."""

    column_names: tuple[str, ...]  # of the other columns; a row that lacks one has None there
    dropped: int
    truncated: int
    fingerprint: str  # of the tokens and columns, whatever the files are called
    lengths: DatasetLengths
    _records: RecordStore = field(repr=False)

    def __len__(self) -> int:
        return len(self._records)

    def take(self, indices: Iterable[int]) -> list[Example]:
        return [self._example(int(index)) for index in indices]

    def _example(self, index: int) -> Example:
        row, where, prompt, prompt_text, packed, columns = pickle.loads(self._records[index])
        sequences = tuple(
            MaskedTokens(np.frombuffer(ids, np.int32).copy(), np.frombuffer(mask, np.bool_).copy())
            for ids, mask in packed
        )
        filled = {name: columns.get(name) for name in self.column_names}
        return Example(row, where, prompt, prompt_text, sequences, filled)


def load_dataset(
    source: Source,
    kind: DataKind,
    tokenizer: Any,
    options: DataOptions = _DEFAULTS,
    *,
    held_out: bool = False,
) -> Dataset:
    """Read, check and tokenize every row. A JobError names the file and line of the first broken one.

    Where a source has several splits and names none, `held_out` picks validation or test over train.
    """
    parser, encoder = RowParser(kind, options), ExampleEncoder(tokenizer, pairs=kind == "pairs")
    builder = _Builder(kind, options, encoder)
    for batch in _batches(read_rows(source, parser.header_names, held_out), parser, encoder):
        encoded = iter(encoder.encode([marked for item in batch for marked in item.marked]))
        for item in batch:
            try:
                builder.add(item, tuple(next(encoded) for _ in item.marked))
            except BrokenRow as error:
                raise JobError(f"{item.where}: {error}.") from None
    return builder.finish(str(source) if isinstance(source, str | Path) else "The data")


@dataclass(frozen=True)
class _Item:
    row: int
    where: str
    draft: RawExample
    prompt_text: str
    marked: list[MarkedText]


def _batches(rows: Rows, parser: RowParser, encoder: ExampleEncoder) -> Iterator[list[_Item]]:
    batch: list[_Item] = []
    characters = 0
    for number, (where, row) in enumerate(rows):
        try:
            items = [_Item(number, where, draft, *encoder.mark(draft)) for draft in parser.parse(row)]
        except BrokenRow as error:
            raise JobError(f"{where}: {error}.") from None
        batch += items
        characters += sum(len(marked.text) for item in items for marked in item.marked)
        if len(batch) >= _BATCH_ROWS or characters >= _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


class _Builder:
    """Applies the length policy to each example, stores it, and keeps the totals."""

    def __init__(self, kind: DataKind, options: DataOptions, encoder: ExampleEncoder) -> None:
        self._kind, self._options, self._encoder = kind, options, encoder
        self._records, self._hash = RecordStore(), hashlib.sha256()
        self._columns: dict[str, None] = {}
        self._dropped = self._truncated = self._sequences = 0
        self._prompt_sum = self._trained_sum = self._prompt_max = self._trained_max = self._total_max = 0
        self._common: np.ndarray | None = None

    def add(self, item: _Item, sequences: tuple[MaskedTokens, ...]) -> None:
        if not all(len(tokens.ids) for tokens in sequences):
            raise BrokenRow("the tokenizer makes no tokens of the text")
        if self._kind == "pairs" and not item.marked[0].chat:
            sequences = align_pair(*sequences)
        if not self._trainable(sequences):
            raise BrokenRow("there is nothing to train: no token follows the prompt")
        if excess := next(filter(None, map(self._excess, sequences)), None):
            if self._options.overlong == "error":
                raise BrokenRow(f"{excess}. Raise the limit, or set data.overlong to drop or truncate")
            sequences = tuple(self._encoder.shorten(tokens, self._options) for tokens in sequences)
            tied = len(sequences) == 2 and np.array_equal(sequences[0].ids, sequences[1].ids)
            if self._options.overlong == "drop" or tied or not self._trainable(sequences):
                self._dropped += 1
                return
            self._truncated += 1
        self._store(item, sequences)

    def finish(self, name: str) -> Dataset:
        if not self._records and self._dropped:
            raise JobError(
                f"{name}: all {self._dropped} rows are too long. "
                "Raise data.max_prompt_tokens or data.max_tokens."
            )
        if self._common is None:
            raise JobError(f"{name} has no rows.")
        lengths = DatasetLengths(
            prompt_mean=self._prompt_sum / self._sequences,
            prompt_max=self._prompt_max,
            trained_mean=self._trained_sum / self._sequences,
            trained_max=self._trained_max,
            total_max=self._total_max,
            prompt_common=len(self._common),
        )
        fingerprint = self._hash.hexdigest()[:32]
        return Dataset(
            tuple(self._columns), self._dropped, self._truncated, fingerprint, lengths, self._records
        )

    def _trainable(self, sequences: tuple[MaskedTokens, ...]) -> bool:
        return self._kind == "prompts" or all(tokens.mask.any() for tokens in sequences)

    def _excess(self, tokens: MaskedTokens) -> str | None:
        prompt_limit, limit = self._options.max_prompt_tokens, self._options.max_tokens
        if prompt_limit and tokens.prompt_length > prompt_limit:
            return (
                f"the prompt has {tokens.prompt_length} tokens and data.max_prompt_tokens is {prompt_limit}"
            )
        if limit and len(tokens.ids) > limit:
            return f"the sequence has {len(tokens.ids)} tokens and data.max_tokens is {limit}"
        return None

    def _store(self, item: _Item, sequences: tuple[MaskedTokens, ...]) -> None:
        packed = [(tokens.ids.tobytes(), tokens.mask.tobytes()) for tokens in sequences]
        columns = item.draft.columns
        try:
            record = pickle.dumps(
                (item.row, item.where, item.draft.prompt, item.prompt_text, packed, columns)
            )
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise BrokenRow(f"a column holds something that is not data ({error})") from None
        if len(record) > MAX_ROW_SIZE:
            raise BrokenRow(TOO_LARGE)
        self._records.append(record)
        self._columns.update(dict.fromkeys(columns))
        for ids, mask in packed:
            self._hash.update(len(mask).to_bytes(8, "little") + ids + mask)
        # Not the pickle, whose bytes depend on which equal strings are one object.
        self._hash.update(ascii(sorted(pair for pair in columns.items() if pair[1] is not None)).encode())
        for tokens in sequences:
            prompt, total = tokens.prompt_length, len(tokens.ids)
            self._sequences += 1
            self._prompt_sum += prompt
            self._trained_sum += total - prompt
            self._prompt_max = max(self._prompt_max, prompt)
            self._trained_max = max(self._trained_max, total - prompt)
            self._total_max = max(self._total_max, total)
            common = (tokens.ids if self._common is None else self._common)[:prompt]
            self._common = common[: np.append(common != tokens.ids[: len(common)], True).argmax()]
