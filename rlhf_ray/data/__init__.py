"""Reads the data sets that users already have into validated, tokenized examples."""

from .dataset import Dataset, DatasetLengths, load_dataset
from .display import render_example
from .example import DataOptions, Example, MaskedTokens
from .order import rows_at
from .sources import resolve_source
from .tokenizer import load_tokenizer
from .turns import stop_token_ids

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
