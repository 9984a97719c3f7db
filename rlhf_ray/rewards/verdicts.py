"""Finds the score in what a judge has written."""

import re
from typing import NamedTuple

_NUMBER = r"-?\d+(?:[.,]\d+)?"
_OUT_OF = rf"[\s*_\]]*(?:/|out\s+of)\s*(?P<top>{_NUMBER})"
_MARKUP = r"""[\s*_`"'$\[({]*(?:\\(?:boxed|textbf|mathbf)\{)?"""
# Such as `Score: 7`, `**Final rating (0-10):** 7/10`, `"score": 7`, `<score>7` or `a score of 7`.
_LABELLED = re.compile(
    rf"""\b(?:score|rating|grade)\b[*_"']*(?:\s*\([^()\n]{{0,40}}\))?[*_]*\s*(?P<sign>[:=>\uff1a]|-\s|is\b:?|of\b)?"""
    rf"{_MARKUP}(?P<score>{_NUMBER})(?![.,]?\d|\s*(?:-|\u2013|to\b|or\b)\s*\d)(?:{_OUT_OF})?",
    re.IGNORECASE,
)
_FRACTION = re.compile(rf"(?<![\w./])(?P<score>{_NUMBER}){_OUT_OF}", re.IGNORECASE)
_ALONE = re.compile(rf"{_MARKUP}(?P<score>{_NUMBER})[\s*_`$\]}}).]*")
# Such as `from 0 to 10`, `(1-5)`, `between 0 and 1`, `out of 10` or `/10`.
_SCALE = re.compile(
    rf"between\s+{_NUMBER}\s+and\s+{_NUMBER}|{_NUMBER}\s*(?:to|-|\u2013)\s*{_NUMBER}|(?:/|out\s+of)\s*{_NUMBER}",
    re.IGNORECASE,
)
_ANY_NUMBER = re.compile(r"(?<![\w.])-?\d+(?:\.\d+)?")
_MAX_CHARACTERS = 20_000  # of a verdict's end, in which its score is looked for


class Rating(NamedTuple):
    score: float
    top: float | None = None  # where the judge says what the score is out of


def stated_rating(verdict: str, top: float | None) -> Rating | None:
    """A number that the judge calls its score, gives out of `top`, or writes as its whole last line."""
    verdict = verdict[-_MAX_CHARACTERS:]
    labelled = list(_LABELLED.finditer(verdict))
    # `Score: 2` is the verdict, and `a score of 10 would need more` only a remark.
    firm = [match for match in labelled if (match["sign"] or "").strip() in (":", "=", ">", "\uff1a", "-")]
    if firm:
        return _rating(firm[-1])
    if alone := _ALONE.fullmatch(verdict.strip().rpartition("\n")[2]):
        return Rating(_number(alone["score"]))
    fractions = [match for match in _FRACTION.finditer(verdict) if _number(match["top"]) == top]
    found = fractions or [match for match in labelled if match["sign"]]
    return _rating(found[-1]) if found else None


def last_number(verdict: str) -> Rating | None:
    """The last one that is not part of a scale."""
    numbers = _ANY_NUMBER.findall(_SCALE.sub(" ", verdict[-_MAX_CHARACTERS:]))
    return Rating(float(numbers[-1])) if numbers else None


def _rating(match: re.Match[str]) -> Rating:
    return Rating(_number(match["score"]), _number(match["top"]) if match["top"] else None)


def _number(text: str) -> float:
    return float(text.replace(",", "."))
