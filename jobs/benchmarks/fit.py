"""Fits the constants of the A100 and H100 profiles, and the factors of each source's software.

    python -m jobs.benchmarks.fit FOLDER [--leave-out MODEL ...]

The folder holds collectives.csv, training.csv, generation.csv and real_paper.csv. The fit starts
from round guesses, never from the shipped values, and prints what belongs in planner/hardware/profiles.py and runs.py.
With --leave-out it ignores those models' rows, and then reports its errors on them alone. Needs scipy.
"""

import argparse
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from planner.estimator.machine import Machine
from planner.hardware.profiles import Hardware

from .published import print_errors, read
from .runs import FACTORS, Row, Setting, gpu, measured_seconds, predict, setting, software, table

Constants = dict[str, dict[str, float]]  # by GPU or software, then by name

GUESSES = {
    "matmul_efficiency": 0.75,
    "attention_efficiency": 0.5,
    "decode_attention_efficiency": 0.05,
    "bandwidth_efficiency": 0.85,
    "kernel_seconds": 5e-5,
    "launch_seconds": 7e-4,
    "sample_seconds": 1e-5,
}
GPUS = ("a100", "h100")
PULL = 0.08  # towards the guesses and towards factors of 1, so that what no row pins down stays put


def family(hardware: Hardware) -> str:
    return "a100" if hardware.tflops == 312 else "h100"


def fit_links(rows: Sequence[Row]) -> Constants:
    """Latency and bandwidth inside a node, from collectives alone."""
    found = {}
    for name in GPUS:
        own = [row for row in rows if family(gpu(row)) == name and row["n_nodes"] == "1"]
        own = [row for row in own if row["op"] == "all_reduce"]

        def residuals(logs: np.ndarray, own: list[Row] = own) -> list[float]:
            hardware = replace(gpu(own[0]), link_gb_per_s=np.exp(logs[0]), link_seconds=np.exp(logs[1]))
            machine = Machine(hardware, 8, 2)
            guesses = (
                2 * machine.gather_seconds(float(row["bytes"]), (int(row["n_gpus"]), 1)) for row in own
            )
            return [
                np.log(guess * 1e6 / float(row["time_us"])) for guess, row in zip(guesses, own, strict=True)
            ]

        best = np.exp(least_squares(residuals, np.log([200, 1e-5]), loss="soft_l1", f_scale=0.1).x)
        found[name] = {"link_gb_per_s": float(best[0]), "link_seconds": float(best[1])}
    return found


def setting_for(row: Row, constants: Constants) -> Setting:
    hardware = gpu(row)
    values = dict(constants[family(hardware)])
    if hardware.origin != "fitted":  # a variant with other links, such as the A800
        del values["link_gb_per_s"]
    return setting(row, Hardware.from_dict(hardware.to_dict() | values), constants.get(software(row), {}))


def fit(rows: Sequence[Row], known: Constants) -> Constants:
    """Robust least squares on log errors. Large sources are weighted down, so that none decides alone."""
    names = [(name, key) for name in GPUS for key in GUESSES]
    names += [(source, key) for source, factors in FACTORS.items() for key in factors]
    start = np.log([GUESSES[key] if owner in GPUS else 1.0 for owner, key in names])
    ceiling = [
        np.log(0.95) if owner in GPUS and key.endswith("efficiency") else np.inf for owner, key in names
    ]
    groups: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in rows:
        groups[software(row), gpu(row).name].append(row)

    def constants(logs: np.ndarray) -> Constants:
        found: Constants = {name: dict(values) for name, values in known.items()}
        for (owner, key), value in zip(names, np.exp(logs), strict=True):
            found.setdefault(owner, {})[key] = float(value)
        return found

    @cache  # most constants do not touch most groups
    def group_residuals(group: tuple[str, str], on: Setting) -> np.ndarray:
        ratios = []
        for row in groups[group]:
            guess, seconds = predict(row, on), measured_seconds(row)
            assert guess and seconds
            ratios.append(guess.seconds / seconds)
            ratios += [guess.memory_gib / float(row["peak_mem_gib"])] if row.get("peak_mem_gib") else []
        errors = np.log(ratios)
        softened = errors / (1 + (errors / 0.05) ** 2) ** 0.25  # squares grow linearly beyond 5%
        return softened * min(1.0, 40 / len(groups[group])) ** 0.35

    def residuals(logs: np.ndarray) -> np.ndarray:
        values = constants(logs)
        parts = [group_residuals(group, setting_for(own[0], values)) for group, own in groups.items()]
        return np.concatenate([*parts, PULL * (logs - start)])

    return constants(least_squares(residuals, start, bounds=(-np.inf, ceiling), ftol=1e-3).x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--leave-out", nargs="+", default=[], metavar="MODEL")
    arguments = parser.parse_args()
    rows = [
        row
        for name in ("training", "generation", "real_paper")
        for row in read(arguments.folder / f"{name}.csv")
    ]
    rows = [row for row in rows if measured_seconds(row) and row.get("tp")]

    def left_out(row: Row) -> bool:
        return any(row.get(key) in arguments.leave_out for key in ("model", "actor_model", "critic_model"))

    fitted = [row for row in rows if row.get("suspect") != "1" and not left_out(row)]
    constants = fit(fitted, fit_links(read(arguments.folder / "collectives.csv")))
    for owner, values in constants.items():
        print(f"{owner}: {', '.join(f'{key}={value:.3g}' for key, value in values.items())}")
    judged = [row for row in rows if left_out(row) or not arguments.leave_out]
    defaults = {name: constants[name] for name in GPUS}
    for title, used in (
        ("with each source's factors", constants),
        ("with the GPU's defaults alone", defaults),
    ):
        for name in dict.fromkeys(map(table, judged)):
            print(f"\n{name}, {title}{', on rows left out of the fit' * bool(arguments.leave_out)}")
            guesses = ((row, predict(row, setting_for(row, used))) for row in judged if table(row) == name)
            print_errors([(row, guess) for row, guess in guesses if guess])


if __name__ == "__main__":
    main()
