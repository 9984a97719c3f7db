"""Runs one stage in this process, and writes its figures as they come."""

import json
import sys
from pathlib import Path

import torch

from rlhf_ray.models.fast_paths import failed_fast_paths

from . import checks, kernels, recurrent, steps
from .bench import Bench, Stage, random_weights

STAGES: dict[str, Stage] = {
    "ceilings": kernels.ceilings,
    "attention": kernels.attention,
    "training": kernels.training,
    "decoding": kernels.decoding,
    "drafting": kernels.drafting,
    "grpo_small": steps.grpo_small,
    "grpo_large": steps.grpo_large,
    "rank_of_70b": steps.rank_of_70b,
    "full_card": steps.full_card,
    "tests": checks.tests,
    "two_ranks": checks.two_ranks,
    "shared_weights": checks.shared_weights,
    "recurrent": recurrent.recurrent,
}


def main(name: str, kind: str, file: str, ceilings: str) -> None:
    bench = Bench(torch.device("cuda:0" if kind == "cuda" else "cpu"), json.loads(ceilings))
    with Path(file).open("w", buffering=1) as output, random_weights():
        for figures in STAGES[name](bench):
            rounded = {key: float(f"{x:.4g}") if isinstance(x, float) else x for key, x in figures.items()}
            print(json.dumps(rounded), file=output)
        lacks = failed_fast_paths(bench.device)
        if bench.gpu and lacks:
            print(json.dumps({"fell_back_from": lacks}), file=output)


if __name__ == "__main__":
    main(*sys.argv[1:])
