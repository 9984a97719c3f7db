"""What the driver spends on a step of many long samples.

    python -m jobs.benchmarks.driver_load [--rows 512] [--samples 16] [--tokens 16384]

It runs GRPO with a reference model and a verl reward, on Ray. Only the workers' engines are stood in for: they give
random tokens at once. The driver, its helpers, the tokenizer, the reward's processes and the files are the real ones.
"""

import argparse
import resource
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pyarrow.parquet as pq
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import rlhf_ray as rr
from rlhf_ray.buffer.metrics import MetricTotals
from rlhf_ray.driver import pool
from rlhf_ray.driver.events import task_seconds
from rlhf_ray.graph.columns import Columns
from rlhf_ray.graph.trajectory import Trajectory, trajectory_columns
from rlhf_ray.worker.actor import Worker
from rlhf_ray.worker.requests import BatchRequest, CallInputs, CallRequest, ChunkResult, RoundRequest

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICES = 2
REWARD = """
def score(data_source, solution_str, ground_truth, extra_info=None):
    return len(solution_str) % 2
"""


class InstantWorker(Worker):
    """Each device is one DP replica."""

    def run(self, request: CallRequest, inputs: CallInputs) -> Iterator[ChunkResult]:
        columns: Columns = {}
        if isinstance(request, RoundRequest):
            columns = self._make_up_samples(request, inputs)
        elif isinstance(request, BatchRequest) and request.node.outputs:
            masks = inputs.columns[request.node.sequences.trained.key]
            logprobs = {id: np.zeros(mask.sum(), np.float32) for id, mask in masks.items()}
            columns = {request.node.outputs[0].key: logprobs}
        yield ChunkResult(columns, MetricTotals())

    def _make_up_samples(self, request: RoundRequest, inputs: CallInputs) -> Columns:
        assert request.budgets and request.sampling.vocab
        rng = np.random.default_rng(self.number)
        trajectories = {}
        for row, number in list(request.budgets)[self.number :: DEVICES]:
            prompt = inputs.columns[request.node.prompts.key][row, 0]
            response = rng.integers(100, request.sampling.vocab, request.sampling.max_new_tokens, np.int32)
            tokens = np.concatenate([prompt, response])
            trajectories[row, number] = Trajectory(
                tokens=tokens,
                trained=np.arange(len(tokens)) >= len(prompt),
                response=response,
                logprobs=np.zeros(len(response), np.float32),
                truncated=True,
            )
        return trajectory_columns(request.node.name, trajectories)


def save_small_model(folder: Path, positions: int) -> None:
    config = AutoConfig.from_pretrained(TOKENIZER)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    config.update(
        sizes | {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": positions}
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)


def make_experiment(folder: Path, options: argparse.Namespace) -> rr.Experiment:
    save_small_model(folder / "model", options.tokens + 64)
    (folder / "reward.py").write_text(REWARD, encoding="utf-8")
    actor: Any = {"path": folder / "model"}
    rewards: Any = [{"function": f"{folder}/reward.py:score"}]
    generation: Any = {"samples_per_prompt": options.samples, "max_new_tokens": options.tokens}
    graph = rr.algorithms.grpo(actor, rewards, generation, kl_coef=0.01, overlong_scale=1.0)
    rows = [{"prompt": f"What is {number} squared?", "answer": number**2} for number in range(options.rows)]
    return rr.Experiment(graph, rows, batch_size=options.rows)


def measure_steps(experiment: rr.Experiment, folder: Path, count: int) -> None:
    """It writes each step's samples as `rlhf-ray train` does, while the next step runs."""
    everywhere = {"devices": list(range(DEVICES)), "dp": DEVICES}
    pins = {call.name: everywhere for call in experiment.setup.dataflow.placed}
    plan = experiment.plan(rr.Cluster(1, DEVICES, "cpu"), pins, streaming=False)
    with patch.object(pool, "Worker", InstantWorker), experiment.start(plan) as run:
        print("| Step | Driver's CPU | From training to the next generation | Decoding | The reward |")
        print("|--:|--:|--:|--:|--:|")
        writes = []
        trained_at = None
        cpu_before = time.process_time()
        for step in run.steps(count):
            assert step.pending_samples
            writes.append(step.pending_samples.start_writing(folder / f"{step.number}.parquet"))
            generated_at = min(event.start for event in step.events if event.task == "actor_gen")
            gap = f"{generated_at - trained_at:.2f} s" if trained_at else ""
            trained_at = max(event.end for event in step.events if event.task == "actor_train")
            seconds = task_seconds(step.events)
            cpu = time.process_time() - cpu_before
            cpu_before += cpu
            decoding = seconds["actor_gen_text"]
            print(f"| {step.number} | {cpu:.2f} s | {gap} | {decoding:.0f} s | {seconds['score']:.0f} s |")
        for wait_for_file in writes:
            wait_for_file()
    written = sum(pq.read_metadata(file).num_rows for file in folder.glob("*.parquet"))
    peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"\n{written:,} samples were written. The driver's peak memory was {peak_gib:.2f} GiB.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=512)
    parser.add_argument("--samples", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        measure_steps(make_experiment(Path(folder), options), Path(folder), options.steps)


if __name__ == "__main__":
    main()
