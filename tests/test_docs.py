import re
import runpy
import shlex
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

import rlhf_ray as rr
from rlhf_ray.blocks.arguments import option_names
from rlhf_ray.experiment.vllm_release import CHECKED_RELEASES

from . import harness, machine, plain, scores
from .conftest import ROOT


@pytest.mark.slow
def test_the_documented_python_example_runs(models, ray_cluster, tmp_path, monkeypatch, capsys):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/python-api.md").read_text(), re.S)[1]
    monkeypatch.chdir(tmp_path)
    exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", models.actor), {"__name__": "example"})
    steps = re.findall(r"^(\d) ([\d.]+)$", capsys.readouterr().out, re.M)
    assert [number for number, _ in steps] == ["1", "2", "3", "4"]
    assert int(steps[-1][1]) == 4 * plain.language_model(tmp_path / "policy").num_parameters()


def test_the_documented_algorithm_trains(models, pool, tmp_path):
    _, section = (ROOT / "docs/python-api.md").read_text().split("## Your own algorithm")
    code = re.search(r"```python\n(.*?)```", section, re.S)[1]
    (tmp_path / "mine.py").write_text(code)
    build = rr.blocks.algorithm(runpy.run_path(str(tmp_path / "mine.py"))["build"])
    graph = build(models.actor, [scores.vowels], harness.GENERATION | {"samples_per_prompt": 4})
    (metrics,) = harness.train(rr.Experiment(graph, harness.PROMPTS, batch_size=4), pool, steps=1).metrics
    assert metrics["grad_norm"] > 0 and metrics["clip_fraction"] == 0


@pytest.mark.slow
def test_the_tutorial_runs_from_its_files_to_a_served_model(models, tmp_path):
    text = (
        (ROOT / "docs/tutorial.md").read_text().replace("HuggingFaceTB/SmolLM2-135M-Instruct", models.actor)
    )
    text = text.replace("8000", str(machine.free_port()))
    for name, content in re.findall(r"Save this as `(\S+)`[^`]*?:\n\n```\w+\n(.*?)```", text, re.S):
        (tmp_path / name).write_text(content)
    lines = [line for block in re.findall(r"```sh\n(.*?)```", text, re.S) for line in block.splitlines()]
    programs = {"rlhf-ray": [sys.executable, "-m", "rlhf_ray"], "python": [sys.executable]}
    commands = [programs[words[0]] + words[1:] for words in map(shlex.split, lines) if words[0] in programs]
    *before, serve, ask = commands
    assert [command[3] for command in before[1:]] == ["check", "plan", "train"]
    for command in before:
        subprocess.run(command, cwd=tmp_path, check=True, timeout=400)
    assert (tmp_path / "runs/job/report.html").exists()
    with subprocess.Popen(serve, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert any(line.startswith("Serving") for line in server.stderr)
            assert subprocess.check_output(ask, cwd=tmp_path, text=True, timeout=120).strip()
        finally:
            server.terminate()
            server.communicate(timeout=120)
    assert server.returncode == 0


def test_the_reference_of_job_keys_is_up_to_date():
    generator = runpy.run_path(str(ROOT / "docs/make_reference.py"))
    assert generator["PAGE"].read_text() == generator["reference_page"](), "run `make reference`"


def test_every_option_and_building_block_is_documented():
    page = (ROOT / "docs/algorithms.md").read_text()
    options = {
        option for name in rr.algorithms.__all__ for option in option_names(getattr(rr.algorithms, name))
    }
    assert [option for option in options if f"`{option}`" not in page] == []
    page = (ROOT / "docs/python-api.md").read_text()
    assert [name for name in rr.blocks.__all__ if f"`{name}" not in page] == []


@pytest.mark.parametrize(
    "page",
    [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))],
    ids=lambda page: page.name,
)
def test_links_and_named_files_exist(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], (
                anchor
            )
    paths = re.findall(r"`((?:rlhf_ray|planner|tests|jobs|docs)/[\w/.]*)`", text)
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_pages_that_the_source_names_exist():
    sources = [file for folder in ("rlhf_ray", "planner", "jobs") for file in (ROOT / folder).rglob("*.py")]
    named = {page for file in sources for page in re.findall(r"docs/[\w-]+\.md", file.read_text())}
    assert [page for page in named if not (ROOT / page).exists()] == []


def test_every_public_name_loads():
    assert [getattr(rr, name).__name__.rpartition(".")[2] for name in rr.__all__] == rr.__all__


def test_what_users_install_is_what_was_checked():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = [
        Requirement(text) for text in project["dependencies"] + project["optional-dependencies"]["vllm"]
    ]
    ranges = {each.name: each.specifier for each in wanted}
    assert list(ranges["torch"].filter(["2.11.0", "2.14.1", "2.15.0"])) == ["2.11.0", "2.14.1"]
    assert list(ranges["vllm"].filter(["0.35.0", "0.36.0", "0.37.0"])) == ["0.36.0"]
    assert CHECKED_RELEASES["gpu"] == (0, 36)
    assert "vllm download-kernels" in (ROOT / "docs/gpu.md").read_text()
