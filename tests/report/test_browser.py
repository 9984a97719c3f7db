"""The written and the served page, used in Chromium as a reader would."""

import json
import re
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from rlhf_ray.report import excerpt, write_report

from ..machine import wait_for
from . import runs
from .runs import MARKUP, STEPS, SYSTEM, rows_of, samples_of

pytestmark = pytest.mark.slow

WAIT_MILLISECONDS = 60_000
expect.set_options(timeout=WAIT_MILLISECONDS)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    if not chromium:
        pytest.skip("chromium is not on PATH")
    no_outside_hosts = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=no_outside_hosts)


@contextmanager
def serving(run):
    """The command's process and its address."""
    command = [sys.executable, "-m", "rlhf_ray", "report", run, "--serve", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server, server.stdout.readline().split()[-1]
        finally:
            server.kill()


@pytest.fixture(scope="module", params=["written", "served"])
def address(request, tmp_path_factory):
    run = runs.write_explored_run(tmp_path_factory.mktemp("run"))
    if request.param == "written":
        yield write_report(run).as_uri()
    else:
        with serving(run) as (_, address):
            yield address


@pytest.fixture
def tab(browser):
    page = browser.new_page(viewport={"width": 1200, "height": 900})
    page.set_default_timeout(WAIT_MILLISECONDS)
    yield page
    page.close()


@pytest.fixture
def page(tab, address):
    """No test may see an error of a script or of the content policy, or a request to anywhere else."""
    faults = []
    urls = []
    tab.on("pageerror", lambda error: faults.append(error))
    tab.on("console", lambda message: faults.append(message.text))
    tab.on("request", lambda request: urls.append(request.url))
    tab.goto(address)
    expect(tab.locator("#group h3")).to_contain_text(f"at step {STEPS}")
    yield tab
    assert faults == []
    assert [url for url in urls if not url.startswith((address, "data:"))] == []


def chart(page, name):
    return page.get_by_role("figure", name=f"{name} by step", exact=True)


def point_at(page, name, share):
    """Moves the pointer that far along a chart."""
    measure = "figure => figure.querySelector('.u-over')?.getBoundingClientRect().toJSON()"
    box = wait_for(lambda: chart(page, name).evaluate(measure), seconds=60)
    page.mouse.move(box["x"] + share * box["width"], box["y"] + 50, steps=2)


def expect_readout(page, name, share, text):
    """A chart that is drawn again forgets the pointer, so it is moved until the text is there."""

    def reads():
        point_at(page, name, share)
        return text in " ".join(chart(page, name).locator(".readout span").all_inner_texts())

    wait_for(reads, chart(page, name).inner_text, seconds=60)


def expect_said(page, samples):
    """The table's page has these samples, in this order."""
    names = [re.compile(f"^{sample['response'].split()[0]} ") for sample in samples]
    expect(page.locator("#sample-table tbody td:nth-child(3)")).to_have_text(names)


def add_filter(page, column, test, value=None):
    page.select_option("#filter-column", column)
    page.select_option("#filter-test", test)
    if value:
        page.fill("#filter-value", value)
    page.click("#add-filter")


def test_charts_read_out_smooth_zoom_and_choose_a_step(page):
    expect(page.locator(".flag")).to_contain_text("Entropy has collapsed. It fell from 2 at step 1 to 0.01")
    expect(page.locator("#chart-sections > .charts b")).to_have_text(["reward", "entropy", "turns"])
    expect(page.locator("#events")).to_contain_text("A restart after step 10")
    expect(page.locator("#unchanged")).to_have_text("Unchanged: kl = 0.")
    expect_readout(page, "reward", 3 / STEPS, "step 3 1.03 eval 0.5 at 0")
    expect(chart(page, "turns").locator(".readout")).to_contain_text("1.3")

    page.fill("#smoothing", "0.5")
    smoothed = (1.01 / 4 + 0.02 / 2 + 1.03) / 1.75
    expect_readout(page, "reward", 3 / STEPS, f"1.03 (smoothed {smoothed:.4g})")

    point_at(page, "reward", 10.5 / STEPS)
    page.mouse.down()
    point_at(page, "reward", 19.5 / STEPS)
    page.mouse.up()
    expect_readout(page, "turns", 0.2, "step 12 2.2")
    expect(page.locator("#step")).to_have_value(str(STEPS))
    page.mouse.down()
    page.mouse.up()
    expect_said(page, samples_of(12)[:16])
    page.get_by_role("button", name="Steps 10 to 20: show all").click()
    expect_readout(page, "turns", 0.2, "step 8 1.8")

    page.fill("#chart-search", "GRAD")
    expect(page.locator("#chart-sections b")).to_have_text(["grad_norm"])
    expect_readout(page, "grad_norm", 0.5, "step 20 1")


def test_samples_of_any_step_are_sorted_filtered_and_searched(page):
    page.fill("#step", "7")
    page.press("#step", "Enter")
    samples = samples_of(7)
    expect_said(page, samples[:16])
    ranked = sorted(samples[1:], key=lambda sample: sample["reward"])
    heading = page.locator("#sample-table").get_by_role("button", name="reward", exact=True)
    heading.click()
    expect_said(page, ranked[::-1][:16])
    heading.click()
    page.click("#next-page")
    expect_said(page, [*ranked[16:], samples[0]])

    add_filter(page, "own_column", "≥", "16")
    expect_said(page, [sample for sample in ranked if sample["own_column"] >= 16])
    add_filter(page, "cut_by", "is missing")
    expect_said(page, [sample for sample in ranked if sample["own_column"] >= 16 and not sample["cut_by"]])
    page.get_by_role("button", name="cut_by is missing").click()
    page.fill("#sample-search", "nEEDLE")
    expect_said(page, samples[-1:])
    page.click("#next-step")
    expect_said(page, samples_of(8)[-1:])
    add_filter(page, "response", "lacks", "needle")
    expect(page.locator("#table-status")).to_have_text("No sample matches.")
    expect(page.locator(".labels-remark")).to_have_count(0)


def test_a_group_stands_side_by_side_and_its_prompt_is_followed(page):
    page.get_by_role("cell", name=f"said-{STEPS}-6-1").click()
    expect(page.locator("#group h3")).to_have_text(f"Prompt 6 at step {STEPS}")
    page.reload()
    expect(page.locator("#group mark")).to_contain_text(
        [f"said-{STEPS}-6-{number}" for number in (3, 2, 1, 0)]
    )
    assert page.locator("#group .prompt .prose").text_content() == f"{SYSTEM}What is 6 times 6?"
    assert len({card.bounding_box()["y"] for card in page.locator("#group .card").all()}) == 1
    assert page.evaluate("() => document.documentElement.scrollWidth") <= 1200

    page.get_by_role("button", name="Follow through the run").click()
    visits = [step for step in range(1, STEPS + 1) if 6 in rows_of(step)]
    labels = [f"Step {step}: mean reward {100 * step + 16:,}" for step in visits]
    expect(page.get_by_label("Later step").locator("option")).to_have_text(labels)
    best = page.locator(".visits .card:first-child mark")
    expect(best).to_contain_text(["said-1-6-3", f"said-{STEPS}-6-3"])
    page.get_by_label("Later step").select_option("10")
    expect(best).to_contain_text(["said-1-6-3", "said-10-6-3"])


def test_episodes_show_turns_and_images_and_their_text_stays_text(page):
    page.select_option("#kind", "eval")
    expect(page.locator("#group h3")).to_have_text("Prompt seeing/0 at step 0")
    expect(page.locator("#group .card")).to_have_count(2)
    response = page.locator("#group .response").first
    expect(response.locator("b")).to_have_text(["assistant", "tool", "assistant", "assistant"])
    expect(page.locator("#group .labels-remark")).to_contain_text("not text that the model saw or wrote")
    expect(response.locator("mark")).to_have_text([MARKUP + '\n{"name": "zoom"}', "a sun"])
    expect(page.locator("#group .shared")).to_contain_text(f"tool_error_texts no such tool {MARKUP}")
    widths = "images => Promise.all(images.map(image => image.decode().then(() => image.naturalWidth)))"
    assert page.locator("#group .prompt img").evaluate_all(widths) == [10]
    assert page.locator("#group .card img").evaluate_all(widths) == [20, 30]

    page.fill("#sample-search", "closer </script>")
    add_filter(page, "reward", "=", "0.5")
    expect(page.locator("#sample-table tbody tr")).to_have_count(1)
    page.locator("#sample-table tbody tr").click()
    expect(page.locator("#group h3")).to_have_text(f"Prompt {MARKUP}/0 at step 0")
    page.get_by_text("Other curves").click()
    expect(chart(page, MARKUP).locator("canvas")).to_be_visible()
    assert page.evaluate("() => window.ran") is None and page.locator("img[src=x]").count() == 0


def test_a_written_page_says_what_it_holds(tab, tmp_path, monkeypatch):
    monkeypatch.setitem(excerpt.BUDGET_BYTES, "samples", 30_000)
    monkeypatch.setitem(excerpt.LEAST_STEPS, "samples", 3)
    tab.goto(write_report(runs.write_explored_run(tmp_path)).as_uri() + "#step=25")
    expect(tab.locator("#held-steps")).to_contain_text("This page holds 3 of 40 steps: 1, 20, 40.")
    expect(tab.locator("#step")).to_have_value("20")
    held = tab.locator("#sample-table tbody tr").count()
    expect(tab.locator("#table-status")).to_contain_text(f"This page holds {held} of the step's 20 samples.")


def test_a_constant_curve_lies_in_the_middle_of_a_small_range(tab, tmp_path):
    (tmp_path / "run.json").write_text("{}")
    runs.write_metrics(tmp_path, [{"step": step, "reward": 0} for step in (1, 2, 3)])
    record_labels = """
        window.labels = [];
        CanvasRenderingContext2D.prototype.fillText = (text) => labels.push(text);
    """
    tab.add_init_script(record_labels)
    tab.goto(write_report(tmp_path).as_uri())
    labels = wait_for(lambda: tab.evaluate("() => labels"), seconds=60)
    assert {"-0.1", "0.1"} <= set(labels) and "100" not in labels
    assert tab.evaluate("() => chooseValueRange(-50, -50)") == [-55, -45]
    assert tab.evaluate("() => chooseValueRange(0.3, 0.1 + 0.2)") == pytest.approx([0.27, 0.33])


def test_a_wide_table_shows_why_samples_ended_and_names_an_absent_column(tab, tmp_path):
    (tmp_path / "run.json").write_text("{}")
    samples = samples_of(1)
    for number, sample in enumerate(samples):
        sample |= dict.fromkeys(("overlong_penalty", "shaped_reward", "baseline", "group_std"), number / 7)
        sample |= {"failure": None, "failure_reason": None}
    samples[1] |= {"failure": "sample", "failure_reason": "ValueError: " + "no answer " * 20}
    samples[3]["cut_by"] = "max_position_embeddings"
    runs.write_step(tmp_path, 1, samples)
    runs.write_step(tmp_path, 1, [{"set": "", "row": 0, "response": "yes", "reward": 1.0}], "eval")
    runs.write_metrics(tmp_path, [runs.metrics_of(1)])
    tab.goto(write_report(tmp_path).as_uri())
    for text in ("max_position_embeddings", "ValueError"):
        box = tab.get_by_role("cell", name=text).bounding_box()
        assert box["x"] + box["width"] <= 1176

    add_filter(tab, "advantage", "<", "0")
    tab.select_option("#kind", "eval")
    expect(tab.locator("#table-status")).to_contain_text("These samples have no column advantage")
    expect(tab.locator("#same-for-all")).to_have_text("All have: characters 3")
    tab.get_by_role("button", name="advantage < 0").click()
    expect(tab.locator("#table-status")).to_have_text("1 to 1 of 1.")


def test_runs_are_compared_on_the_same_axes(tab, tmp_path):
    first = runs.write_explored_run(tmp_path / "first")
    (tmp_path / "second").mkdir()
    runs.write_metrics(tmp_path / "second", [{"step": step, "reward": -step} for step in range(1, 21)])
    tab.goto(write_report(first, tmp_path / "second", out=tmp_path / "both.html").as_uri())
    expect_readout(tab, "reward", 0.25, "step 10 0.1 -10")
    expect(tab.locator("#events")).to_contain_text("A restart after step 10 of first")


def test_a_served_page_keeps_up_with_its_run_and_listens_on_loopback_alone(tab, tmp_path):
    (tmp_path / "run.json").write_text("{}")
    tab.clock.install()
    with serving(tmp_path) as (server, address):
        tab.goto(address)
        expect(tab.locator("#tiles")).to_contain_text("none has ended")
        assert {each.laddr.ip for each in psutil.Process(server.pid).net_connections()} == {"127.0.0.1"}
        runs.write_step(tmp_path, 1, samples_of(1))
        (tmp_path / "metrics.jsonl").write_text(json.dumps(runs.metrics_of(1)) + "\n")
        tab.clock.fast_forward(5000)
        expect(chart(tab, "reward").locator(".readout")).to_have_text("1.01")
        expect_said(tab, samples_of(1)[:16])
        server.send_signal(signal.SIGINT)
        assert server.wait(timeout=60) == 0
    tab.clock.fast_forward(5000)
    expect(tab.locator("#problem")).to_contain_text("The server does not answer")
