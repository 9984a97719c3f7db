"""Reads the data sets that users already have into validated, tokenized examples."""

from .dataset import Dataset, Lengths, load
from .display import render
from .example import DataOptions, Example, Tokens
from .order import rows_at
from .sources import resolve_source
from .tokenizer import load_tokenizer, stop_token_ids

__all__ = [
    "DataOptions",
    "Dataset",
    "Example",
    "Lengths",
    "Tokens",
    "load",
    "load_tokenizer",
    "render",
    "resolve_source",
    "rows_at",
    "stop_token_ids",
]
