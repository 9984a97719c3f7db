"""The estimator against published runs.

    python -m jobs.benchmarks.published FILE.csv --predictions OUT.csv

The file has one run per row. Rows are written again with `predicted_s` and `predicted_mem_gib`, and errors are
printed where there are measurements. An unknown source is priced as one that was left out of the fit. A GRPO step is
priced as NeMo-RL runs it, with a pass for the old log-probs and a fixed 24 s.

Every row has gpu, gpu_mem_gb, gpus_per_node, n_gpus, tp, pp, and a shape: layers, hidden, heads, kv_heads, head_dim,
ffn, vocab, gated_mlp, tied_embeddings. It also has one of these sets, whose measured columns may be empty:

    Training    dp, cp, virtual_stages, micro_batch_seqs, micro_batches, seq_len, zero_stage, recompute,
                sequence_parallel, kernels (flash, unfused_attention or transformer_engine).
                Measured: step_time_s, peak_mem_gib
    Generation  batch_seqs, prompt_len, gen_len. Measured: latency_s
    PPO         Those of generation, system, dp, ppo_minibatches, and the shape as actor_* and critic_*.
                Measured: step_time_s
    GRPO        batch_seqs, minibatch_seqs, mean_gen_len, implied_mean_total_len, max_seq_len, and the degrees
                as gen_* and train_*. Measured: step_time_s
"""

import argparse
import csv
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import mean

import numpy as np

from .runs import Prediction, measured_seconds, predict, table
from .sources import Row, software_name

Predicted = Sequence[tuple[Row, Prediction]]


def read(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file, restval=""))


def errors(predicted: Predicted) -> Iterator[tuple[str, list[float]]]:
    """Relative errors, by what they are errors of."""
    timed = [(row, guess.seconds / real - 1) for row, guess in predicted if (real := measured_seconds(row))]
    if timed and table(timed[0][0]) == "rlhf":
        for system in dict.fromkeys(row.get("system", "") for row, _ in timed):
            yield f"time, {system}", [error for row, error in timed if row.get("system", "") == system]
        return
    yield "time, all rows", [error for _, error in timed]
    trusted = [(row, error) for row, error in timed if row.get("suspect") != "1"]
    if len(trusted) < len(timed):
        yield "time, not suspect", [error for _, error in trusted]
    if len(sources := dict.fromkeys(software_name(row) for row, _ in trusted)) > 1:
        for source in sources:
            yield f"  {source}", [error for row, error in trusted if software_name(row) == source]
    yield (
        "memory",
        [
            guess.memory_gib / float(row["peak_mem_gib"]) - 1
            for row, guess in predicted
            if row.get("peak_mem_gib")
        ],
    )


def print_errors(predicted: Predicted) -> None:
    for name, relative in errors(predicted):
        if relative:
            median, tail = np.percentile(np.abs(relative), (50, 90))
            bias = np.median(relative)
            figures = f"median {median:5.1%}   90th {tail:6.1%}   bias {bias:+.1%}"
            print(f"{name:36}{len(relative):4} rows   {figures}")


def print_gains(predicted: Predicted) -> None:
    """Searched against heuristic plans, on each setting that has both."""
    keys = ("actor_model", "critic_model", "n_gpus", "batch_seqs", "gen_len")
    given, searched = (
        {
            tuple(row.get(key, "") for key in keys): (row, guess)
            for row, guess in predicted
            if bool(row.get("tp")) == placed
        }
        for placed in (True, False)
    )
    ours, theirs = [], []
    for key in (key for key in given if key in searched):
        ours.append(given[key][1].seconds / searched[key][1].seconds - 1)
        slow, fast = measured_seconds(given[key][0]), measured_seconds(searched[key][0])
        theirs += [slow / fast - 1] if slow and fast else []
    for name, gains in (("simulated", ours), ("measured", theirs)):
        if gains:
            print(f"{name} gain of search: {min(gains):.0%} to {max(gains):.0%}, mean {mean(gains):.0%}")
    if len(ours) == len(theirs) > 2:
        print(f"correlation of the two, over {len(ours)} settings: {np.corrcoef(ours, theirs)[0, 1]:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--predictions", type=Path, metavar="OUT.csv")
    arguments = parser.parse_args()
    rows = read(arguments.file) if arguments.file.is_file() else []
    if not rows:
        parser.error(f"{arguments.file} is missing, or has no rows")

    predicted = []
    for line, row in enumerate(rows, start=2):
        try:
            guess = predict(row)
        except KeyError as error:
            parser.error(f"{arguments.file} has no column {error}")
        except ValueError as error:
            guess = None
            print(f"Line {line} has no prediction: {str(error).splitlines()[0]}", file=sys.stderr)
        row["predicted_s"], row["predicted_mem_gib"] = (
            (f"{value:.6g}" for value in guess) if guess else ("", "")
        )
        predicted += [(row, guess)] if guess else []

    if arguments.predictions:
        with arguments.predictions.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
    print(f"Predicted {len(predicted)} of {len(rows)} rows.")
    print_errors(predicted)
    if table(rows[0]) == "rlhf":
        print_gains(predicted)


if __name__ == "__main__":
    main()
