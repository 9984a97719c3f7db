"""A schedule of drafts in words."""

from ..engines.drafting import DraftSchedule
from ..engines.rollouts import UNLIMITED


def describe_schedule(schedule: DraftSchedule) -> str:
    """Such as "3 drafts up to 5 samples, 1 up to 22"."""
    if not schedule:
        return "no drafts"
    (rows, length), *larger = schedule
    first = f"{length} draft{'' if length == 1 else 's'}"
    if rows == UNLIMITED:
        return f"{first} for each sample"
    parts = [f"{first} up to {rows:,} sample{'' if rows == 1 else 's'}"]
    parts += [f"{length} up to {rows:,}" for rows, length in larger]
    return ", ".join(parts)
