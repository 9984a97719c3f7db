"""Finds the positive constants under which predicted times are nearest to measured ones."""

from collections.abc import Callable, Mapping

import numpy as np

Values = dict[str, float]

NOISE = 0.05  # a larger log error counts in proportion, not by its square, so no disturbed run decides
ITERATIONS = 40


def fit_values(
    log_errors: Callable[[Values], np.ndarray],
    guesses: Mapping[str, float],
    pull: float,
    bounds: Mapping[str, tuple[float, float]] | None = None,
) -> Values:
    """Gauss-Newton on the logarithms of constants and times, with reweighting for a robust loss.

    `pull` draws the constants towards their guesses, so that what no measurement pins down stays put.
    """
    start, axes = np.log(list(guesses.values())), np.eye(len(guesses))
    with np.errstate(divide="ignore"):
        lowest, highest = np.log([(bounds or {}).get(name, (0.0, np.inf)) for name in guesses]).T

    def values(logs: np.ndarray) -> Values:
        return dict(zip(guesses, np.exp(logs).tolist(), strict=True))

    logs = start
    for _ in range(ITERATIONS):
        errors = log_errors(values(logs))
        slopes = (np.array([log_errors(values(logs + 1e-4 * axis)) for axis in axes]) - errors).T / 1e-4
        weights = (1 + (errors / NOISE) ** 2) ** -0.25
        wanted = np.concatenate([-weights * errors, pull * (start - logs)])
        matrix = np.vstack([weights[:, None] * slopes, pull * axes])
        downhill = wanted @ matrix
        held = ((logs <= lowest) & (downhill < 0)) | ((logs >= highest) & (downhill > 0))
        step = np.linalg.lstsq(matrix * ~held, wanted, rcond=None)[0]
        logs, last = np.clip(logs + step / max(1.0, 2 * np.abs(step).max()), lowest, highest), logs
        if np.abs(logs - last).max() < 2e-3:
            break
    return values(logs)
