"""Whole GRPO steps on the worker that a run uses, with the driver's part done in line instead of through Ray."""

from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlhf_ray.engines.messages import Outputs, SamplingParams
from rlhf_ray.graph.columns import Columns, merge_columns
from rlhf_ray.graph.nodes import BATCH, GenerateNode, InferNode, Sequences, TrainNode, Value
from rlhf_ray.rehearsal.script import RehearsalScript
from rlhf_ray.worker.model_worker import ModelWorker
from rlhf_ray.worker.requests import BatchRequest, CallInputs, CallRequest, RoundRequest
from rlhf_ray.worker.world import ProcessWorld

from ..speed_workloads import checksum
from .bench import Bench


class Grpo:
    """Device `number` of a script whose flow is `flows.grpo`. All devices of the plan run every call."""

    def __init__(self, bench: Bench, script: RehearsalScript, number: int, rendezvous: Path) -> None:
        self.bench, self.script, self.world = bench, script, ProcessWorld("127.0.0.1", bench.device)
        no_vllm: Any = None
        self.worker = ModelWorker(number, self.world, no_vllm)
        self.join(rendezvous)
        self.worker.deploy(script.deployment, torch.get_num_threads())

    def join(self, rendezvous: Path) -> None:
        self.worker.join(self.script.plan.devices, rendezvous)
        self.world.connect()

    def step(self, number: int) -> tuple[Columns, dict[str, float], dict[str, float]]:
        """Its samples, the update's metrics, and each task's seconds."""
        work, vocab = self.script.flow.call("actor_gen").work, self.script.specs["actor"].shape.vocab
        prompts = np.random.default_rng(number).integers(vocab, size=(work.groups, work.max_prompt_tokens))
        columns: Columns = {
            f"{BATCH}.tokens": {(row, 0): ids for row, ids in enumerate(prompts.astype(np.int32))}
        }
        everyone = self.worker.meshes.group(range(len(self.script.plan.devices)), "objects")
        requests, metrics, seconds = self._requests(number), dict[str, float](), {}
        for task in self.script.order:
            start = self.bench.now()
            if task.call is None:
                self.worker.transfer(task)
            else:
                (own,) = self.worker.run(requests[task.name], CallInputs(columns))
                chunks = everyone.gather_objects(own)
                columns |= merge_columns(chunk.columns for chunk in chunks)
                for chunk in chunks:
                    metrics |= chunk.metrics.results()
            seconds[task.name] = self.bench.now() - start
            if task.name == "actor_gen":
                columns["advantages.advantage"] = _advantages(columns["actor_gen.response"])
        return columns, metrics, seconds

    def _requests(self, step: int) -> dict[str, CallRequest]:
        work, reference = self.script.flow.call("actor_gen").work, self.script.flow.call("ref_inf")
        generation: Any = SimpleNamespace(
            samples_per_prompt=work.group_size, has_episodes=False, routing_replay=False
        )
        generate = GenerateNode("actor_gen", "actor", Value(BATCH, "tokens"), generation, 0)
        rollout, sampled = (
            Sequences(generate.output("tokens"), generate.output("trained")),
            generate.output("logprobs"),
        )
        infer = InferNode("ref_inf", str(reference.model), rollout, "logprobs", reference.base_only)
        arguments = {
            "sampled": sampled,
            "reference": infer.outputs[0],
            "advantage": Value("advantages", "advantage", work.group_size),
        }
        train = TrainNode(
            "actor_train", "actor", rollout, _loss, arguments, "token", 1, 1, None, None, sampled
        )
        sampling = SamplingParams(work.max_response_tokens)
        return {
            generate.name: RoundRequest(generate, sampling, stream=str(step)),
            infer.name: BatchRequest(infer, sampling),
            train.name: BatchRequest(train, sampling, lr=1e-6),
        }


def _advantages(responses: dict) -> dict:
    scores = dict(zip(responses, checksum([ids.tolist() for ids in responses.values()]), strict=True))
    groups = defaultdict(list)
    for (row, _), score in sorted(scores.items()):
        groups[row].append(score)
    return {id: (score - np.mean(groups[id[0]])) / np.std(groups[id[0]]) for id, score in scores.items()}


def _loss(outputs: Outputs, sampled: Tensor, reference: Tensor, advantage: Tensor) -> Tensor:
    """The clipped objective with a KL term. `rlhf_ray.algorithms` needs pydantic, so it is written out."""
    assert outputs.logprobs is not None
    ratio, gap = (outputs.logprobs - sampled).exp(), reference - outputs.logprobs
    gain = torch.minimum(ratio * advantage[:, None], ratio.clamp(0.8, 1.2) * advantage[:, None])
    return 0.04 * (gap.exp() - gap - 1) - gain
