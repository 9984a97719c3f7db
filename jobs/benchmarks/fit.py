"""Fits the A100's and H100's constants to measured kernels, and each software's overheads to its own runs.

    python -m jobs.benchmarks.fit FOLDER

The folder holds gemm.csv, attention.csv, collectives.csv, training.csv, generation.csv, real_paper.csv and
rlhf_steps.csv. The fit starts from round guesses, never from the shipped values. It prints what belongs in
planner/hardware/profiles.py, planner/estimator/overheads.py and sources.py, and then its errors: on the kernels,
and on each source's runs with that source left out.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from planner.hardware.profiles import GPUS, Hardware

from .device_fit import GROUPS, fit_device, kernel_ratios, kind_of, with_constants
from .published import read
from .runs import gpu, measured_seconds
from .software_fit import (
    SHOWN,
    Devices,
    device_key,
    errors_after_one_run,
    fit_software,
    fit_step_seconds,
    run_seconds,
    without,
)
from .sources import Fitted, Row, software_name, typical

KERNEL_FILES = ("gemm", "attention", "collectives")
RUN_FILES = ("training", "generation", "real_paper", "rlhf_steps")
LEGEND = """
Errors are median absolute, with the 90th percentile in brackets. With one run known, each run in turn scales the
left-out predictions of the others. The figures are then the median and 90th percentile of those median errors."""


def grouped(rows: Iterable[Row], key: Callable[[Row], str]) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups


def family(hardware: Hardware) -> str:
    return "a100" if hardware.like_a100 else "h100"


def refitted(hardware: Hardware, constants: Fitted) -> Hardware:
    """A variant, such as the A800, keeps the constants in which it differs from the GPU that was measured."""
    base = GPUS[family(hardware)]
    found = constants[base.name]
    return with_constants(
        hardware, {key: found[key] for key in found if getattr(hardware, key) == getattr(base, key)}
    )


def print_values(owner: str, values: Mapping[str, float]) -> None:
    print(f"{owner}: {', '.join(f'{key}={value:.3g}' for key, value in values.items())}", flush=True)


def print_kernel_errors(kernels: Mapping[str, Sequence[Row]], constants: Fitted) -> None:
    print("\n| GPU | Kernels | Rows | Error | Bias |\n|---|---|--:|--:|--:|")
    for name, rows in kernels.items():
        for group, own in sorted(grouped(rows, lambda row: GROUPS[str(kind_of(row))](row)).items()):
            ratios = kernel_ratios(own, refitted(GPUS[name], constants))
            print(f"| {name} | {group} | {len(own)} | {_error(ratios)} | {np.median(ratios) - 1:+.0%} |")


def print_run_errors(
    runs: Mapping[str, Sequence[Row]], devices: Devices, fitted: Fitted, step: float
) -> None:
    print(
        "\n| Software | Rows | In the fit | Source left out | Bias | One run known |\n|---" + "|--:" * 5 + "|"
    )
    for name, rows in runs.items():
        inside = np.divide(*run_seconds(rows, devices, fitted, step))
        outside = np.divide(*run_seconds(rows, devices, without(rows[0]["source"], fitted)))
        typical_run, unlucky_run = np.percentile(errors_after_one_run(outside), (50, 90))
        print(
            f"| {name} | {len(rows)} | {_error(inside)} | {_error(outside)} | {np.median(outside) - 1:+.0%} "
            f"| {typical_run:.1%} ({unlucky_run:.0%}) |"
        )


def _error(ratios: np.ndarray) -> str:
    middle, tail = np.percentile(np.abs(ratios - 1), (50, 90))
    return f"{middle:.1%} ({tail:.0%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    try:
        kernel_rows, run_rows = (
            [row for name in names for row in read(folder / f"{name}.csv")]
            for names in (KERNEL_FILES, RUN_FILES)
        )
    except OSError as error:
        parser.error(f"cannot read {error.filename}: {error.strerror}")

    kernels = grouped(filter(kind_of, kernel_rows), lambda row: family(gpu(row)))
    constants = {name: fit_device(rows, GPUS[name]) for name, rows in kernels.items()}
    for name, values in constants.items():
        print_values(name, values)

    placed = [row for row in run_rows if measured_seconds(row) and (row.get("tp") or row.get("train_tp"))]
    devices = {device_key(row): refitted(gpu(row), constants) for row in placed}
    runs = grouped((row for row in placed if row.get("suspect") != "1"), software_name)
    fitted = {}
    for name in SHOWN:
        fitted[name] = fit_software(runs[name], devices)
        print_values(name, fitted[name])
    step_seconds = fit_step_seconds(placed, devices, fitted)
    print_values("typical", typical(fitted) | {"step_seconds": step_seconds})

    print_kernel_errors(kernels, constants)
    for name, rows in grouped(placed, software_name).items():
        if len(rows) > len(runs[name]):
            runs[f"{name}, with suspect rows"] = rows
    print_run_errors(runs, devices, fitted, step_seconds)
    print(LEGEND)


if __name__ == "__main__":
    main()
