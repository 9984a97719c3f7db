"""Fits the overheads that only whole steps show, and gives the errors with each source left out of that fit.

    python -m jobs.benchmarks.whole_steps FOLDER

The folder holds whole_steps.json and rlhf_steps.csv. The fit starts from round guesses, never from the shipped values.
It prints what belongs in planner/estimator/overheads.py.
"""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from planner.estimator.machine import BUILTIN, EngineTraits
from rlhf_ray.profile.least_squares import Values, fit_values

from .fit import print_values
from .step_runs import PHASES, PublishedStep, plan_of, predicted_seconds, read_steps

GUESSES = dict.fromkeys(("passes", "experts", "vllm_sampling", "transfers", "sleep_seconds"), 1.0)
PULL = 0.02  # towards the guesses
PHASE_WEIGHT = 0.5  # against a whole step. Without the phases, one that is too fast could hide one too slow.


def engine_with(values: Values) -> EngineTraits:
    return replace(BUILTIN, overheads=replace(BUILTIN.overheads, **values))


def ratios_of(step: PublishedStep, values: Values) -> dict[str, float]:
    """Predicted over measured seconds."""
    predicted = predicted_seconds(step, engine_with(values))
    return {name: predicted[name] / seconds for name, seconds in step.measured.items()}


def fit_overheads(steps: Sequence[PublishedStep]) -> Values:
    def log_errors(values: Values) -> np.ndarray:
        errors = []
        for step in steps:
            for name, ratio in ratios_of(step, values).items():
                errors.append(np.log(ratio) * (1 if name == "step" else PHASE_WEIGHT))
        return np.array(errors)

    return fit_values(log_errors, GUESSES, PULL * len(steps) ** 0.5)


def left_out_ratios(
    steps: Sequence[PublishedStep], owner: Callable[[PublishedStep], str]
) -> list[dict[str, float]]:
    """For each step, under the overheads that the steps of all other owners give."""
    fitted = {}
    for name in set(map(owner, steps)):
        fitted[name] = fit_overheads([step for step in steps if owner(step) != name])
    return [ratios_of(step, fitted[owner(step)]) for step in steps]


def print_steps(steps: Sequence[PublishedStep], ratios: Sequence[dict[str, float]]) -> None:
    """With the fullest device's memory in our runtime."""
    print("\n| Source | Model | GPUs | Measured | Left out | " + " | ".join(PHASES) + " | GiB |")
    print("|---|---" + "|--:" * (4 + len(PHASES)) + "|")
    for step, found in zip(steps, ratios, strict=True):
        errors = [f"{found[name] - 1:+.0%}" if name in found else "" for name in ("step", *PHASES)]
        plan = plan_of(step)
        memory = f"{max(plan.peak_memory_gib):.1f}" + ("" if plan.fits else ", refused")
        cells = [
            step.source,
            step.model,
            str(step.cluster.size),
            f"{step.measured['step']:.0f} s",
            *errors,
            memory,
        ]
        print(f"| {' | '.join(cells)} |")


def print_errors(title: str, ratios: Sequence[dict[str, float]]) -> None:
    errors = np.array([found["step"] for found in ratios]) - 1
    middle, tail = np.percentile(np.abs(errors), (50, 90))
    print(f"{title}: median error {middle:.1%}, 90th percentile {tail:.0%}, bias {np.median(errors):+.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    try:
        steps = read_steps(parser.parse_args().folder)
    except OSError as error:
        parser.error(f"cannot read {error.filename}: {error.strerror}")
    print_values("whole steps", fit_overheads(steps))
    by_source = left_out_ratios(steps, lambda step: step.source)
    print_steps(steps, by_source)
    print()
    print_errors("With the shipped overheads", [ratios_of(step, {}) for step in steps])
    print_errors("With each source left out", by_source)
    print_errors("With each framework left out", left_out_ratios(steps, lambda step: step.source.split()[0]))


if __name__ == "__main__":
    main()
