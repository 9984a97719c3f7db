"""The rows of several domains as one data set, in which each example knows its domain."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..example import Example
from .dataset import Dataset


@dataclass(frozen=True, eq=False, kw_only=True)
class DomainRows(Dataset):
    """Each domain is one of its sources. A row keeps the columns, and the number, that it has in its own domain."""

    parts: Mapping[str, Dataset]  # by domain

    def __len__(self) -> int:
        return sum(self.source_sizes)

    def _example(self, index: int) -> Example:
        for domain, rows in self.parts.items():
            if index < len(rows):
                (example,) = rows.take([index])
                return replace(example, domain=domain)
            index -= len(rows)
        raise IndexError("There is no such row.")


def join_domains(parts: Mapping[str, Dataset]) -> Dataset:
    """The rows of a job without domains, whose one part has an empty name, stay as they are."""
    if "" in parts:
        return parts[""]
    sets = list(parts.values())
    identity = " ".join(f"{domain} {rows.fingerprint}" for domain, rows in parts.items())
    joined: dict[str, Any] = {
        "column_names": tuple(dict.fromkeys(name for rows in sets for name in rows.column_names)),
        "dropped": sum(rows.dropped for rows in sets),
        "truncated": sum(rows.truncated for rows in sets),
        "fingerprint": hashlib.sha256(identity.encode()).hexdigest()[:32],
        # Planning reads each domain's own.
        "lengths": max((rows.lengths for rows in sets), key=lambda lengths: lengths.prompt_max),
        "end_tokens": tuple(sorted({token for rows in sets for token in rows.end_tokens})),
        "source_sizes": tuple(map(len, sets)),
        "data_sources": frozenset().union(*(rows.data_sources for rows in sets)),
    }
    return DomainRows(**vars(sets[0]) | joined, parts=dict(parts))


def rows_by_domain(rows: Dataset) -> dict[str, Dataset]:
    """The reverse of `join_domains`. The examples of each part still know their domain."""
    if not isinstance(rows, DomainRows):
        return {"": rows}
    return {domain: join_domains({domain: part}) for domain, part in rows.parts.items()}
