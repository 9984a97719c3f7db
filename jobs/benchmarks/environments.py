"""Measured seconds that `rlhf-ray train` takes to end while many environments are open, and their memory.

    python -m jobs.benchmarks.environments [--environments 1024]

A tiny random model on one CPU device plays one step. No episode gets beyond its first turn until all environments
are open, and all end in the same turn. The time runs from the first `close` until the command has exited.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

SAMPLES_PER_PROMPT = 8
WAIT_SECONDS = 900
TEMPLATE = "{% for message in messages %}{{ message.role }} {{ message.content }} </s> {% endfor %}assistant "
ENVIRONMENT = """
import os, pathlib, time

class Room:
    def __init__(self, folder):
        self.folder = pathlib.Path(folder)

    def reset(self, seed=None):
        (self.folder / "open" / str(os.getpid())).touch()
        return "", {}

    def step(self, text):
        while not (self.folder / "go").exists():
            time.sleep(0.5)
        return "", float(len(text) % 2), True, False, {}

    def close(self):
        (self.folder / "closed" / str(os.getpid())).touch()
"""


def save_model(path: Path) -> None:
    words = ["</s>", "?", "user", "assistant", "go", *"abcdefghijk"]
    backend = Tokenizer(models.WordLevel({word: id for id, word in enumerate(words)}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=TEMPLATE)
    tokenizer.save_pretrained(path)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=len(words), eos_token_id=0, **sizes)).save_pretrained(path)


def write_job(folder: Path, environments: int) -> Path:
    save_model(folder / "model")
    (folder / "room.py").write_text(ENVIRONMENT)
    rows = environments // SAMPLES_PER_PROMPT
    (folder / "rows.jsonl").write_text(f"{json.dumps({'prompt': 'go'})}\n" * rows)
    generation = {
        "environment": {"class": "room.py:Room", "kwargs": {"folder": str(folder)}},
        "samples_per_prompt": SAMPLES_PER_PROMPT,
        "max_new_tokens": 4,
        "max_episode_tokens": 16,
        "concurrency": environments,
        "timeout": WAIT_SECONDS,
    }
    job: dict[str, Any] = {
        "algorithm": "grpo",
        "models": {"actor": str(folder / "model")},
        "data": "rows.jsonl",
        "generation": generation,
        "batch_size": rows,
        "steps": 1,
        "cluster": {"nodes": 1, "devices_per_node": 1, "device": "cpu"},
        "output": str(folder / "run"),
    }
    (folder / "job.yaml").write_text(yaml.safe_dump(job))
    return folder / "job.yaml"


def own_mib(pid: int) -> float:
    """The memory that it shares with no other process."""
    return psutil.Process(pid).memory_full_info().uss / 2**20


def is_running(pid: int) -> bool:
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--environments", type=int, default=1024, help=f"a multiple of {SAMPLES_PER_PROMPT}")
    count = parser.parse_args().environments
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "open").mkdir()
        (folder / "closed").mkdir()
        command = [sys.executable, "-m", "rlhf_ray", "train", str(write_job(folder, count))]
        with subprocess.Popen(command, stdout=sys.stderr) as run:
            deadline = time.monotonic() + WAIT_SECONDS
            pids: list[int] = []
            while len(pids) < count:
                if run.poll() is not None or time.monotonic() > deadline:
                    run.kill()
                    sys.exit(f"Only {len(pids)} environments were opened.")
                time.sleep(1)
                pids = [int(file.name) for file in (folder / "open").iterdir()]
            mib = sum(map(own_mib, pids)) / count
            (folder / "go").touch()
            status = run.wait(WAIT_SECONDS)
        exited = time.time()
        closes = [file.stat().st_mtime for file in (folder / "closed").iterdir()]
    print("| Environments | MiB each | Closed | Seconds to close | Seconds to exit | Status | Left running |")
    print("|--:|--:|--:|--:|--:|--:|--:|")
    print(
        f"| {count} | {mib:.1f} | {len(closes)} | {max(closes) - min(closes):.1f} | {exited - min(closes):.1f} "
        f"| {status} | {sum(map(is_running, pids))} |"
    )


if __name__ == "__main__":
    main()
