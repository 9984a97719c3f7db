"""A worker's peak memory in training, from 2k to 16k tokens of context, against the estimator's.

    python -m jobs.benchmarks.context [--lengths 2048 4096 8192 16384] [--options plain recompute ...]

Each data-parallel rank trains on one sequence a step. The model is random, and has narrow heads so that
attention takes little time on a CPU. Needs Linux; other work on the machine does no harm.
"""

import argparse
import random
import tempfile
from contextlib import closing
from typing import Any

import rlhf_ray as rr
from planner.hardware.profiles import GIB, named_hardware
from rlhf_ray.cluster import connection
from rlhf_ray.driver.pool import WorkerPool

from .estimator import run_plan

VOCAB = 4096
OPTIONS: dict[str, dict[str, Any]] = {
    "plain": {"devices": "0"},
    "recompute": {"devices": "0", "recompute": True},
    "offload": {"devices": "0", "offload": True},
    "tp": {"devices": "0-1", "tp": 2},
    "sequence_parallel": {"devices": "0-1", "tp": 2, "sequence_parallel": True},
    "zero1": {"devices": "0-1", "dp": 2, "zero": 1},
    "zero3": {"devices": "0-1", "dp": 2, "zero": 3},
    "cp4": {"devices": "0-3", "cp": 4},
}


def save_model(folder: str, positions: int) -> None:
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(VOCAB)}, unk_token="w1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>").save_pretrained(folder)
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 2, "head_dim": 16}
    config = transformers.AutoConfig.for_model(
        "llama", vocab_size=VOCAB + 1, num_hidden_layers=4, max_position_embeddings=positions, **sizes
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def peaks(model: str, length: int, pin: dict[str, Any], pool: WorkerPool) -> tuple[float, float]:
    """Measured and predicted GiB on the fullest device."""
    words = random.Random(0).choices(range(VOCAB), k=length - 1)  # the tokenizer adds the last
    rows = [{"text": " ".join(f"w{word}" for word in words)}] * pin.get("dp", 1)
    experiment = rr.Experiment(rr.algorithms.sft(actor=model), rows, batch_size=len(rows))
    off = {"zero": 0, "recompute": False, "sequence_parallel": False}
    plan = experiment.plan(rr.Cluster(1, 4, named_hardware("cpu")), {"actor_train": off | pin})
    outcome = run_plan(experiment, plan, pool, steps=1)
    return max(outcome.peak_gib.values()), max(plan.peak_memory_gib)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--lengths", type=int, nargs="+", default=[2048, 4096, 8192, 16384])
    parser.add_argument("--options", nargs="+", choices=OPTIONS, default=list(OPTIONS))
    arguments = parser.parse_args()
    lengths, worst = sorted(arguments.lengths), 0.0
    print("Peak GiB, measured (the estimator's error), then KiB for each token more than the length before")
    print(f"{'':18}" + "".join(f"{length:>14,}" for length in lengths))
    with tempfile.TemporaryDirectory() as model, connection.connected():
        save_model(model, lengths[-1])
        growth = {}
        for name in arguments.options:
            with closing(WorkerPool(30, 1800)) as pool:
                found = [peaks(model, length, OPTIONS[name], pool) for length in lengths]
            growth[name] = found[-1][0] - found[0][0]
            cells = [f"{measured:.2f} ({predicted / measured - 1:+.0%})" for measured, predicted in found]
            slopes = [
                (found[n][0] - found[n - 1][0]) * GIB / 1024 / (lengths[n] - lengths[n - 1])
                for n in range(1, len(lengths))
            ]
            print(
                f"{name:18}", *(f"{cell:>13}" for cell in cells), *(f"{s:6.0f}" for s in slopes), flush=True
            )
            worst = max(worst, *(abs(predicted / measured - 1) for measured, predicted in found))
    if {"plain", "cp4"} <= set(growth):
        print(
            f"From the first length to the last, cp4 grows by {growth['cp4'] / growth['plain']:.0%} of what plain does."
        )
    print(f"Largest error: {worst:.0%}")


if __name__ == "__main__":
    main()
