"""Recomputes advantages from the columns of the samples, as docs/running.md says that a user can."""

import statistics

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rlhf_ray.worker.sample_table import write_parquet


def stored(samples, folder):
    """The rows, as they come back from a file."""
    write_parquet(folder / "step.parquet", [pa.Table.from_pylist(samples)])
    return pq.read_table(folder / "step.parquet").to_pylist()


def assert_group_advantages(rows, options, group_size):
    for start in range(0, len(rows), group_size):
        group = rows[start : start + group_size]
        rewards = [row.get("shaped_reward", row["reward"]) for row in group]
        for place, row in enumerate(group):
            compared = rewards
            if options.get("baseline") == "leave_one_out":
                compared = rewards[:place] + rewards[place + 1 :]
            assert row["baseline"] == pytest.approx(statistics.mean(compared), abs=1e-5)
            advantage = rewards[place] - row["baseline"]
            assert ("group_std" in row) == options.get("normalize_std", True)
            if "group_std" in row:
                assert row["group_std"] == pytest.approx(statistics.stdev(rewards), abs=1e-5)
                advantage /= row["group_std"] + 1e-4
            assert row["advantage"] == pytest.approx(advantage, abs=1e-3)
