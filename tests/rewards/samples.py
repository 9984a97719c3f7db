"""Builds samples and rewards for the tests of this folder."""

import textwrap
from contextlib import closing

import numpy as np

from rlhf_ray.data import Example
from rlhf_ray.rewards.functions import FunctionReward
from rlhf_ray.rewards.scores import RewardSample


def samples(responses, prompt="Q:", **columns):
    """One sample for each response. Sample i answers row i, which is on line i + 1."""
    return [
        RewardSample(
            Example(row, f"rows.jsonl:{row + 1}", prompt, "Q:", (), {k: v[row] for k, v in columns.items()}),
            np.array([row, 2]),
            str(response),
            f"{response}<eos>",
        )
        for row, response in enumerate(responses)
    ]


def reward(folder, source, columns=(), **options):
    """The function `score` of a file with this source, as a context manager."""
    (folder / "reward.py").write_text(textwrap.dedent(source))
    return closing(FunctionReward(f"{folder}/reward.py:score", columns, **options))
