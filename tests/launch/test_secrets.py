"""Secrets planted in every place of a job that takes text reach no page, tracker, message or log."""

import json
import subprocess
import sys

import pyarrow as pa
import pytest
import yaml

import rlhf_ray as rr
from rlhf_ray.launch import trackers
from rlhf_ray.output.offline_export import stored_job
from rlhf_ray.output.run_folder import RunFolder
from rlhf_ray.report import write_report
from rlhf_ray.util import redaction

from . import jobs
from .test_identity import begin
from .test_launch import contents


@pytest.fixture(autouse=True)
def _forgetful(monkeypatch):
    monkeypatch.setattr(redaction, "_stand_ins", {})


def planted(mark):
    """Each secret has PLANTED in it, and few have a name that gives them away."""
    return {
        "algorithm": {"name": "mine.py:build", "service": f"PLANTED a{mark}"},
        "models": {"actor": {"path": "a/b"}},
        "rewards": [
            {"url": f"https://grader.example/score?k=PLANTEDb{mark}"},
            {"url": f"https://grader.example/PLANTED0123456c{mark}/score"},
            {
                "function": "r.py:f",
                "kwargs": {"word": f"PLANTEDd{mark}", "pin": 8675309, "deep": [{"er": f"PLANTEDe{mark}"}]},
            },
            {
                "judge": {
                    "url": f"https://j.example/v1#PLANTED{mark}",
                    "model": "m",
                    "parameters": {"user": "PLANTEDf"},
                }
            },
        ],
        "data": {"train": f"s3://me:PLANTEDg{mark}@bucket/rows.jsonl"},
        "generation": {
            "tools": [
                {"mcp": {"command": f"server --key PLANTEDh{mark} -pPLANTEDi"}},
                {"mcp": {"url": f"https://me:PLANTEDj{mark}@tools.example/mcp?token=PLANTEDk"}},
                {"class_name": "t.Tool", "config": {"login": f"PLANTEDl{mark}"}},
            ],
            "environment": {"class": "e.py:Game", "kwargs": {"login": f"PLANTEDm{mark}"}},
        },
        "trackers": {
            "wandb": {"notes": f"PLANTEDn{mark}"},
            "mlflow": {"tracking_uri": "db://me:PLANTEDo@host"},
        },
    }


def stored_run(folder, settings):
    folder.mkdir()
    (folder / "given.yaml").write_text(yaml.safe_dump(settings))
    job, run = rr.load_job(folder / "given.yaml"), RunFolder(folder)
    run.write_job(job)
    run.append_metrics({"step": 1, "reward": 1.0})
    return job


def test_no_page_and_no_tracker_gets_a_secret(tmp_path, monkeypatch):
    job = stored_run(tmp_path / "a", planted(1))
    stored_run(tmp_path / "b", planted(2))
    echoed = {"step": [1], "row": [0], "reward": [1.0], "prompt": ["Q"], "response": ["I saw PLANTEDh1"]}
    RunFolder(tmp_path / "a").write_samples(1, pa.table(echoed))
    assert "PLANTED" not in json.dumps(trackers._settings(job))
    monkeypatch.setattr(redaction, "_stand_ins", {})  # as in a new process
    page = write_report(tmp_path / "a").read_text()
    assert "8675309" not in page
    assert "PLANTED" not in page and "grader.example/score" in page and "I saw ***" in page
    page = write_report(tmp_path / "a", tmp_path / "b", out=tmp_path / "both.html").read_text()
    assert "PLANTED" not in page and "rewards.2.kwargs.word" in page


