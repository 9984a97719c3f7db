"""Reads the data sets that users already have into validated, tokenized examples."""

from .example import DataOptions, Example, MaskedTokens
from .reading.sources import resolve_source
from .rows.dataset import Dataset, DatasetLengths, load_dataset
from .rows.display import render_example
from .rows.order import rows_at
from .templates.turns import stop_token_ids
from .tokenizer import load_tokenizer

__all__ = [
    "DataOptions",
    "Dataset",
    "DatasetLengths",
    "Example",
    "MaskedTokens",
    "load_dataset",
    "load_tokenizer",
    "render_example",
    "resolve_source",
    "rows_at",
    "stop_token_ids",
]
