"""TRL's side of the speed benchmark. It runs in a process of its own, which may be of another environment."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path
from typing import Any

from .speed_workloads import IMAGE_EDGE, LEARNING_RATE, Row, Workload, checksum, peak_bytes

# glibc then keeps freed memory, as it does in our workers.
MALLOC = {"MALLOC_MMAP_THRESHOLD_": 1 << 32, "MALLOC_TRIM_THRESHOLD_": 1 << 36, "MALLOC_TOP_PAD_": 1 << 28}


def require(python: str) -> None:
    found = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('trl'))"
    if not shutil.which(python) or subprocess.run([python, "-c", found]).returncode:
        raise SystemExit(f"{python} has no TRL. Run `pip install '.[benchmarks]'`, or give --trl-python.")


def measure(
    python: str, workload: Workload, rows: list[Row], model: str, steps: int, micro_batch: int
) -> dict[str, Any]:
    """One warm-up step and `steps` timed ones, under the interpreter `python`."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "exchange.json")
        file.write_text(json.dumps([asdict(workload), rows, model, steps, micro_batch]))
        ended = subprocess.run(
            [python, "-m", "jobs.benchmarks.speed_trl", file],
            cwd=Path(__file__).parents[2],
            env=os.environ | {name: str(size) for name, size in MALLOC.items()},
            capture_output=True,
            text=True,
        )
        if ended.returncode:
            raise SystemExit(f"TRL failed:\n{ended.stderr[-3000:]}")
        return json.loads(file.read_text())


def train(
    workload: Workload, rows: list[Row], model: str, steps: int, micro_batch: int, folder: str
) -> dict[str, Any]:
    import datasets
    import transformers
    import trl

    ends: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    settings = {
        "output_dir": folder,
        "model_init_kwargs": {"dtype": "float32"},
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "optim": "adamw_torch_fused",
        "learning_rate": LEARNING_RATE,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": workload.rows * workload.samples // micro_batch,
        "train_sampling_strategy": "sequential",
        "max_steps": 1 + steps,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }
    common: dict[str, Any] = {
        "train_dataset": datasets.Dataset.from_list(rows * (1 + steps)),
        "callbacks": [Clock()],
    }
    if "image" in rows[0]:
        del settings["model_init_kwargs"]
        common["train_dataset"] = common["train_dataset"].cast_column("image", datasets.Image())
        model, common["processing_class"] = _with_frozen_tower(model)
    if workload.algorithm == "grpo":
        config = trl.GRPOConfig(
            num_generations=workload.samples,
            max_completion_length=workload.new_tokens,
            generation_kwargs={"min_new_tokens": workload.new_tokens},
            beta=workload.kl_coef,
            shuffle_dataset=False,
            **settings,
        )
        trainer = trl.GRPOTrainer(model, reward_funcs=checksum, args=config, **common)
    elif workload.algorithm == "sft":
        trainer = trl.SFTTrainer(model, args=trl.SFTConfig(**settings), **common)
    else:
        trainer = trl.DPOTrainer(model, args=trl.DPOConfig(**settings), **common)
    trainer.train()
    first = trainer.state.log_history[0]
    return {
        "version": trl.__version__,
        "micro_batch": micro_batch,
        "step_seconds": [end - start for start, end in pairwise(ends)],
        "peak_bytes": peak_bytes(),
        "tokens": first["num_tokens"],
        "first_loss": first["loss"],
    }


def _with_frozen_tower(path: str) -> tuple[Any, Any]:
    """An Idefics3 model and its processor, set to the work that our side does."""
    import transformers

    model = transformers.AutoModelForImageTextToText.from_pretrained(path, dtype="float32")
    model.model.vision_model.requires_grad_(False)
    model.model.connector.requires_grad_(False)
    processor = transformers.AutoProcessor.from_pretrained(path, size={"longest_edge": IMAGE_EDGE})
    processor.tokenizer.padding_side = "left"
    return model, processor


if __name__ == "__main__":
    exchange = Path(sys.argv[1])
    fields, rows, model, steps, size = json.loads(exchange.read_text())
    exchange.write_text(json.dumps(train(Workload(**fields), rows, model, steps, size, str(exchange.parent))))
