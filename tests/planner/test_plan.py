import json
from dataclasses import replace
from html.parser import HTMLParser
from io import StringIO
from itertools import pairwise

import pytest
from rich.console import Console

from jobs.benchmarks.flows import fixed_work, ppo
from planner.errors import PlanError
from planner.explain.page import plan_page
from planner.explain.terminal import explain, explain_sweep
from planner.geometry.layout import Layout, Placement
from planner.hardware.cluster import Cluster
from planner.plan import Plan
from planner.search.planning import estimate, make_plan

from .jobs import HOST, LLAMA_8B, LLAMA_70B, TINY_PPO


@pytest.fixture(scope="module")
def plan():
    pins = {"actor_gen": {"devices": 0}, "actor_train": {"devices": "0-1", "tp": 2}}
    return make_plan(TINY_PPO, Cluster(1, 2, HOST), pins)


def text(renderable, width=100):
    console = Console(file=StringIO(), width=width)
    console.print(renderable)
    return console.file.getvalue()


def test_the_file_has_the_public_keys_and_round_trips(plan, tmp_path):
    plan.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json") == plan
    stored = json.loads((tmp_path / "plan.json").read_text())
    assert {"version", "step_seconds", "symmetric_step_seconds", "lower_bound_seconds"} < set(stored)
    assert len(stored["peak_memory_gib"]) == 2
    call = stored["calls"]["actor_train"]
    assert (call["devices"], call["dp"], call["tp"], call["pp"]) == ([0, 1], 1, 2, 1)
    assert {"zero", "micro_batch_tokens", "recompute", "sequence_parallel", "offload", "seconds"} < set(call)
    assert set(stored["transfers"][0]) == {"model", "from", "to", "bytes", "seconds"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot be read"),
        ('{"version": 1, "ca', "damaged"),
        ("[1]", "damaged"),
        ('{"version": 1}', "lacks 'calls'"),
        ('{"version": 1, "calls": {}}', "places no call"),
        ('{"version": 2, "calls": {}}', "version 2.*Upgrade"),
        ('{"version": 1, "calls": {"a": {"devices": [0, 1]}}}', "degrees must multiply"),
    ],
)
def test_a_bad_file_is_explained(content, message, tmp_path):
    if content:
        (tmp_path / "plan.json").write_text(content)
    with pytest.raises(PlanError, match=message):
        Plan.load(tmp_path / "plan.json")


def test_the_timeline_keeps_dependencies_and_gives_a_device_one_task_at_a_time(plan):
    spans = {span.name: span for span in plan.timeline}
    for source, target in TINY_PPO.graph.edges:
        assert spans[source].end <= spans[target].start + 1e-9
    for device in range(2):
        own = [span for span in plan.timeline if device in span.devices]
        assert all(a.end <= b.start + 1e-9 for a, b in pairwise(own))


@pytest.mark.parametrize("width", [80, 100])
def test_the_explanation_stays_short_and_whole_on_128_devices(width):
    flow = ppo(LLAMA_70B, LLAMA_8B, fixed_work(512, 1024, 1024))
    options = {"zero": 1, "recompute": True, "sequence_parallel": True, "offload": True}
    placements = {call.name: Placement(range(96, 128), Layout(8, 4), **options) for call in flow.placed}
    placements["actor_gen"] = Placement(range(128), Layout(16, 8))
    placements["actor_train"] = Placement(range(96), Layout(3, 8, 4), **options)
    shown = text(explain(estimate(flow, Cluster(16, 8, "h100"), placements), flow), width)
    assert [len(line) for line in shown.splitlines() if line.startswith("0-95")] == [width]
    assert "…" not in shown and len(shown.splitlines()) < 90
    for part in (
        "0-95",
        "96-127",
        "dp3 tp8 pp4",
        "The critical path is",
        "Its longest task is",
        "of its 79.2 GiB",
        "Transfer",
    ):
        assert part in shown


def test_a_sweep_gives_device_hours(plan):
    rows = [(Cluster(1, 1, HOST), None), (plan.cluster, replace(plan, step_seconds=36.0))]
    lines = text(explain_sweep(rows, steps=1000), 80).splitlines()
    assert "nothing fits" in lines[-2]
    assert lines[-1].split()[-6:] == ["36", "s", "10", "h", "20.0", "cheapest"]


def test_the_page_is_self_contained_and_escapes_names():
    name = "<script>alert(1)</script>"
    flow = replace(TINY_PPO, calls=(replace(TINY_PPO.calls[0], name=name), *TINY_PPO.calls[1:]))
    tags, words = [], []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = words.append
    parser.feed(plan_page(make_plan(flow, Cluster(1, 2, HOST)), flow))
    assert [tag for tag, _ in tags].count("svg") == 2
    assert not [tag for tag, given in tags if tag == "script" or {"src", "href"} & set(given)]
    assert name in words
