"""Peak memory of loading, reallocating and exporting a random model of 1.1B parameters, by number of devices.

    python -m jobs.benchmarks.large_model

The model is loaded tensor-parallel, reallocated to a pipeline on the same devices, and exported, in float32. Adam's
state, which is cut in the same way, is left out so that the benchmark fits in 12 GiB.
"""

import argparse
import json
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

import rlhf_ray as rr
from planner.geometry.shards import parameter_count
from rlhf_ray.cluster.connection import connected
from rlhf_ray.driver.actor_group import ActorGroup
from rlhf_ray.driver.deployed import DeployedModels
from rlhf_ray.driver.pool import WorkerPool
from rlhf_ray.engines.messages import AdamWConfig
from rlhf_ray.experiment.resolved_graph import ResolvedGraph
from rlhf_ray.profile import resident

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
GIB = 2**30


class WithoutOptimizers(ResolvedGraph):
    @property
    def optimizers(self) -> dict[str, AdamWConfig]:
        return {}


def save_random_model(folder: Path, layers: int) -> None:
    """One tensor at a time, so that the driver never holds the model here either."""
    config = transformers.LlamaConfig(
        vocab_size=49152, hidden_size=2048, intermediate_size=5632, num_hidden_layers=layers,
        num_attention_heads=32, num_key_value_heads=4, architectures=["LlamaForCausalLM"],
    )  # fmt: skip
    with torch.device("meta"):
        shapes = {
            name: each.shape for name, each in transformers.LlamaForCausalLM(config).state_dict().items()
        }
    files = {name: f"part-{number}.safetensors" for number, name in enumerate(shapes)}
    for name, dims in shapes.items():
        save_file(
            {name: (0.02 * torch.randn(dims[-1])).bfloat16().expand(dims).contiguous()}, folder / files[name]
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    config.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)


def measure(folder: Path, devices: int) -> list[float]:
    """In GiB: the fullest worker's share, its peak in each phase over its idle size, and the driver's growth."""
    graph = rr.algorithms.grpo(folder, [lambda completions: [0] * len(completions)], {"engine": "builtin"})
    experiment = rr.Experiment(graph, [{"prompt": "a"}], batch_size=1)
    setup = replace(experiment.setup, resolved=WithoutOptimizers(graph.definition, seed=0))
    setup.check()
    mesh = f"0-{devices - 1}"
    pins = {"actor_train": {"devices": mesh, "tp": devices}, "actor_gen": {"devices": mesh, "pp": devices}}
    plan = setup.plan(rr.Cluster(1, devices, {"like": "cpu", "memory_gib": 64}), pins)  # type: ignore[arg-type]
    with closing(WorkerPool(60, 600)) as pool:
        pool.grow(plan.calls, plan.cluster)

        def peaks() -> list[int]:
            """Since the last look."""

            def look(_: object) -> int:
                peak = resident.peak_bytes()
                resident.forget_peak()
                return peak

            return [
                look(None),
                *pool.run("peaks", lambda _, worker: worker.__ray_call__.remote(look)).values(),
            ]

        peaks()
        idle = peaks()
        deployed = DeployedModels(pool, setup.prepared, setup.dataflow, plan, "float32")
        phases = [peaks()]
        task = deployed.tasks.nodes["actor_train>actor_gen"]["task"]
        ActorGroup(pool, task.target).submit_transfer(task, 1)()
        phases.append(peaks())
        deployed.export("actor", folder / "export")
        phases.append(peaks())
    grown = [[(peak - before) / GIB for peak, before in zip(phase, idle, strict=True)] for phase in phases]
    share = 2 * 4 * parameter_count(setup.resolved.specs["actor"].shape) / devices / GIB
    return [share, *(max(phase[1:]) for phase in grown), max(phase[0] for phase in grown)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=20)
    parser.add_argument("--devices", type=int, nargs="+", default=[2, 4])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, connected():
        save_random_model(Path(folder), arguments.layers)
        print("| Devices | Share of both copies | Loading | Reallocation | Export | Driver's growth |")
        print("|--:|--:|--:|--:|--:|--:|")
        for devices in arguments.devices:
            cells = [f"{gib:.2f} GiB" for gib in measure(Path(folder), devices)]
            print(f"| {devices} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
