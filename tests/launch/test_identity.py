"""A run resumes with the models and the date that it began with, or not at all."""

import json
import shutil
from datetime import datetime
from pathlib import Path

import pytest
import transformers
from huggingface_hub import constants

import rlhf_ray as rr
from rlhf_ray.models.checkpoint import identity
from rlhf_ray.models.checkpoint.files import generation_config
from rlhf_ray.output.run_folder import RunFolder

from .. import tiny
from ..data.families import TEMPLATES
from ..data.rows import assistant, jsonl, user
from . import jobs

FIRST, SECOND = "a" * 40, "b" * 40


@pytest.fixture
def hub(models, tmp_path, monkeypatch):
    """A cache with two commits of me/tiny, of which `main` is the first."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    repo = tmp_path / "hub/models--me--tiny"
    shutil.copytree(models.actor, repo / "snapshots" / FIRST)
    shutil.copytree(models.other, repo / "snapshots" / SECOND)
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(FIRST)
    return repo


def begin(job_file, *overrides):
    """Claims the folder, and leaves it as after one step."""
    job, setup = jobs.checked(job_file, *overrides)
    folder = RunFolder(Path(job.output))
    with folder.claimed(job, setup):
        folder.append_metrics({"step": 1})
        folder.write_job(job)
    return setup


def as_first_release(run, **changes):
    record = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(
        json.dumps({"version": 1, "id": record["id"], "job": record["job"] | changes})
    )


@pytest.mark.parametrize("is_first_release", [False, True])
def test_another_model_of_the_same_name_is_refused_and_a_moved_one_resumes(
    is_first_release, job_file, models, tmp_path
):
    for name, source in (("A/actor", models.actor), ("B/actor", models.other), ("C/moved", models.actor)):
        shutil.copytree(source, tmp_path / name)
    begin(job_file, f"models.actor.path={tmp_path}/A/actor")
    if is_first_release:
        as_first_release(tmp_path / "run")
    with pytest.raises(rr.JobError, match=r"different job.*B/actor"):
        begin(job_file, f"models.actor.path={tmp_path}/B/actor")
    begin(job_file, f"models.actor.path={tmp_path}/C/moved")


def test_a_reward_model_that_was_replaced_in_place_is_refused(job_file, models, tmp_path):
    reward = f"rewards=[{{model: {shutil.copytree(models.reward, tmp_path / 'judge')}}}]"
    begin(job_file, reward)
    shutil.copytree(models.critic, tmp_path / "judge", dirs_exist_ok=True)
    with pytest.raises(rr.JobError, match="another reward model"):
        begin(job_file, reward)


@pytest.mark.parametrize("sampled", [False, True])
def test_a_fingerprint_follows_the_weights_and_not_their_files(sampled, models, tmp_path, monkeypatch):
    if sampled:
        monkeypatch.setattr(identity, "_READ_BYTES", 1)
        monkeypatch.setattr(identity, "_LEAST_TENSOR_BYTES", 64)
    model = transformers.AutoModelForCausalLM.from_pretrained(models.actor)
    model.save_pretrained(tmp_path / "shards", max_shard_size="50KB")
    model.model.layers[1].mlp.up_proj.weight.data += 1e-6
    model.save_pretrained(tmp_path / "tuned")
    own, cut, tuned = (
        identity.model_fingerprint(str(path))
        for path in (models.actor, tmp_path / "shards", tmp_path / "tuned")
    )
    assert own == cut != tuned


def test_a_run_keeps_its_hub_commit_and_a_job_can_name_one(job_file, hub, tmp_path):
    def commits(*overrides):
        return {
            spec.commit
            for spec in begin(job_file, "models.actor.path=me/tiny", *overrides).resolved.specs.values()
        }

    assert commits() == {FIRST}
    (hub / "refs/main").write_text(SECOND)
    assert commits() == {FIRST}
    assert commits(f"output={tmp_path / 'new'}") == {SECOND}
    assert commits(f"output={tmp_path / 'pinned'}", f"models.actor.revision={FIRST}") == {FIRST}
    with pytest.raises(rr.JobError, match="another actor model"):
        commits(f"models.actor.revision={SECOND}")


def test_a_file_out_of_reach_is_not_taken_as_absent(job_file, hub):
    (hub / "snapshots" / FIRST / "generation_config.json").unlink()
    with pytest.raises(
        rr.JobError, match=r"generation_config\.json of me/tiny is not in the cache"
    ) as refusal:
        generation_config("me/tiny")
    folder = str(refusal.value).rpartition("give its folder as the path: ")[2]
    assert generation_config(folder)["eos_token_id"] == tiny.EOS_ID
    (hub / "snapshots" / FIRST / "model.safetensors").unlink()
    with pytest.raises(
        rr.JobError, match=r"^The weights of me/tiny are not in the cache.*HF_HUB_OFFLINE[^\n]*$"
    ):
        begin(job_file, "models.actor.path=me/tiny")


def test_a_run_whose_template_prints_the_date_resumes_after_midnight(job_file, monkeypatch):
    dated = ["data.chat=true", f"data.chat_template={json.dumps(TEMPLATES['llama'])}"]

    class Yesterday(datetime):
        @classmethod
        def now(cls):
            return datetime(2001, 2, 3, 23, 59)

    with monkeypatch.context() as patch:
        patch.setattr("rlhf_ray.experiment.resolved_graph.datetime", Yesterday)
        begin(job_file, *dated)
    assert "03 Feb 2001" in begin(job_file, *dated).train.take([0])[0].prompt_text


def test_a_run_of_the_first_release_resumes_with_rows_that_now_differ_or_are_refused(
    job_file, tmp_path, said
):
    template, rows = f"data.chat_template={json.dumps(TEMPLATES['mistral'])}", job_file.parent / "rows.jsonl"
    rows.write_text(jsonl([{"prompt": [user("Q"), assistant("A"), user("R")]}]))
    begin(job_file, template)
    as_first_release(tmp_path / "run", **{"data.train": "rows with the fingerprint 0"})
    with pytest.raises(rr.JobError, match=r"its data\.train is"):  # no release has changed how these are read
        begin(job_file, template)

    rows.write_text(jsonl([{"prompt": [user("Q")], "system": "Lost.", "history": [["Pick a number", "7"]]}]))
    for _ in range(2):
        assert "Pick a number" in begin(job_file, template).train.take([0])[0].prompt_text
        assert len(said) == 1
    assert "other tokens than they did" in said[0] and "leaves out the text of message 1" in said[0]
    with pytest.raises(rr.JobError, match="leaves out the text of message 1"):
        begin(job_file, template, f"output={tmp_path / 'new'}")
