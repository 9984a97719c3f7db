"""The routes of `report --serve`, and the command's refusals."""

import json
import socket

import pytest
from starlette.testclient import TestClient

from rlhf_ray.cli.report import report
from rlhf_ray.errors import JobError
from rlhf_ray.report import following, step_file
from rlhf_ray.report.server import build_app
from rlhf_ray.util import redaction

from .runs import STEPS, metrics_of, rows_of, samples_of, write_explored_run, write_metrics, write_step


@pytest.fixture
def run(tmp_path):
    return write_explored_run(tmp_path)


def connect(run):
    return TestClient(build_app(run), base_url="http://127.0.0.1:8320")


def ask(client, route, **parameters):
    response = client.get(f"/api/{route}", params=parameters)
    assert response.status_code == 200, response.text
    return response.json()


def test_a_step_is_read_in_batches_as_it_was_written(run, monkeypatch):
    monkeypatch.setattr(step_file, "BATCH_SAMPLES", 3)
    client = connect(run)
    wanted = samples_of(7)
    lines = [each["values"] for each in ask(client, "table", kind="samples", step=7)["samples"]]
    assert [line["tokens"] for line in lines] == [len(each["response_ids"]) for each in wanted]
    assert [line.get("reward") for line in lines] == [None, *(each["reward"] for each in wanted[1:])]
    assert lines[0]["prompt"] == "What is 5 times 5?"
    for row in rows_of(7):
        group = ask(client, "group", kind="samples", step=7, key=row)
        assert [(each["texts"]["prompt"], each["texts"]["response"]) for each in group] == [
            (each["prompt"], each["response"]) for each in wanted if each["row"] == row
        ]


def test_a_step_with_too_many_tokens_to_count_has_characters(run, monkeypatch):
    monkeypatch.setattr(step_file, "MAX_COUNTED_TOKENS", 100)
    table = ask(connect(run), "table", kind="samples", step=7)
    assert "tokens" not in table["columns"]
    assert table["samples"][-1]["values"]["characters"] == len(samples_of(7)[-1]["response"])


@pytest.mark.parametrize("index_bytes", [0, 2**20])
def test_a_prompt_is_followed_in_slices_past_a_damaged_file(run, monkeypatch, index_bytes):
    monkeypatch.setattr(following, "SLICE_SECONDS", 0)
    monkeypatch.setattr(following, "MAX_INDEX_BYTES", index_bytes)
    client = connect(run)

    def follow():
        answers = [{"next": 0, "visits": []}]
        while answers[-1]["next"] is not None:
            answers.append(ask(client, "visits", kind="samples", key=6, first=answers[-1]["next"]))
        assert len(answers) > 2
        return [visit["step"] for answer in answers for visit in answer["visits"]]

    wanted = {step for step in range(1, STEPS + 1) if 6 in rows_of(step)}
    assert follow() == sorted(wanted)
    (run / "samples/step-000004.parquet").write_text("{")
    (run / "samples/step-000002.parquet").unlink()
    write_step(run, 2, samples_of(1))
    assert follow() == sorted(wanted - {4} | {2})


def test_curves_follow_a_live_run_through_a_half_line_and_a_resume(run):
    client = connect(run)

    def rewards():
        ask(client, "overview")
        line = ask(client, "chart", name="reward", first=0, last=100)[0]
        return dict(zip(line["steps"], line["values"], strict=True))

    before = rewards()
    for text, added in [('{"step": 41, "rew', {}), ('ard": 7}\n', {41: 7})]:
        with (run / "metrics.jsonl").open("a") as file:
            file.write(text)
        assert rewards() == before | added
    write_metrics(run, [metrics_of(1), {"step": 2, "reward": 9, "padding": "x" * 100_000}])
    assert rewards() == {1: 1.01, 2: 9}


def test_zooming_into_a_long_curve_gives_every_step(tmp_path):
    write_metrics(tmp_path, [{"step": step, "loss": step % 7} for step in range(10_000)])
    (line,) = ask(connect(tmp_path), "chart", name="loss", first=5000, last=5100)
    assert line["steps"] == list(range(4999, 5102))
    assert line["values"] == [step % 7 for step in line["steps"]]


def test_no_answer_and_no_search_gives_a_secret_away(tmp_path, monkeypatch):
    monkeypatch.setattr(redaction, "_stand_ins", {})
    secret = "sk-PLANTED-123456"
    job = {"algorithm": {"name": "grpo"}, "models": {}, "rewards": [{"kwargs": {"api_key": secret}}]}
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    messages = json.dumps([{"role": "assistant", "content": secret}])
    sample = {"row": 0, "prompt": secret, "response": "x" * 110 + secret, "messages": messages}
    write_step(tmp_path, 1, [sample | {"tool_error_texts": [secret]}])
    client = connect(tmp_path)
    for route in ("/", "/api/table?kind=samples&step=1", "/api/group?kind=samples&step=1&key=0"):
        assert "PLANT" not in client.get(route).text and "***" in client.get(route).text
    assert ask(client, "search", kind="samples", step=1, text="planted") == []


@pytest.mark.parametrize(
    ("route", "status", "cause"),
    [
        ("table?kind=checkpoints&step=1", 400, "`kind` must be samples or eval"),
        ("table?kind=samples", 400, "`step` is missing"),
        ("table?kind=samples&step=nan", 400, "`step` must be a number"),
        ("table?kind=samples&step=99", 404, "has no step 99"),
        ("table?kind=samples&step=4", 422, "step-000004.parquet cannot be read"),
        ("visits?kind=samples&key=math&first=0", 400, "`key` must be a row's number"),
        ("chart?name=rewrad&first=0&last=1", 404, "no metric 'rewrad'"),
        ("chart?name=reward&first=9&last=1", 400, "must not be after"),
    ],
)
def test_a_bad_request_is_told_its_cause(run, route, status, cause):
    (run / "samples/step-000004.parquet").write_text("{")
    response = connect(run).get(f"/api/{route}")
    assert (response.status_code, cause in response.text) == (status, True), response.text


def test_only_this_machines_names_are_answered(run):
    client = connect(run)
    assert client.get("/api/overview", headers={"Host": "other.example:8320"}).status_code == 400
    policy = client.get("/", headers={"Host": "localhost:9000"}).headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy


def test_the_command_refuses_what_it_cannot_serve(run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for runs, options, cause in [
            ([run, run], {"serve": True}, "takes one run"),
            ([run], {"serve": True, "out": run / "a.html"}, "takes no --out"),
            ([run], {"port": 1}, "Add --serve"),
            ([run / "samples"], {"serve": True}, "is not a run"),
            ([run], {"serve": True, "port": taken.getsockname()[1]}, "Choose another with --port"),
        ]:
            with pytest.raises(JobError, match=cause):
                report(runs, **options)
