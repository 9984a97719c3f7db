"""How long the episodes of a step wait for their tools."""

import numpy as np

from .graph import Quantiles
from .lengths import at_scores

_DRAWS = 2**18


def episode_waits(seconds: float | Quantiles, turns: float, episodes: int) -> tuple[float, float]:
    """The mean of an episode's whole wait, and on average the longest among that many.

    One wait has those quantiles, or is exponential with that mean. An episode has one between each two turns.
    """
    whole, part = divmod(turns - 1, 1)
    rng, count = np.random.default_rng(0), int(whole) + 1
    shape = _DRAWS // count, count
    if isinstance(seconds, tuple):
        waits = at_scores(seconds, rng.standard_normal(shape))
    else:
        waits = rng.exponential(seconds, shape)
    waits[:, -1] *= rng.random(len(waits)) < part
    totals = np.sort(waits.sum(1))
    return float(totals.mean()), float(np.diff(np.linspace(0, 1, len(totals) + 1) ** episodes) @ totals)
