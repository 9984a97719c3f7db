"""Which curves come first, and what is flagged, on made-up runs whose truth is known."""

import numpy as np
import pytest

from rlhf_ray.report import write_report
from rlhf_ray.report.curves import group_charts, order_charts
from rlhf_ray.report.flags import ScoredLengths, find_flags
from rlhf_ray.report.movement import measure_movement

from .runs import embedded, write_metrics, write_step


def as_series(**curves):
    return {name: np.column_stack([np.arange(1, len(own) + 1), own]) for name, own in curves.items()}


def simulate(steps, draws, score, group=4):
    """Responses double in length over the run. `score` takes their lengths and the progress from 0 to 1."""
    scored = []
    for step, progress in enumerate(np.linspace(0, 1, steps), 1):
        lengths = draws.lognormal(np.log(100 + 100 * progress), 0.3, 32)
        scored.append(ScoredLengths(step, np.arange(32) // group, lengths, score(lengths, progress)))
    rewards = [each.rewards.mean() for each in scored]
    return as_series(reward=rewards, response_tokens=[each.lengths.mean() for each in scored]), scored


def healthy(steps, draws):
    """It learns to reason: answers get longer and better, entropy halves, and all is as noisy as 32 samples make it."""

    def score(lengths, progress):
        return 1.0 * (draws.random(32) < 0.2 + 0.6 * progress + (lengths - lengths.mean()) / 2000)

    series, scored = simulate(steps, draws, score)
    return scored, series | as_series(
        entropy=np.linspace(0.5, 0.2, steps) * draws.lognormal(0, 0.25, steps),
        truncation_rate=draws.binomial(32, 0.15, steps) / 32,
        logprob_gap=0.02 * draws.lognormal(0, 0.4, steps),
    )


def titles(series, scored):
    return [flag.title for flag in find_flags(series, lambda: scored[:: max(len(scored) // 9, 1)])]


@pytest.mark.parametrize("steps", [3, 12, 60, 400])
def test_healthy_runs_are_hardly_ever_flagged(steps):
    draws = np.random.default_rng(steps)
    runs = [healthy(steps, draws) for _ in range(100)]
    assert sum(bool(titles(series, scored)) for scored, series in runs) <= 1


@pytest.mark.parametrize("steps", [40, 1000])
@pytest.mark.parametrize(
    ("metric", "levels", "title"),
    [
        ("entropy", [1.0, 0.5, 0.05, 0.03], "Entropy has collapsed"),
        ("entropy", [3.0, 1.0, 0.5, 0.4], None),
        ("entropy", [0.08, 0.07, 0.06, 0.05], None),
        ("truncation_rate", [0.02, 0.02, 0.05, 0.4], "Truncation is growing"),
        ("truncation_rate", [0.5, 0.05, 0.05, 0.4], "Truncation is growing"),
        ("truncation_rate", [0.5, 0.4, 0.3, 0.2], None),
        ("truncation_rate", [0.02, 0.4, 0.02, 0.02], None),
        ("logprob_gap", [0.01, 0.01, 0.03, 0.1], "The log-prob gap is widening"),
        ("logprob_gap", [1e-7, 1e-7, 1e-6, 1e-5], None),
    ],
)
def test_a_fault_in_one_curve_raises_its_own_flag(steps, metric, levels, title):
    draws = np.random.default_rng(0)
    scored, series = healthy(steps, draws)
    curve = np.interp(np.linspace(0, 3, steps), range(4), levels) * draws.lognormal(0, 0.1, steps)
    assert titles(series | as_series(**{metric: curve}), scored) == ([title] if title else [])


@pytest.mark.parametrize("group", [1, 4])
@pytest.mark.parametrize(("for_skill", "flagged"), [(0, True), (3, False)])
def test_length_is_blamed_only_if_it_accounts_for_the_rise(group, for_skill, flagged):
    draws = np.random.default_rng(0)

    def score(lengths, progress):
        return lengths / 100 + for_skill * progress + draws.normal(0, 0.3, 32)

    assert titles(*simulate(60, draws, score, group)) == ["Reward rises with length alone"] * flagged


def test_a_run_that_is_paid_by_the_word_is_flagged_from_its_folder(tmp_path):
    series, scored = simulate(30, np.random.default_rng(0), lambda lengths, _: lengths.round() / 100)
    lines = [{"step": step + 1} | {name: own[step, 1] for name, own in series.items()} for step in range(30)]
    write_metrics(tmp_path, lines)
    for step in scored:
        samples = zip(step.prompts, step.lengths, step.rewards, strict=True)
        rows = [
            {"row": row, "response": "word " * round(size), "reward": paid} for row, size, paid in samples
        ]
        write_step(tmp_path, step.step, rows)
    (flag,) = embedded(write_report(tmp_path))["overview"]["flags"]
    assert "correlation 1.00" in flag["evidence"] and "100% of the rise" in flag["evidence"]


@pytest.mark.parametrize("steps", [8, 50, 5000])
def test_noise_is_not_movement(steps):
    draws = np.random.default_rng(0)
    assert sum(measure_movement(draws.normal(size=steps)) > 0 for _ in range(300)) <= 5


def test_the_curves_that_moved_come_first():
    draws = np.random.default_rng(0)
    rising = np.linspace(1, 2, 100)
    curves = {
        "kl": np.zeros(100),
        "eval_pass@4": np.ones(5),
        "grad_norm": draws.lognormal(size=100),
        "ratio": 1 + rising / 1e4,
        "entropy": 10 - rising,
        "lr": rising,
        "step_seconds": rising,
        "source/math/reward": rising,
        "turns": rising + draws.normal(0, 0.1, 100),
        "tool_errors": 2 - rising,
        "eval_reward/math": [0.5, 0.6],
        "reward": draws.normal(size=100),
    }
    order = order_charts(group_charts(as_series(**curves)))
    assert order.sections == {
        "Curves": ["reward", "reward/math", "tool_errors", "turns", "entropy"],
        "Other curves": ["lr", "grad_norm", "ratio"],
        "By source": ["source/math/reward"],
        "Time and size": ["step_seconds"],
    }
    assert order.unchanged == {"kl": 0, "eval_pass@4": 1}
