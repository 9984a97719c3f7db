"""A run folder of the first release, with its plan and checkpoint, stays usable."""

import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

import rlhf_ray as rr
from rlhf_ray.output.offline_export import export_checkpoint, find_checkpoint
from rlhf_ray.output.run_folder import RunFolder

from .. import plain, tiny
from ..conftest import ROOT
from . import jobs

FIXTURE = ROOT / "tests/fixtures/version_1"
SHAPE = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}


def build_model(folder):
    tiny.save_model(folder / "tiny-model", intermediate_size=4, tie_word_embeddings=True, **SHAPE)


def test_the_plan_loads():
    plan = rr.Plan.load(FIXTURE / "run/plan.json")
    assert (plan.calls["actor_train"].layout.tp, plan.calls["critic_train"].zero) == (2, 1)
    assert plan.devices == [0, 1] and plan.step_seconds > 0


def test_the_run_resumes_under_its_own_plan_and_goes_on_under_another(pool, tmp_path):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    build_model(tmp_path)
    output, saved = tmp_path / "run", FIXTURE / "run/checkpoints/step-000002"
    given = jobs.orders(tmp_path / "job.yaml", output=str(output), plan=str(output / "plan.json"))
    assert jobs.run(given, pool) == []
    boxes = {key: box for file in saved.glob("actor-*") for key, box in load_file(file).items()}
    embedding = torch.cat([boxes[key] for key in sorted(boxes) if key.startswith("weights|embedding|")])
    assert torch.equal(jobs.result(output).weights["actor"]["model.embed_tokens.weight"], embedding)

    one_device = {name: {"devices": [0]} for name in jobs.CALLS}
    assert jobs.run(
        jobs.orders(tmp_path / "job.yaml", output=str(output), plan=one_device, steps=3), pool
    ) == [3]
    samples = pq.read_table(output / "samples").to_pydict()
    assert sorted(samples["row"]) == list(range(6))
    ahead = pa.ipc.open_file(saved / "ahead-3-actor_gen.arrow").read_all().to_pydict()
    assert samples["response_ids"][4:] == ahead["actor_gen.response"]
    states = json.loads((saved / "manifest.json").read_text())["states"]
    (before,) = [state["kl_coef"] for state in states.values() if "kl_coef" in state]
    assert jobs.result(output).metrics[-1]["kl_coef"] == pytest.approx(before, rel=0.041) and before != 0.05
    # The normaliser has seen three steps, not one: its state was found under its stored key.
    after = json.loads((output / "checkpoints/step-000003/manifest.json").read_text())["states"]
    assert after.keys() == states.keys()
    assert after["Advantages"]["_return_weight"] == pytest.approx(
        1.5 * states["Advantages"]["_return_weight"], rel=1e-3
    )


def test_its_checkpoint_is_exported_and_a_new_run_goes_on_from_it(pool, tmp_path):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    build_model(tmp_path)
    # The fixture leaves this file out, since it has absolute paths.
    RunFolder(tmp_path / "run").write_job(rr.load_job(tmp_path / "job.yaml"))
    saved = find_checkpoint(tmp_path / "run")
    export_checkpoint(saved, tmp_path / "actor")
    boxes = {key: box for file in saved.glob("actor-*") for key, box in load_file(file).items()}
    embedding = torch.cat([boxes[key] for key in sorted(boxes) if key.startswith("weights|embedding|")])
    assert torch.equal(plain.language_model(tmp_path / "actor").get_input_embeddings().weight, embedding)

    changes = {"resume_from": str(saved), "steps": 3, "models.actor.lr": 1e-4}
    one_device = {name: {"devices": [0]} for name in jobs.CALLS}
    given = jobs.orders(tmp_path / "job.yaml", output=str(tmp_path / "next"), plan=one_device, **changes)
    assert jobs.run(given, pool) == [3]
