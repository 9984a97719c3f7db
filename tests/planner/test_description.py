"""What is said of a plan, in the terminal and on its page."""

import re
from collections import Counter
from dataclasses import replace
from html import unescape

import pytest

from jobs.benchmarks.flows import fixed_work, ppo
from planner.explain.options import PlanOption
from planner.explain.page import plan_page
from planner.explain.terminal import explain
from planner.geometry.layout import Layout, Placement
from planner.hardware.cluster import Cluster
from planner.search.planning import estimate

from ..report.test_browser import browser, tab  # noqa: F401
from .jobs import LLAMA_8B, LLAMA_70B
from .test_plan import text

FLOW = ppo(LLAMA_70B, LLAMA_8B, fixed_work(512, 1024, 1024))
GENERATE = FLOW.call("actor_gen")
FP8 = FLOW.with_call(replace(GENERATE, engine="vllm", fp8_cache=True))
PARTIAL = FLOW.with_call(replace(GENERATE, work=replace(GENERATE.work, slices=2)))
OPTIONS = [
    PlanOption(["generation: {kv_cache_dtype: fp8}"], 6930.0, FP8, vllm_seconds=7200.0),
    PlanOption(["generation: {partial_rollouts: true}", "algorithm: {max_staleness: 1}"], 5550.0, PARTIAL),
    PlanOption(["generation: {drafter: <an EAGLE head>}"], 2772.0, FLOW, vllm_seconds=7200.0),
]


@pytest.fixture(scope="module")
def plan():
    placements = {call.name: Placement(range(96, 128), Layout(8, 4), zero=1) for call in FLOW.placed}
    placements["actor_gen"] = Placement(range(128), Layout(16, 8))
    placements["actor_train"] = Placement(range(96), Layout(3, 8, 4), zero=1, recompute=True)
    return replace(
        estimate(FLOW, Cluster(16, 8, "h100"), placements),
        step_seconds=5544.9,
        lower_bound_seconds=5540.0,
        colocated_step_seconds=11089.8,
        symmetric_step_seconds=2772.45,
    )


def terminal_text(plan):
    """Without its drawing and the tables' rules."""
    shown = text(explain(plan, FLOW, 100, OPTIONS), width=400)
    return re.sub(r"^Devices +0 s.*?· idle$|─+|`", "", shown, flags=re.M | re.S)


def test_the_page_and_the_terminal_have_the_same_words_and_sentences(plan):
    page = plan_page(plan, FLOW, 100, OPTIONS)
    page = re.sub(r"<(head|figure|svg)\b.*?</\1>|</?code>", "", page, flags=re.S)
    on_page = unescape(re.sub(r"<[^>]*>", "\n", page))
    in_terminal = terminal_text(plan)
    assert Counter(on_page.split()) == Counter(in_terminal.split())
    sentences = re.findall(r"^.+\.$", in_terminal, re.M)
    assert len(sentences) > 15 and re.findall(r"^.+\.$", on_page, re.M) == sentences


def test_times_are_in_hours_and_minutes_and_comparisons_say_what_is_faster(plan):
    lines = terminal_text(plan).splitlines()
    assert lines[:2] == [
        "A step takes 1 h 32 min on 128 x h100 in 16 nodes.",
        "The run of 100 steps takes 154 h.",
    ]
    said = " ".join(lines)
    assert "is 2.00 times as fast as the colocated plan (3 h 5 min)" in said
    assert "takes 2.00 times as long as the symmetric plan (46 min 12 s)" in said
    assert "No plan that the planner can choose is noticeably faster." in lines
    assert not re.search(r"\d{3}(\.\d)? s\b", said)


def test_an_option_that_does_not_help_stands_apart_with_its_reasons(plan):
    said = terminal_text(plan).partition("Options that would shorten the step")[2]
    faster, others = said.split("Options that would not shorten the step")
    assert re.search(r"EAGLE head>} +46 min 12 s +50% shorter", faster)
    assert faster.count("generation:") == 1 and "Why" not in said
    assert "generation: {kv_cache_dtype: fp8} makes it 25% longer, at 1 h 56 min (1" in others
    assert "(1) It needs vLLM, on which a step takes 2 h even without the option." in others
    (mark,) = re.findall(r"with algorithm: {max_staleness: 1} makes no difference (\(\d\))", others)
    assert f"{mark} A sample that goes on into a later step is prefilled again" in others
    assert "would shorten" not in text(explain(plan, FLOW, 100, OPTIONS[:2]), width=400)
    assert "would not shorten" not in text(explain(plan, FLOW, 100, OPTIONS[2:]), width=400)


@pytest.mark.slow
def test_a_browser_shows_all_of_the_page_within_its_width(plan, tab, tmp_path):  # noqa: F811
    file = tmp_path / "plan.html"
    file.write_text(plan_page(plan, FLOW, 100, OPTIONS), encoding="utf-8")
    urls = []
    tab.on("request", lambda request: urls.append(request.url))
    tab.goto(file.as_uri())
    assert urls == [file.as_uri()]
    shown = tab.inner_text("main")
    assert all(sentence in shown for sentence in re.findall(r"^.+\.$", terminal_text(plan), re.M))
    assert tab.get_by_role("cell", name="generation: {drafter: <an EAGLE head>}").is_visible()
    for element in tab.locator("svg, table, li").all():
        box = element.bounding_box()
        assert box["height"] > 10 and 0 <= box["x"] < box["x"] + box["width"] <= 1200
