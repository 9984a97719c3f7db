"""How far a curve has moved, beyond its noise."""

import numpy as np
from scipy.special import fdtrc

LEAST_POINTS = 6  # with fewer, noise cannot be told from a trend
MAX_STRETCHES = 20
CHANCE = 0.005  # that noise alone counts as movement
LEAST_CHANGE = 0.03  # as a share of the curve's level


def measure_movement(values: np.ndarray) -> float:
    """From 0, for a curve that is level or only noisy, to 1, for one that changes smoothly by all of its size.

    The curve is cut into stretches, whose means an analysis of variance compares. The result is the share of the
    variance that they explain, times the root of their relative range.
    """
    if not np.ptp(values):
        return 0.0
    values = values / np.abs(values).max()  # so that no square overflows
    if len(values) < LEAST_POINTS:
        return 0.5 * _weigh_change(values[[0, -1]])
    count = int(np.clip(np.sqrt(len(values)), 2, MAX_STRETCHES))
    stretches = np.array_split(values, count)
    means = np.array([stretch.mean() for stretch in stretches])
    within = sum(stretch.var() * len(stretch) for stretch in stretches)
    total = values.var() * len(values)
    if within:
        ratio = ((total - within) / (count - 1)) / (within / (len(values) - count))
        if ratio <= 0 or fdtrc(count - 1, len(values) - count, ratio) > CHANCE:
            return 0.0
    return float(1 - within / total) * _weigh_change(means)


def _weigh_change(levels: np.ndarray) -> float:
    if not np.ptp(levels):
        return 0.0
    change = np.ptp(levels) / np.abs(levels).max()
    if change < LEAST_CHANGE:
        return 0.0
    return float(np.sqrt(min(change, 1.0)))
