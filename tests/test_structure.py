"""What import-linter cannot say about the code's structure, and the names that releases have promised."""

import ast
import importlib
import inspect
import re
import subprocess
import sys
from collections import Counter

import pytest

import rlhf_ray as rr

from .conftest import ROOT

SOURCES = [file for package in ("rlhf_ray", "planner") for file in (ROOT / package).rglob("*.py")]
PUBLIC = {name: getattr(module, name) for module in (rr, rr.blocks) for name in module.__all__}
# As the first release has them: each callable's parameters in order, with * before those that are keywords only.
RELEASED = {
    "Cluster": "nodes devices_per_node device",
    "Experiment": "graph data * batch_size steps epochs seed dtype workload",
    "Experiment.plan": "self cluster how * streaming",
    "Experiment.start": "self plan * wait_seconds call_timeout",
    "Graph.column": "self name default",
    "Graph.log": "self name value",
    "Graph.map": "self function values * outputs scope state",
    "Graph.model": "self role model * head like",
    "Graph.reference": "self actor model",
    "Graph.reward": "self rollout rewards * log",
    "ModelHandle.generate": "self prompts generation * samples max_staleness label",
    "ModelHandle.infer": "self sequences output * label",
    "ModelHandle.train": "self loss sequences * unit minibatches epochs needed skip",
    "Outputs": "mask logprobs entropy values scores",
    "Plan.load": "path",
    "Plan.save": "self path",
    "Run": "experiment plan wait_seconds call_timeout",
    "Run.apply": "self plan",
    "Run.close": "self",
    "Run.evaluate": "self",
    "Run.export": "self role path",
    "Run.restore": "self path",
    "Run.save": "self path",
    "Run.steps": "self count",
    "Step": "number metrics samples",
}


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_signature_still_holds(name):
    owner, _, member = name.partition(".")
    found = getattr(getattr(rr, owner), member) if member else getattr(rr, owner)
    parameters = list(inspect.signature(found).parameters)
    positional, _, keywords = (part.split() for part in RELEASED[name].partition("*"))
    assert parameters[: len(positional)] == positional and set(keywords) <= set(parameters)


@pytest.mark.parametrize(
    "file", sorted((ROOT / "rlhf_ray/algorithms").glob("*.py")), ids=lambda file: file.stem
)
def test_the_built_in_algorithms_use_public_names_alone(file):
    imports = [node for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.ImportFrom)]
    for node in imports:
        if node.level == 2 and node.module != "util.lazy":  # that one is torch itself
            module = importlib.import_module(f"rlhf_ray.{node.module}")
            assert all(getattr(module, alias.name) is PUBLIC.get(alias.name) for alias in node.names), (
                node.module
            )


def test_public_classes_and_functions_have_docstrings_of_their_own():
    functions = [getattr(rr.algorithms, name) for name in rr.algorithms.__all__]
    for each in [*PUBLIC.values(), *functions]:
        if inspect.isclass(each) or inspect.isfunction(each):
            assert each.__doc__ and not each.__doc__.startswith(f"{each.__name__}("), each


def test_a_type_name_is_defined_once():
    pattern = re.compile(r"^(?:class ([A-Z]\w*)|([A-Z][a-z]\w*) = (?!TypeVar))", re.M)
    names = Counter(
        first or second for file in SOURCES for first, second in pattern.findall(file.read_text())
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_rays_private_interfaces_are_in_one_file():
    private = re.compile(
        r"\bray(\.\w+)*\._\w|from ray[\w.]* import _|__ray_|__serve_|ray\.train\.v2|__internal_"
    )
    using = [file.name for file in SOURCES if private.search(file.read_text().replace("ray.__file__", ""))]
    assert using == ["ray_internals.py"]


def test_a_users_planner_module_gives_one_line_from_a_new_process(tmp_path):
    (tmp_path / "planner.py").touch()
    command = [sys.executable, "-m", "rlhf_ray", "plan", "job.yaml"]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (
        ended.returncode == 2 and len(ended.stderr.splitlines()) == 1 and "hides the package" in ended.stderr
    )
