"""Runs experiments on the shared pool, and compares what they leave."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pytest
import torch
from safetensors.torch import load_file

import rlhf_ray as rr

METRICS_OF_SPEED = ("_seconds", "reallocated_bytes", "draft_acceptance")  # which a plan may change
CLUSTER = rr.Cluster(nodes=2, devices_per_node=2)
PROMPTS = [
    {"prompt": text, "answer": index}
    for index, text in enumerate(
        [
            "the sun",
            "a",
            "once upon a time there",
            "in other",
            "stop",
            "an apple a day",
            "out",
            "on the table",
        ]
    )
]
# Many stop ids make responses of uneven lengths.
GENERATION = {"max_new_tokens": 7, "temperature": 0.9, "stop_token_ids": list(range(20, 60))}
# Adam with its usual eps would magnify rounding in gradients near zero to the size of a whole update.
OPTIMIZER = {"lr": 0.01, "eps": 1e-3}


@dataclass
class Result:
    metrics: list
    samples: list
    weights: dict  # by role


def one_device(experiment):
    return {call.name: {"devices": [0]} for call in experiment.setup.dataflow.placed}


def start(experiment, pool, pins=None):
    return rr.Run(experiment, experiment.plan(CLUSTER, pins or one_device(experiment)), 30, 120, pool)


def exported(run, role):
    with tempfile.TemporaryDirectory() as folder:
        run.export(role, Path(folder, role))
        return {
            k: v.clone()
            for file in Path(folder, role).glob("*.safetensors")
            for k, v in load_file(file).items()
        }


def result(run, steps):
    tables = [step.samples for step in steps if step.samples is not None]
    samples = pa.concat_tables(tables).to_pylist() if tables else []
    weights = {role: exported(run, role) for role in run.driver.deployed.deployment.homes}
    return Result([step.metrics for step in steps], samples, weights)


def train(experiment, pool, pins=None, steps=2):
    with start(experiment, pool, pins) as run:
        return result(run, list(run.steps(steps)))


def assert_same(found, wanted):
    assert [s["response_ids"] for s in found.samples] == [s["response_ids"] for s in wanted.samples]
    assert [s["row"] for s in found.samples] == [s["row"] for s in wanted.samples]
    for ours, theirs in zip(found.metrics, wanted.metrics, strict=True):
        for name in (name for name in theirs if not name.endswith(METRICS_OF_SPEED)):
            assert ours[name] == pytest.approx(theirs[name], rel=1e-3, abs=1e-4, nan_ok=True), name
    torch.testing.assert_close(found.weights, wanted.weights, rtol=0, atol=5e-5)


def assert_weights(found, model):
    """An export against a transformers model, which must have moved further than the tolerance."""
    wanted = model.state_dict()
    assert found.keys() >= wanted.keys() - {"lm_head.weight"}
    torch.testing.assert_close(found, {name: wanted[name] for name in found}, rtol=0, atol=5e-5)
