"""Reads what a reward returned, in any convention, into plain numbers."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from numbers import Real
from typing import Any

from ..errors import RunError
from ..util.outages import is_outage
from ..util.user_code import user_traceback

MAX_EXTRA_CHARACTERS = 4096


@dataclass(frozen=True)
class ScoreFailure:
    """Why a sample, or a whole call, has no score."""

    reason: str
    divisible: bool = True  # whether one sample may be to blame, so that a part of the call could succeed
    outage: bool = False  # whether a service is to blame, and not the sample

    @classmethod
    def of_error(cls, error: BaseException) -> "ScoreFailure":
        return cls(user_traceback(error), outage=is_outage(error))


@dataclass(frozen=True)
class ScoreReply:
    scores: list[float | ScoreFailure | None]
    metrics: list[tuple[str, float]] = field(default_factory=list)
    extras: list[tuple[int, str, Any]] = field(default_factory=list)  # a sample's place, a name and a value


def read_reply(returned: Any, count: int, nan_is_none: bool = False) -> ScoreReply:
    """A list with a number, None, or dict with `score` for each sample; or a dict with `rewards`."""
    metrics: list[tuple[str, float]] = []
    own: list[tuple[int, str, Any]] = []
    if isinstance(returned, Mapping) and "rewards" in returned:
        logs = returned.get("extra_logs")
        extras = {"scores": returned.get("scores"), **(logs if isinstance(logs, Mapping) else {})}
        metrics += [metric for name, value in extras.items() for metric in mean_metric(name, value)]
        own += [extra for name, value in extras.items() for extra in sample_extras(name, value, count)]
        returned = returned["rewards"]
    items = _plain(returned)
    if count == 1 and items is not None and not isinstance(items, list):
        items = [items]
    if not isinstance(items, list) or len(items) != count:
        # Not a failure to retry in parts: on one sample at a time, a wrong function could look right.
        what = f"{len(items)} scores" if isinstance(items, list) else f"{returned!r:.200}"
        raise RunError(
            f"was given {count} samples and returned {what}. It must return a list with a number or None "
            "for each; if it scores one sample at a time, set chunk_size: 1."
        )
    for place, item in enumerate(items):
        if isinstance(item, Mapping):
            own += [(place, str(name), _extra(value)) for name, value in item.items() if name != "score"]
            metrics += [
                m for name, value in item.items() if name != "score" for m in mean_metric(name, value)
            ]
    if nan_is_none:  # as in TRL
        items = [
            None if isinstance(one := _plain(item), float) and math.isnan(one) else item for item in items
        ]
    return ScoreReply([_score(item) for item in items], metrics, own)


def is_one_number(returned: Any) -> bool:
    """Whether a reply in OpenRLHF's form scores a single sample, whatever it was given."""
    return _number(returned.get("rewards") if isinstance(returned, Mapping) else returned) is not None


def joined_replies(replies: list[ScoreReply]) -> ScoreReply:
    scores = [score for reply in replies for score in reply.scores]
    extras = [(place, name, value) for place, reply in enumerate(replies) for _, name, value in reply.extras]
    return ScoreReply(scores, [metric for reply in replies for metric in reply.metrics], extras)


def sample_extras(name: Any, values: Any, count: int) -> list[tuple[int, str, Any]]:
    """Nothing, unless there is one value for each sample."""
    values = _plain(values)
    listed = values if isinstance(values, list) else [] if values is None else [values]
    return (
        [(place, str(name), _extra(value)) for place, value in enumerate(listed)]
        if len(listed) == count
        else []
    )


def mean_metric(name: Any, value: Any) -> list[tuple[str, float]]:
    """The mean of the finite numbers in `value` under its name, or nothing if it has none."""
    value = _plain(value)
    numbers = [_number(item) for item in (value if isinstance(value, list) else [value])]
    finite = [number for number in numbers if number is not None]
    return [(str(name), sum(finite) / len(finite))] if finite else []


def _extra(value: Any) -> Any:
    if value is None or isinstance(value := _plain(value), bool):
        return value
    return str(value)[:MAX_EXTRA_CHARACTERS] if (number := _number(value)) is None else number


def _score(item: Any) -> float | ScoreFailure | None:
    value = item.get("score", item) if isinstance(item, Mapping) else item
    if value is None or isinstance(value, ScoreFailure):
        return value
    number = _number(value)
    if number is None:
        wanted = "a dict with 'score'" if isinstance(value, Mapping) else "a finite number or None"
        return ScoreFailure(f"It returned {value!r:.200}, which is not {wanted}.")
    return number


def _number(value: Any) -> float | None:
    value = _plain(value)
    if isinstance(value, list) and len(value) == 1:  # a classifier's [samples, 1]
        value = value[0]
    try:
        return float(value) if isinstance(value, Real | Decimal) and math.isfinite(value) else None
    except OverflowError:
        return None


def _plain(value: Any) -> Any:
    """Tensors, arrays, tuples and generators as lists or numbers."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, tuple | Iterator) else value
