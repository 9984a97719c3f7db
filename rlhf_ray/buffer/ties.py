"""What dynamic sampling calls a tie."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..graph.columns import mean_of_known
from ..graph.nodes import GroupFilter
from ..rewards.account import named_numbers, with_failures_last


def compared_rewards(group_filter: GroupFilter, entries: Sequence[Any]) -> list[float]:
    """The number of each of a group's samples, from its entries of the filter's value. It is NaN where it has none."""
    if group_filter.on is None:
        return [mean_of_known([entry]) for entry in entries]
    at_fault = [account.at_fault for account in entries]
    return with_failures_last(named_numbers(entries, group_filter.on), at_fault).tolist()


def is_tied(rewards: Sequence[float]) -> bool:
    """In float32, as the advantages will be."""
    return len({np.float32(reward) for reward in rewards if math.isfinite(reward)}) < 2
