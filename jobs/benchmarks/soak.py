"""A long run of tiny PPO steps that is killed again and again, beside an undisturbed one.

    python -m jobs.benchmarks.soak [--steps 500] [--kill-every 50]

A worker is killed, or every third time the launcher, whose command is then repeated. Both runs must leave the same
samples and weights. Memory and step time are the medians of each run's first and last fifth.
"""

import argparse
import json
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median
from subprocess import DEVNULL

import psutil
import pyarrow.parquet as pq
import torch
import transformers
import yaml
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models

from .startup import end_tree

LETTERS = "abcdefghijklmnopqrstuvwxyz "
REWARD = "def score(completions, **_):\n    return [text.count('a') for text in completions]\n"
PLAN = {
    "actor_gen": {"devices": "0-1", "dp": 2},
    "ref_inf": {"devices": [1]},
    "critic_inf": {"devices": [0]},
    "actor_train": {"devices": "0-1", "dp": 2, "zero": 3},
    "critic_train": {"devices": [1]},
}
STALL_SECONDS = 600


def write_job(folder: Path, steps: int) -> Path:
    backend = Tokenizer(models.BPE({token: number for number, token in enumerate(["</s>", *LETTERS])}, []))
    backend.decoder = decoders.Fuse()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(
        folder / "model"
    )
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=len(LETTERS) + 1, eos_token_id=0, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")
    (folder / "reward.py").write_text(REWARD)
    job = {
        "algorithm": {"name": "ppo", "kl_target": 0.1},
        "models": {"actor": {"path": "model", "lr": 1e-4}},
        "rewards": [{"function": "reward.py:score"}],
        "data": {"train": [{"prompt": LETTERS[at : at + 5]} for at in range(23)]},
        "generation": {"max_new_tokens": 6},
        "batch_size": 4,
        "steps": steps,
        "checkpoint_every": 15,
        "cluster": {"devices_per_node": 2, "device": "cpu"},
        "plan": PLAN,
        "replan": False,
    }
    (folder / "job.yaml").write_text(yaml.safe_dump(job))
    return folder / "job.yaml"


def train(job: Path, output: Path, kills: list[int]) -> dict[int, tuple[float, float]]:
    """Returns, by step, the GiB that the launcher and that its fullest worker hold."""
    command = [sys.executable, "-m", "rlhf_ray", "train", str(job), f"output={output}"]
    launch = partial(psutil.Popen, command, stdout=DEVNULL, stderr=DEVNULL)
    launcher, memory, kills = launch(), {}, list(kills)
    step, moved, killed = 0, time.monotonic(), 0
    try:
        while launcher.poll() is None:
            time.sleep(0.5)
            metrics = output / "metrics.jsonl"
            if (now := metrics.read_bytes().count(b"\n") if metrics.exists() else 0) == step:
                if time.monotonic() > moved + STALL_SECONDS:
                    raise SystemExit(f"The run has stalled after step {step}.")
                continue
            step, moved = now, time.monotonic()
            with suppress(psutil.Error, OSError, ValueError):
                workers = [each for each in launcher.children(recursive=True) if _is_worker(each)]
                fullest = max(each.memory_info().rss for each in workers)
                memory[step] = launcher.memory_info().rss / 2**30, fullest / 2**30
                if kills and step >= kills[0]:
                    killed, _ = killed + 1, kills.pop(0)
                    if killed % 3:
                        workers[killed % len(workers)].kill()
                    else:
                        end_tree(launcher)
                        launcher = launch()
    finally:
        if launcher.poll() is None:
            end_tree(launcher)
    if launcher.returncode or kills:
        raise SystemExit(f"The run ended with status {launcher.returncode}, before the kills at {kills}.")
    return memory


def _is_worker(process: psutil.Process) -> bool:
    """Of Ray's actors and idle workers, only ours have loaded torch."""
    return process.name().startswith("ray::") and "libtorch" in Path(f"/proc/{process.pid}/maps").read_text()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--kill-every", type=int, default=50)
    options = parser.parse_args()
    kills, part = list(range(options.kill_every, options.steps, options.kill_every)), options.steps // 5
    with tempfile.TemporaryDirectory() as name:
        job = write_job(Path(name), options.steps)
        runs = {"Undisturbed": Path(name, "calm"), f"{len(kills)} kills": Path(name, "killed")}
        print("| Run | Step time | Launcher's GiB | Worker's GiB |\n|---|---|---|---|")
        for (title, output), at in zip(runs.items(), ([], kills), strict=True):
            memory = train(job, output, at)
            lines = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
            series = [{line["step"]: line["step_seconds"] for line in lines}]
            series += [{step: sizes[index] for step, sizes in memory.items()} for index in range(2)]
            ends = [
                [
                    median(value for step, value in each.items() if low < step <= low + part)
                    for low in (0, 4 * part)
                ]
                for each in series
            ]
            print(
                f"| {title} | {' | '.join(f'{first:.3f} to {last:.3f}' for first, last in ends)} |",
                flush=True,
            )
        samples = [pq.read_table(output / "samples") for output in runs.values()]
        gap = 0.0
        for role in ("actor", "critic"):
            calm, killed = (
                load_file(output / f"export/{role}/model.safetensors") for output in runs.values()
            )
            gap = max(gap, *(float((calm[key] - killed[key]).abs().max()) for key in calm))
    print(
        f"The same samples: {'yes' if samples[0] == samples[1] else 'no'}. Weights differ by at most {gap:.2g}."
    )
    sys.exit(int(samples[0] != samples[1] or gap > 1e-5))


if __name__ == "__main__":
    main()
