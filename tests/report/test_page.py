"""What a written page holds. test_browser.py tests what it does."""

import json
import random
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from planner.plan import TimelineSpan
from rlhf_ray.errors import JobError
from rlhf_ray.report import excerpt, timing, write_report

from .runs import embedded, write_metrics, write_step, write_timed_run

RELEASED_RUNS = sorted((Path(__file__).parents[1] / "fixtures").glob("version_*/run"))


class Page(HTMLParser):
    def __init__(self, run):
        super().__init__()
        self.tags = []
        self.texts = []
        path = write_report(run)
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join(self.texts)
        self.data = embedded(path)
        self.tiles = [" ".join(tile) for tile in self.data["overview"]["tiles"]]

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        if self.lasttag not in ("script", "style") and text.strip():
            self.texts.append(text.strip())


@pytest.fixture
def run(tmp_path):
    return write_timed_run(tmp_path)


def test_the_page_has_figures_and_both_timelines(run):
    page = Page(run)
    assert page.tiles[0].startswith("steps 4 of 10")
    assert "reward 0.75 from 0.25 at step 1" in page.tiles
    assert "mean step after step 2 6.00 s predicted 2.00 s" in page.tiles
    assert page.data["overview"]["unchanged"] == {"lr": 0.1}
    assert "<b>m" in page.text and "step 3, the median of the last 3" in page.text
    bars = [(at["x"], float(at["width"])) for tag, at in page.tags if tag == "rect"]
    assert len({x for x, _ in bars}) == 1
    assert [width / bars[0][1] for _, width in bars] == pytest.approx([1, 2, 1.5], rel=0.01)
    assert "2.00 s 4.00 s 2.00x" in page.text


@pytest.mark.parametrize(
    ("predictions", "tile"),
    [
        ([2], "mean step 1.00 s"),
        ([2, 2, 2], "mean step after step 1 2.50 s"),
        ([2, 2, 7, 2], "mean step after step 1, under this plan 3.00 s"),
    ],
)
def test_the_mean_step_says_which_steps_it_leaves_out(run, predictions, tile):
    lines = []
    for step, predicted in enumerate(predictions, 1):
        lines.append({"step": step, "step_seconds": step, "predicted_step_seconds": predicted})
    write_metrics(run, lines)
    assert Page(run).tiles[-1] == f"{tile} predicted 2.00 s"


def test_a_crashed_run_shows_what_is_whole(run):
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "rew')
    for name in ("plan.json", "trace.json", "job.yaml", "samples/step-000004.parquet"):
        (run / name).write_text("{")
    page = Page(run)
    assert page.tiles[0].startswith("steps 4 ") and "reward" in page.data["charts"]
    assert list(page.data["tables"]["samples"]) == ["1", "2", "3"]
    assert page.text.count("cannot be read") == 3


def test_a_run_that_has_just_started(tmp_path):
    with pytest.raises(JobError, match="is not a run"):
        write_report(tmp_path)
    (tmp_path / "run.json").write_text("{}")
    assert Page(tmp_path).tiles == ["steps 0 none has ended"]
    write_metrics(tmp_path, [{"step": 0, "eval_loss": 2.0}])
    assert list(Page(tmp_path).data["charts"]) == ["loss"]


@pytest.mark.parametrize("run", RELEASED_RUNS, ids=lambda run: run.parent.name)
def test_a_released_run_is_held_whole(run, tmp_path):
    tables = Page(Path(shutil.copytree(run, tmp_path / "run"))).data["tables"]["samples"]
    files = sorted(run.glob("samples/*.parquet"))
    assert len(tables) == len(files) > 0
    for table, file in zip(tables.values(), files, strict=True):
        held = [(table["shared"][each["prompt"]], each["texts"]["response"]) for each in table["samples"]]
        assert held == [(each["prompt"], each["response"]) for each in pq.read_table(file).to_pylist()]


def test_a_long_curve_keeps_its_spike(tmp_path):
    write_metrics(
        tmp_path, [{"step": step, "loss": 50.0 if step == 4321 else 1} for step in range(1, 10_001)]
    )
    (line,) = Page(tmp_path).data["charts"]["loss"]
    place = line["highs"].index(50)
    assert (len(line["steps"]), line["merged"], line["steps"][place]) == (2000, 5, 4323)
    assert (line["lows"][place], line["values"][place]) == (1, (50 + 4) / 5)


def test_a_large_run_is_held_in_whole_groups_from_all_over_it(tmp_path):
    """Markup takes six bytes a character in the page, and so tries the budget hardest."""
    draws = random.Random(0)
    names = [f"metric_{number}" for number in range(150)]
    write_metrics(
        tmp_path, [{"step": step} | {name: draws.gauss() for name in names} for step in range(2001)]
    )
    samples = [
        {"row": index // 4, "prompt": f"{index // 4}?", "response": "<é" * 500, "reward": 0.0}
        for index in range(240)
    ]
    samples[101]["reward"] = 1.0
    samples[150] |= {"reward": -1.0, "response": "start" + "x" * 100_000 + "end"}
    for kind in ("samples", "eval"):
        write_step(tmp_path, 0, samples, kind)
        for step in range(1, 2001):
            (tmp_path / f"{kind}/step-{step:06}.parquet").hardlink_to(tmp_path / kind / "step-000000.parquet")

    path = write_report(tmp_path)
    assert 5e6 < path.stat().st_size < 10e6
    tables = embedded(path)["tables"]
    assert list(map(int, tables["samples"])) == list(range(0, 2001, 250))
    for table in tables["samples"].values():
        held = {sample["index"]: sample for sample in table["samples"]}
        assert table["total"] == 240 > len(held)
        assert (
            held.keys() == {4 * (index // 4) + number for index in held for number in range(4)} > {101, 150}
        )
        assert all(table["shared"][each["prompt"]] == f"{index // 4}?" for index, each in held.items())
        long = held[150]["texts"]["response"]
        assert long.startswith("start") and long.endswith("end") and "92,008 characters are left out" in long


def test_a_group_that_is_too_large_is_held_in_part(tmp_path, monkeypatch):
    monkeypatch.setitem(excerpt.BUDGET_BYTES, "samples", 50_000)
    messages = [{"role": ("assistant", "tool")[turn % 2], "content": f"{turn}" * 999} for turn in range(999)]
    write_step(tmp_path, 1, [{"row": 0, "prompt": "go", "messages": json.dumps(messages)}] * 8)
    tables = excerpt.read_excerpt(tmp_path, "samples")
    assert len(excerpt.dump_json(tables).encode()) <= 50_000
    turns = tables[1]["samples"][0]["turns"]
    assert (turns[0]["text"][:3], turns[-1]["text"][-3:]) == ("000", "998")
    assert turns[len(turns) // 2]["text"] == f"{999 - (len(turns) - 1)} more messages"


def test_many_devices_share_a_bar():
    spans = [
        TimelineSpan("actor_gen", (device,), 10 + device / 100, 12 + device / 10) for device in range(16)
    ]
    assert timing.timeline(spans) == [TimelineSpan("actor_gen", tuple(range(16)), 0, 3.5)]


def test_the_commands_import_nothing_heavy():
    code = "import sys, rlhf_ray.cli.app; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "ray", "transformers", "pyarrow", "jinja2"} & set(loaded.split())
