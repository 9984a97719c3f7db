"""The report, read back as a browser would parse it."""

import json
import subprocess
import sys
from html.parser import HTMLParser

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from planner.geometry.layout import Placement
from planner.hardware.cluster import Cluster
from planner.plan import Plan, TimelineSpan
from rlhf_ray.errors import JobError
from rlhf_ray.report import curves, timing, write_report

MARKUP = '</mark><script>alert(1)</script><img src="x">'


class Page(HTMLParser):
    def __init__(self, run):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(write_report(run).read_text(encoding="utf-8"))
        self.text = " ".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts += filter(None, [text.strip()])

    @property
    def charts(self):
        labels = [attributes.get("aria-label", "") for _, attributes in self.tags]
        return [label.removesuffix(" by step") for label in labels if label.endswith(" by step")]


def write_metrics(run, lines):
    (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def event(name, step, device, start, seconds):
    where = {"pid": int(device is None), "tid": device or 0}
    return {"ph": "X", "name": name, **where, "ts": start * 1e6, "dur": seconds * 1e6, "args": {"step": step}}


@pytest.fixture
def run(tmp_path):
    """Four steps, of which the first ran under an earlier plan."""
    (tmp_path / "run.json").write_text("{}")
    (tmp_path / "job.yaml").write_text("algorithm: {name: grpo}\nmodels: {actor: {path: <b>m}}\nsteps: 10\n")
    lines = [
        {
            "step": step,
            "step_seconds": seconds,
            "predicted_step_seconds": predicted,
            "reward": reward,
            "lr": 0.1,
        }
        for step, seconds, predicted, reward in [
            (1, 90, 7, 0.25),
            (2, 3, 2, None),
            (3, 4, 2, 0.5),
            (4, 8, 2, 0.75),
        ]
    ]
    write_metrics(tmp_path, [{"step": 0, "eval_reward": 0.125}, *lines[:3], lines[3] | {MARKUP: 1}])
    timeline = (TimelineSpan("actor_gen", (0, 1), 0.0, 2.0),)
    calls = {"actor_gen": Placement(range(1))}
    Plan(calls, Cluster(1, 2), 2.0, call_seconds={"actor_gen": 2.0}, timeline=timeline).save(
        tmp_path / "plan.json"
    )
    events = [
        event("actor_gen", line["step"], device, 100 * line["step"], line["step_seconds"] - device)
        for line in lines
        for device in (0, 1)
    ]
    (tmp_path / "trace.json").write_text(json.dumps({"traceEvents": [{"ph": "M", "pid": 0}, *events]}))
    (tmp_path / "samples").mkdir()
    for step in range(1, 5):
        rewards = [3.0, None, 5.0, 1.0, 2.0, 4.0]
        columns = {"step": [step] * 6, "row": range(6), "prompt": [MARKUP] * 6, "reward": rewards}
        responses = [f"said-{step}-{reward}" for reward in rewards]
        pq.write_table(
            pa.table(columns | {"response": responses}), tmp_path / f"samples/step-{step:06}.parquet"
        )
    return tmp_path


def test_the_page_shows_figures_samples_and_both_timelines(run):
    page = Page(run)
    assert "steps 4 of 10" in page.text
    assert "reward 0.75 from 0.25 at step 1" in page.text
    assert "mean step 6.00 s predicted 2.00 s" in page.text
    assert page.charts == ["reward", "step_seconds"] and "lr = 0.1" in page.text
    said = [text for text in page.texts if text.startswith("said")]
    assert said == [f"said-{step}-{reward}" for step in (1, 4) for reward in (5.0, 4.0, 2.0, 1.0)]
    assert "step 3, the median of the last 3" in page.text
    bars = [(at["x"], float(at["width"])) for tag, at in page.tags if tag == "rect"]
    assert len({x for x, _ in bars}) == 1
    assert [width / bars[0][1] for _, width in bars] == pytest.approx([1, 2, 1.5], rel=0.01)
    assert "2.00 s 4.00 s 2.00x" in page.text


def test_text_is_escaped_and_nothing_is_fetched(run):
    page = Page(run)
    assert MARKUP in page.texts and "<b>m" in page.text
    assert not {"script", "img", "link"} & {tag for tag, _ in page.tags}
    assert not any({"src", "href"} & attributes.keys() for _, attributes in page.tags)


def test_a_crashed_run_shows_what_is_whole(run):
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "rew')
    for name in ("plan.json", "trace.json", "job.yaml", "samples/step-000004.parquet"):
        (run / name).write_text("{")
    page = Page(run)
    assert "steps 4 " in page.text and "said-3-5.0" in page.texts and "reward" in page.charts
    assert page.text.count("cannot be read") == 3


def test_a_run_that_has_just_started(tmp_path):
    with pytest.raises(JobError, match="is not a run"):
        write_report(tmp_path)
    (tmp_path / "run.json").write_text("{}")
    assert "none has ended" in Page(tmp_path).text
    write_metrics(tmp_path, [{"step": 0, "eval_loss": 2.0}])
    assert Page(tmp_path).charts == ["loss"]


def test_a_long_supervised_run_stays_small_and_keeps_its_spike(tmp_path):
    lines = [{"step": step, "loss": 50.0 if step == 4321 else 1 / step} for step in range(1, 10_001)]
    write_metrics(tmp_path, [{"step": 0, "eval_accuracy": 0.5}, *lines])
    page = Page(tmp_path)
    assert page.charts == ["loss", "accuracy"] and "Samples" not in page.texts
    assert (tmp_path / "report.html").stat().st_size < 30_000
    (band,) = [at["points"] for tag, at in page.tags if tag == "polygon"]
    x, y = min((tuple(map(float, point.split(","))) for point in band.split()), key=lambda point: point[1])
    assert (x - curves.LEFT) / (curves.RIGHT - curves.LEFT) == pytest.approx(0.4321, abs=0.005)
    assert y < curves.TOP + 10


def test_many_devices_share_a_bar():
    spans = [
        TimelineSpan("actor_gen", (device,), 10 + device / 100, 12 + device / 10) for device in range(16)
    ]
    assert timing.timeline(spans) == [TimelineSpan("actor_gen", tuple(range(16)), 0, 3.5)]


def test_the_commands_import_nothing_heavy():
    code = "import sys, rlhf_ray.cli.app; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "ray", "transformers", "pyarrow", "jinja2"} & set(loaded.split())
