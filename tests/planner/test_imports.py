import subprocess
import sys


def test_the_planner_needs_neither_torch_nor_ray_nor_the_runtime():
    script = """
import importlib, pkgutil, sys, planner
names = [module.name for module in pkgutil.walk_packages(planner.__path__, "planner.")]
assert "planner.search.planning" in names
for name in names:
    importlib.import_module(name)
print(sorted({"torch", "ray", "rlhf_ray", "transformers"} & set(sys.modules)))
"""
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True, timeout=120
    )
    assert result.stdout.strip() == "[]"
