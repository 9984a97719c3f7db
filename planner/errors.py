"""The planner's one exception."""

from collections.abc import Iterable
from difflib import get_close_matches


class PlanError(ValueError):
    """A graph, cluster or plan that cannot work. The message says why, and what to change."""


def unknown_name_error(what: str, given: object, known: Iterable[str]) -> PlanError:
    """The error for a name that is not among the known ones, with the nearest of them."""
    names = list(known)
    nearest = get_close_matches(str(given).lower(), names, n=1, cutoff=0.5)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return PlanError(f"Unknown {what} {given!r}.{hint} Choose from: {', '.join(names)}.")


class NoFitError(PlanError):
    """No plan has the memory that it needs."""
