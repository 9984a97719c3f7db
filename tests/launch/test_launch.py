"""What is refused before any Ray starts."""

import sys

import pytest

import rlhf_ray as rr
from rlhf_ray.jobfile import load_job
from rlhf_ray.launch.launcher import launch as launch_job
from rlhf_ray.output.run_folder import RunFolder

from . import jobs


@pytest.fixture
def launch(job_file, monkeypatch):
    monkeypatch.setattr("rlhf_ray.cluster.connection.is_external", lambda: False)
    monkeypatch.setattr("rlhf_ray.cluster.connection.connected", lambda: pytest.fail("Ray was started"))
    return lambda *overrides: launch_job(load_job(job_file, ["cluster.nodes=1", *overrides]), print)


def claimed(job_file, *overrides):
    return RunFolder(job_file.parent.parent / "run").claimed(*jobs.checked(job_file, *overrides))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("output=/tmp/ray/session/runtime_resources/working_dir_files/_ray_pkg_1/run", "temporary copy"),
        ("trackers=[tensorbord]", "Did you mean 'tensorboard'"),
        ("trackers={wandb: {project: x}}", "pip install wandb"),
        ("rewards.0.function=json:no_such_thing", "no_such_thing"),
        ("cluster.nodes=2", "wanted 4 x cpu in 2 nodes, but only this machine"),
    ],
)
def test_wrong_input(launch, override, message, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(rr.JobError, match=message):
        launch(override)
    assert not (tmp_path / "run").exists()


def test_a_folder_in_use_or_of_another_job_is_refused_and_left_untouched(launch, job_file, tmp_path):
    folder = RunFolder(tmp_path / "run")
    with claimed(job_file):
        folder.append_metrics({"step": 1})
        before = contents(folder.path)
        with pytest.raises(rr.JobError, match="a live run is using"):
            launch()
    with pytest.raises(
        rr.JobError, match=r"different job: its models\.actor\.lr is 0\.01, and here it is 0\.5"
    ):
        launch("models.actor.lr=0.5")
    with claimed(job_file, "steps=9", "max_restarts=0", "rewards.0.timeout=9", "cluster.nodes=7"):
        assert contents(folder.path) == before

    with (job_file.parent / "rows.jsonl").open("a") as file:
        file.write('{"prompt": "one more", "answer": 8}\n')
    with pytest.raises(rr.JobError, match=r"its data\.train is"):
        launch()
    (folder.path / "run.json").write_text("{")
    with pytest.raises(rr.JobError, match=r"run\.json is damaged"):
        launch()
