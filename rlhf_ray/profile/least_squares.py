"""Finds the positive constants under which predicted times are nearest to measured ones."""

from collections.abc import Callable, Mapping

import numpy as np
from scipy.optimize import least_squares

Values = dict[str, float]

NOISE = 0.05  # a larger log error counts in proportion, not by its square, so no disturbed run decides


def fit_values(
    log_errors: Callable[[Values], np.ndarray],
    guesses: Mapping[str, float],
    pull: float,
    bounds: Mapping[str, tuple[float, float]] | None = None,
) -> Values:
    """Minimizes a robust loss of `log_errors`, over the logarithms of the constants.

    `pull` draws the constants towards their `guesses`, so that what no measurement pins down stays put.
    `bounds` has the lowest and highest value of any that are limited.
    """
    start = np.log(list(guesses.values()))
    limits = [(bounds or {}).get(name, (0.0, np.inf)) for name in guesses]
    with np.errstate(divide="ignore"):
        lowest, highest = np.log(limits).T - start

    def values_at(shifts: np.ndarray) -> Values:
        return dict(zip(guesses, np.exp(start + shifts).tolist(), strict=True))

    def residuals_at(shifts: np.ndarray) -> np.ndarray:
        errors = log_errors(values_at(shifts))
        # Squared, these are scipy's loss "soft_l1". As an option, that would soften the pull too.
        softened = errors * np.sqrt(2 / (1 + np.hypot(1, errors / NOISE)))
        return np.concatenate([softened, pull * shifts])

    first = np.clip(0.0, lowest, highest)
    found = least_squares(residuals_at, first, bounds=(lowest, highest), method="dogbox", ftol=1e-6)
    return values_at(found.x)