def test_variables_are_filled_in_anywhere_and_never_stored(job_file, models, tmp_path, monkeypatch):
    values = {
        "MODEL": models.actor,
        "JUDGE_KEY": "PLANTED-1",
        "MODE": "PLANTED-2",
        "ROWS": "rows",
        "LR": "0.5",
    }
    for name, value in values.items():
        monkeypatch.setenv(name, str(value))
    settings = yaml.safe_load(job_file.read_text())
    settings["models"]["actor"] |= {"path": "${env:MODEL}", "lr": "${env:LR}"}
    settings["data"] = "${env:ROWS}.jsonl"
    settings["rewards"][0]["kwargs"] = {
        "a": "Bearer ${env:JUDGE_KEY}",
        "b": "${env:MODE}",
        "c": "$${env:MODE}",
    }
    job_file.write_text(yaml.safe_dump(settings))

    job = rr.load_job(job_file)
    assert job.rewards[0].kwargs == {"a": "Bearer PLANTED-1", "b": "PLANTED-2", "c": "${env:MODE}"}
    assert (job.models["actor"].lr, job.data.train) == (0.5, str(job_file.parent / "rows.jsonl"))
    begin(job_file)
    assert not any(b"PLANTED" in text for text in contents(tmp_path / "run").values())
    assert rr.load_job(tmp_path / "run/job.yaml").model_dump() == job.model_dump()

    monkeypatch.setenv("JUDGE_KEY", "renewed")
    begin(job_file)
    monkeypatch.setenv("MODE", "PLANTED-3")
    with pytest.raises(rr.JobError, match=r"its rewards\.0\.kwargs\.b is") as raised:
        begin(job_file)
    assert "PLANTED" not in str(raised.value)

    monkeypatch.delenv("JUDGE_KEY")
    assert stored_job(tmp_path / "run").models["actor"].path == str(models.actor)
    with pytest.raises(rr.JobError, match=r"rewards\.0\.kwargs\.a has .* 'JUDGE_KEY' is not set"):
        rr.load_job(job_file)
    rr.load_job(job_file, ["rewards.0.kwargs.a=none"])


def test_a_text_that_equals_a_variables_value_is_stored_as_itself(job_file, monkeypatch):
    monkeypatch.setenv("MODE", "search")
    stored = rr.load_job(job_file, ["plan=search", "rewards.0.kwargs.mode=${env:MODE}"]).as_written()
    assert (stored["plan"], stored["rewards"][0]["kwargs"]) == ("search", {"mode": "${env:MODE}"})


def test_the_secret_of_a_game_is_no_credential(job_file):
    begin(job_file, "rewards.0.kwargs.secret_word=apple")
    with pytest.raises(rr.JobError, match="secret_word"):
        begin(job_file, "rewards.0.kwargs.secret_word=mango")


def test_a_key_that_moves_into_a_variable_still_resumes(job_file, monkeypatch):
    begin(job_file, "rewards.0.kwargs={api_key: first, mode: strict}")
    monkeypatch.setenv("A", "second")
    monkeypatch.setenv("B", "strict")
    begin(job_file, 'rewards.0.kwargs={api_key: "${env:A}", mode: "${env:B}"}')
    with pytest.raises(rr.JobError, match="in quotes"):
        jobs.checked(job_file, "rewards.0.kwargs={api_key: ${env:A}}")


@pytest.mark.slow
def test_a_command_prints_no_secret_that_a_reward_raises(job_file, monkeypatch):
    (job_file.parent / "leaky.py").write_text(
        "def score(completions, api_key, other, **_):\n"
        "    raise ValueError(f'{api_key} {other} https://api.example/v1?sig=PLANTEDc')\n"
    )
    monkeypatch.setenv("OTHER", "PLANTEDb")
    entry = {
        "function": f"{job_file.parent}/leaky.py:score",
        "kwargs": {"api_key": "PLANTEDa", "other": "${env:OTHER}"},
    }
    reward = f"rewards={json.dumps([entry])}"
    done = subprocess.run(
        [sys.executable, "-m", "rlhf_ray", "check", job_file, reward], capture_output=True, text=True
    )
    assert "ValueError: *** ${env:OTHER} https://api.example/v1?***" in done.stdout + done.stderr
    assert "PLANTED" not in done.stdout + done.stderr
