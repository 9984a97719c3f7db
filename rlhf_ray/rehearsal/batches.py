"""Made-up samples for an infer or train task: a few micro-batches for each rank, as full as the plan allows."""

from dataclasses import replace
from math import ceil
from typing import Any, NamedTuple

import numpy as np

from planner.dataflow.graph import Call, CallWorkload
from planner.dataflow.lengths import longest_lengths
from planner.dataflow.tasks import Task
from planner.estimator.call_time import update_count
from planner.geometry.layout import Placement
from planner.geometry.schedule import waves
from planner.shapes.model import ModelShape

from ..engines.messages import Outputs, SamplingParams
from ..graph.nodes import BATCH, InferNode, Sequences, TrainNode, Value
from ..worker.requests import BatchRequest, CallInputs
from .images import put_images
from .script import RehearsalScript


class MadeUpBatch(NamedTuple):
    """An infer or train task as a worker gets it."""

    request: BatchRequest
    inputs: CallInputs


def made_up_batch(script: RehearsalScript, task: Task) -> MadeUpBatch:
    """One mini-batch, with a loss that stands for the algorithm's."""
    call = task.call
    assert call
    shape = script.flow.shape(call)
    placement = script.plan.calls[call.name]
    sampling = script.sampling(call) if call.name in script.samplings else None
    work = played_work(call, placement, len(task.replicas or range(placement.layout.dp)))
    prompts = [made_up_tokens(shape, row, longest_lengths(work)[0]) for row in range(work.groups)]
    images = {row: put_images(script, call, row, prompt) for row, prompt in enumerate(prompts)}
    fields = _sample_fields(work, shape, sampling, prompts)
    values = {name: Value(BATCH, name, work.group_size) for name in fields}
    sequences = Sequences(
        values["tokens"], values["trained"], kept=values.get("kept"), routes=values.get("routes")
    )
    columns = {values[name].key: column for name, column in fields.items()}

    role = str(call.model)
    if call.kind == "infer":
        output: Any = "values" if shape.labels else "logprobs"
        infer = InferNode(call.name, role, sequences, output, call.base_only)
        return MadeUpBatch(
            BatchRequest(infer, sampling, replicas=task.replicas, images=images), CallInputs(columns)
        )
    train = TrainNode(
        name=call.name,
        role=role,
        sequences=sequences,
        loss=_loss,
        arguments={},
        unit="token",
        minibatches=1,
        epochs=1,
        needed=None,
        skip=None,
        sampled_logprobs=None,
    )
    return MadeUpBatch(
        BatchRequest(train, sampling, replicas=task.replicas, images=images), CallInputs(columns)
    )


def played_work(call: Call, placement: Placement, replicas: int) -> CallWorkload:
    """The work that fills the pipelines of that many replicas with full micro-batches, if a mini-batch has it."""
    work = call.work
    budget = placement.micro_batch_tokens
    prompt, response = longest_lengths(work)
    longest_group = prompt + work.group_size * response
    groups_per_pass = 1
    if prompt + response < budget:
        # Mean lengths, shortened so that whole groups or samples fill a micro-batch.
        prompt = max(1, round(work.prompt_tokens))
        response = max(1, round(work.response_tokens))
        groups_per_pass = ceil(budget / (prompt + work.group_size * response))
        prompt = min(prompt, budget // groups_per_pass - 1)
        room = budget // groups_per_pass - prompt
        samples = work.group_size if groups_per_pass > 1 else min(work.group_size, ceil(room / response))
        response = max(1, room // samples)
    # Any rank may be the one that gets the most groups, and the longest. Those have the tokens of more played ones.
    updates = update_count(work) if call.kind == "train" else 1
    given = ceil(work.groups / updates / placement.layout.dp)
    given = max(given, given * longest_group // (prompt + work.group_size * response))
    most_passes = placement.layout.pp + 1 if call.kind == "train" else 2
    passes = ceil(given / groups_per_pass)
    if placement.layout.vpp > 1:  # a stage holds most once it is into its second wave
        most_passes = 2 * len(waves(passes, placement.layout.pp)[0])
    passes = min(passes, most_passes)
    return replace(
        work,
        groups=replicas * passes * min(given, groups_per_pass),
        prompt_tokens=prompt,
        response_tokens=response,
        max_prompt_tokens=prompt,
        max_response_tokens=response,
        minibatches=1,
        common_tokens=0,
        quantiles=(),
    )


def made_up_tokens(shape: ModelShape, seed: int, length: int) -> np.ndarray:
    """Random tokens, none of which is STOP."""
    return np.random.default_rng(seed).integers(1, shape.vocab, length, np.int32)


def made_up_routes(shape: ModelShape, tokens: int) -> np.ndarray:
    """int16 [tokens, expert layers x active], with an even load."""
    choices = np.arange(tokens * shape.active_experts).reshape(tokens, -1) % shape.experts
    return np.tile(choices.astype(np.int16), len(shape.expert_layers))


def _sample_fields(
    work: CallWorkload, shape: ModelShape, sampling: SamplingParams | None, prompts: list[np.ndarray]
) -> dict[str, dict]:
    prompt, response = longest_lengths(work)
    # An episode's observations are not trained.
    sampled = ceil(response * work.episodes.sampled_share) if work.episodes else response
    alike = {"trained": np.arange(prompt + response) >= prompt + response - sampled}
    if sampling and sampling.truncates:
        alike["kept"] = np.full(sampled, sampling.top_k or min(shape.vocab, 64), np.int32)
    if sampling and sampling.records_routes:
        alike["routes"] = made_up_routes(shape, sampled).ravel()
    tokens = {}
    for row, start in enumerate(prompts):
        for sample in range(work.group_size):
            tokens[row, sample] = np.append(start, made_up_tokens(shape, row + sample + 1, response))
    return {"tokens": tokens} | {name: dict.fromkeys(tokens, entry) for name, entry in alike.items()}


def _loss(outputs: Outputs) -> Any:
    return outputs.values if outputs.logprobs is None else -outputs.logprobs
