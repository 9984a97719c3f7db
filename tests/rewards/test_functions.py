"""User code in real processes: failures, timeouts and clean-up."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import psutil
import pytest
import ray

from rlhf_ray.errors import JobError, RunError
from rlhf_ray.rewards.functions import FunctionReward

from ..machine import is_alive, wait_for, wait_until_ended
from .samples import reward, samples

# On the response "3" it starts a child in a session of its own, then loops holding the interpreter lock.
LOOPS = """
    import os, pathlib, re, subprocess

    def score(completions):
        if "3" in completions:
            child = subprocess.Popen(["sleep", "600"], start_new_session=True)
            with open(pathlib.Path(__file__).with_name("pids"), "a") as file:
                print(os.getpid(), child.pid, file=file)
            re.match("(a*)*b", "a" * 100)
        return [int(text) for text in completions]
"""


def recorded_pids(folder):
    wait_for(lambda: (folder / "pids").exists() and (folder / "pids").read_text())
    return [int(pid) for pid in (folder / "pids").read_text().split()]


def test_a_file_runs_in_a_light_main_thread_with_its_siblings(tmp_path, capfd):
    (tmp_path / "beside.py").write_text("SCALE = 10")
    source = """
        import signal, sys
        from beside import SCALE

        def score(completions, answer, **columns):
            signal.signal(signal.SIGALRM, lambda *_: None)
            assert not {"torch", "ray", "transformers"} & set(sys.modules)
            print("from the reward")
            return [None if truth is None else SCALE * len(completions) + (truth == 42) for truth in answer]
    """
    with reward(tmp_path, source, ["answer"]) as function, ThreadPoolExecutor(1) as thread:
        function.start()
        scores = thread.submit(function.score, samples("abc", answer=[42, "42", None]), 1).result()
        assert (function.name, function.chunked) == ("score", False)
    np.testing.assert_array_equal(scores.values, [31, 30, np.nan])
    assert not scores.failed.any()
    printed = capfd.readouterr()
    assert printed.out == "" and "from the reward" in printed.err


def test_a_closure_in_verls_convention_runs_in_parallel(tmp_path):
    folder = str(tmp_path)

    def meet(solution_str):
        import os
        import pathlib

        pathlib.Path(folder, solution_str).touch()
        while len(list(pathlib.Path(folder).iterdir())) < 2:  # ends only if the other sample is running
            pass
        return {"score": os.getpid(), "size": int(solution_str)}

    with closing(FunctionReward(meet, [], processes=2)) as function:
        scores = function.score(samples([1, 2]), 1)
        assert function.chunked
    assert len(set(scores.values)) == 2 and scores.metrics == {"size": 1.5}
    assert not any(is_alive(int(pid)) for pid in scores.values)


def test_a_reward_that_always_raises_stops_the_first_step(tmp_path):
    source = "def score(completions):\n    raise KeyError('boom')"
    with reward(tmp_path, source) as function, pytest.raises(RunError) as caught:
        function.score(samples(range(40)), 1)
    for part in ("(rows.jsonl:", 'reward.py", line 2', "KeyError: 'boom'"):
        assert part in str(caught.value)
    assert "conventions.py" not in str(caught.value)


def test_exceptions_and_crashes_cost_only_their_samples(tmp_path):
    source = """
        import os

        def score(completions):
            return [os._exit(9) if text == "crash" else 1 / int(text) for text in completions]
    """
    with reward(tmp_path, source) as function:
        scores = function.score(samples([1, 0, 2, "crash", 4, 1, 1, 1]), 1)
    np.testing.assert_array_equal(scores.values, [1, np.nan, 0.5, np.nan, 0.25, 1, 1, 1])
    assert scores.failed.nonzero()[0].tolist() == [1, 3]


def test_one_endless_loop_in_eight(tmp_path):
    with reward(tmp_path, LOOPS, timeout=3) as function:
        scores = function.score(samples(range(8)), 1)
        np.testing.assert_array_equal(scores.values, [0, 1, 2, np.nan, 4, 5, 6, 7])
        assert scores.failed.sum() == 1
        wait_until_ended(recorded_pids(tmp_path))


def test_close_ends_a_call_in_progress(tmp_path):
    with ThreadPoolExecutor(1) as thread:
        with reward(tmp_path, LOOPS) as function:
            scoring = thread.submit(function.score, samples(range(8)), 1)
            pids = recorded_pids(tmp_path)
        with pytest.raises(RunError, match="closed"):
            scoring.result(timeout=60)
    wait_until_ended(pids)


def test_nothing_outlives_a_killed_parent(tmp_path):
    program = (
        "import pathlib, sys; from tests.rewards.samples import reward, samples\n"
        "with reward(pathlib.Path(sys.argv[1]), sys.argv[2]) as function: function.score(samples([3]), 1)"
    )
    with subprocess.Popen([sys.executable, "-c", program, tmp_path, LOOPS]) as parent:
        try:
            recorded_pids(tmp_path)
            family = [process.pid for process in psutil.Process(parent.pid).children(recursive=True)]
        finally:
            parent.kill()
        assert set(recorded_pids(tmp_path)) <= set(family)
        wait_until_ended(family)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def score(completions, answer): ...", "it needs 'answer'"),
        ("import not_installed", "No module named 'not_installed'"),
        ("import os; os._exit(3)", "exit status 3"),
    ],
)
def test_start_refuses_what_cannot_work(tmp_path, source, message):
    with (
        reward(tmp_path, source) as function,
        pytest.raises(JobError, match=f"(?s)^Reward score: .*{message}"),
    ):
        function.start()


def test_a_process_that_starts_again_does_not_load_an_edit(tmp_path):
    source = "import os\ndef score(completions):\n    return [os._exit(1) if completions == ['crash'] else 1]"
    with reward(tmp_path, source) as function:
        assert function.score(samples(["crash"]), 1).failed.all()
        (tmp_path / "reward.py").write_text("def score(completions):\n    return [2]")
        with pytest.raises(RunError, match="has been edited since"):
            function.score(samples("a"), 2)


def test_what_a_reward_prints_is_capped(tmp_path, capfd):
    with reward(tmp_path, "def score(completions):\n    print('x' * 2**23)\n    return [1]") as function:
        assert function.score(samples("a"), 1).values.tolist() == [1]
    printed = capfd.readouterr().err
    assert len(printed) < 2**20 + 200 and "output is dropped" in printed


COUNTS_IMPORTS = """
import os, pathlib, random, tempfile, threading, time
import numpy as np

