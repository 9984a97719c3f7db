"""The rule of partial rollouts, on lengths alone."""

import numpy as np
import pytest

from rlhf_ray.driver.backlog import Backlog

ROWS = 1000
LENGTHS = {
    "heavy tail": lambda rng: rng.lognormal(5, 1, ROWS),
    "all at the limit": lambda rng: np.full(ROWS, 900),
    "empty": lambda rng: np.zeros(ROWS),
    "sudden growth": lambda rng: np.where(np.arange(ROWS) // 150 % 2, 5000, rng.integers(1, 20, ROWS)),
}


def run(lengths, batch_size, carry):
    """Each step's rows, their ages, and whether it needed a second round."""
    backlog, drawn, steps = Backlog(batch_size, carry), np.zeros(ROWS), []
    for step, position in enumerate(range(0, ROWS, batch_size), 1):
        backlog, before = backlog.admit(step, ROWS), drawn.copy()
        for row in backlog.rows:
            drawn[row] += backlog.budget(row, step)
        complete = {row for row in backlog.rows if drawn[row] >= lengths[row]}
        rows = backlog.choose(step, complete, min(batch_size, ROWS - position))
        steps.append((rows, [step - backlog.rows[row] for row in rows], not complete.issuperset(rows)))
        ended = {row: int(lengths[row]) for row in complete.union(rows) if before[row] < max(1, lengths[row])}
        backlog = backlog.after(step, rows, len(backlog.rows) - len(complete), ended)
    return steps


@pytest.mark.parametrize("name", LENGTHS)
@pytest.mark.parametrize("batch_size, carry", [(1, 1), (7, 1), (16, 4), (32, 9)])
def test_every_row_is_trained_once_in_full_batches_and_in_time(name, batch_size, carry):
    rows, ages, _ = zip(*run(LENGTHS[name](np.random.default_rng(0)), batch_size, carry), strict=True)
    assert sorted(row for batch in rows for row in batch) == list(range(ROWS))
    assert {len(batch) for batch in rows[:-1]} == {batch_size}
    assert max(map(max, ages)) <= carry


@pytest.mark.parametrize("seed", range(4))  # with 0, the first step's responses are unusually short
def test_with_a_heavy_tail_most_rows_stay_fresh_and_few_steps_wait_for_a_straggler(seed):
    steps = run(LENGTHS["heavy tail"](np.random.default_rng(seed)), 32, 4)[:-5]
    _, ages, waited = zip(*steps, strict=True)
    assert np.mean(ages[15:]) < 1.5 and np.mean(waited[5:]) < 0.1
