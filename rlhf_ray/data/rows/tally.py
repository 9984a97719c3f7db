"""Counts the rows that something is wrong with, and keeps the first of them to show."""

from dataclasses import dataclass


@dataclass
class RowTally:
    count: int = 0
    first: str = ""  # its place, and what is wrong
    _first_row: int = 0

    def add(self, row: int, where: str, problem: object) -> None:
        if not self.count or row < self._first_row:
            self.first, self._first_row = f"{where}: {problem}.", row
        self.count += 1

    def __str__(self) -> str:
        return f"{self.count:,} row{'s' * (self.count != 1)}"