with open(pathlib.Path(__file__).with_name("imports"), "a") as file:
    print(os.getpid(), file=file)
{at_import}

def score(solution_str):
    if solution_str == "crash":
        os._exit(3)
    return {result}
"""


@pytest.mark.parametrize(
    ("at_import", "result", "imports"),
    [
        ("", "1", 1),
        (
            "thread = threading.Thread(target=time.sleep, args=[600], daemon=True); thread.start()",
            "int(thread.is_alive())",
            4,
        ),
        ("own = open(__file__)", "1", 4),
        ("scratch = tempfile.mkdtemp(dir=os.path.dirname(__file__))", "1", 4),
        ("random.seed(0)", "int(random.getstate() == random.Random(0).getstate())", 4),
    ],
)
def test_a_file_is_imported_once_unless_its_processes_must_not_be_forks(tmp_path, at_import, result, imports):
    source = COUNTS_IMPORTS.format(at_import=at_import, result=result)
    with reward(tmp_path, source, processes=3, max_failure_rate=1) as function:
        (failure,) = function.score(samples(["crash"]), 1).failures
        assert "died with exit status 3" in failure.reason
        assert function.score(samples("a"), 2).values.tolist() == [1]
    assert len((tmp_path / "imports").read_text().split()) == imports


def test_forks_draw_their_own_random_numbers(tmp_path):
    source = COUNTS_IMPORTS.format(at_import="", result="np.random.random()")
    with reward(tmp_path, source, processes=1, max_failure_rate=1) as function:
        first, _, second = function.score(samples(["a", "crash", "b"]), 1).values
    assert first != second


def test_what_a_crashed_process_has_started_is_killed(tmp_path):
    source = LOOPS.replace('re.match("(a*)*b", "a" * 100)', "file.close(); os.abort()")
    with reward(tmp_path, source) as function:
        (failure,) = function.score(samples([3]), 1).failures
        assert "signal 6" in failure.reason
        wait_until_ended(recorded_pids(tmp_path))


def test_a_lost_fork_server_is_started_again(tmp_path):
    source = """
        import os, time

        def score(completions):
            if completions == ["kill"]:
                os.kill(os.getppid(), 9)
                time.sleep(600)
            return [1]
    """
    with reward(tmp_path, source) as function:
        assert function.score(samples(["kill"]), 1).failed.all()
        assert function.score(samples("a"), 2).values.tolist() == [1]


def test_threads_that_score_at_once_get_their_own_scores(tmp_path):
    source = "def score(solution_str):\n    return int(solution_str)"
    wanted = [list(range(start, start + 50)) for start in range(0, 200, 50)]
    with reward(tmp_path, source, processes=2) as function, ThreadPoolExecutor(4) as threads:
        scoring = [threads.submit(function.score, samples(numbers), 1) for numbers in wanted]
        assert [each.result(timeout=120).values.tolist() for each in scoring] == wanted


@pytest.mark.slow
def test_a_threaded_ray_actor_can_make_and_call_one(ray_cluster, tmp_path):
    (tmp_path / "reward.py").write_text(COUNTS_IMPORTS.format(at_import="", result="len(solution_str)"))

    class Scorer:
        def __init__(self, target):
            self.function = FunctionReward(target, [], processes=2, max_failure_rate=1)

        def score(self, given):
            return self.function.score(given, 1)

    actor = ray.remote(Scorer).options(num_cpus=0, max_concurrency=4).remote(f"{tmp_path}/reward.py:score")
    try:
        asked = [actor.score.remote(samples(["a" * size, "crash"])) for size in range(1, 5)]
        found = ray.get(asked, timeout=300)
    finally:
        ray.kill(actor)
    assert [scores.values[0] for scores in found] == [1, 2, 3, 4]
    assert all("exit status 3" in scores.failures[1].reason for scores in found)
    (server,) = (tmp_path / "imports").read_text().split()
    wait_until_ended([int(server)])
