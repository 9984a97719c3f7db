import os
import subprocess
import sys

import psutil
import pytest

from ..machine import wait_until_ended

# Of the first agents, each starts only once its raylet has given up, as on a slow disk or on busy cores.
SLOW_AGENT = """
import os, sys, time
from pathlib import Path

noted = Path({noted!r})
if any(word.endswith("dashboard/agent.py") for word in sys.orig_argv) and len(noted.read_text().split()) < {slow}:
    noted.write_text(f"{{noted.read_text()}} {{os.getpid()}}")
    raylet = os.getppid()
    while os.getppid() == raylet:
        time.sleep(0.2)
"""
PROGRAM = """
import sys
import ray
from rlhf_ray.cluster.connection import connected
from rlhf_ray.errors import RunError

try:
    with connected():
        print("answer:", ray.get(ray.remote(lambda: 6 * 7).remote(), timeout=200), flush=True)
        sys.stdin.read()
except RunError as error:
    sys.exit(f"Error: {error}")
"""


# Its clock jumps once an agent is slow, which saves the 30 s that Ray would wait for each.
HURRIED = """
import os, pathlib, sys, time
os.environ["RAY_raylet_start_wait_time_s"] = "1"
real = time.monotonic
time.monotonic = lambda: real() + 30 * len(pathlib.Path(sys.argv[1]).read_text().split())
"""


def start_program(folder, slow_agents, program=PROGRAM):
    noted = folder / "agents"
    noted.touch()
    (folder / "sitecustomize.py").write_text(SLOW_AGENT.format(noted=str(noted), slow=slow_agents))
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    environment["PYTHONPATH"] = os.pathsep.join([str(folder), environment["PYTHONPATH"]])
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-c", program, noted], env=environment, text=True, **pipes)


def slow_agents(folder):
    return [int(pid) for pid in (folder / "agents").read_text().split()]


@pytest.mark.slow
def test_a_slow_ray_is_started_again_and_ends_with_a_launcher_that_is_killed(tmp_path):
    with start_program(tmp_path, slow_agents=1) as program:
        try:
            assert program.stdout.readline() == "answer: 42\n", program.stderr.read()
            started = [process.pid for process in psutil.Process(program.pid).children(recursive=True)]
        finally:
            program.kill()
    assert len(started) > 4
    wait_until_ended(started + slow_agents(tmp_path))


@pytest.mark.slow
def test_a_ray_that_never_starts_gives_one_line(tmp_path):
    with start_program(tmp_path, slow_agents=2, program=HURRIED + PROGRAM) as program:
        _, errors = program.communicate(timeout=500)
    assert errors.startswith("Error: Ray timed out as it started") and len(errors.splitlines()) == 1
    wait_until_ended(slow_agents(tmp_path))
