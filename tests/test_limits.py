"""Input past a limit gets one line, before any work."""

import pytest

import rlhf_ray as rr
from rlhf_ray.jobfile import load_job

JOB = """
algorithm: grpo
models: {actor: Qwen/Qwen3-8B}
rewards: [{url: "http://127.0.0.1:9"}]
workload: {prompt_tokens: 1000, new_tokens: 4000}
cluster: {nodes: 1, devices_per_node: 8, device: h100}
"""
ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(10))
MERGES = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [{', '.join([f'*a{n}'] * 9)}]}}\n" for n in range(10)
)


def plan(folder, text=JOB, *overrides):
    (folder / "job.yaml").write_text(text)
    job = load_job(folder / "job.yaml", overrides)
    return job.experiment().plan(job.cluster.resolve(), "symmetric")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ALIASES, "limit of 200,000 values"),
        (MERGES, "limit of 200,000 values"),
        ("rewards: &r [*r]", "contains itself"),
        ("a: " + "[" * 5000, "limit of 64 levels"),
        ("# " + "x" * 2**20, "limit of 1 MiB"),
    ],
    ids=["aliases", "merges", "cycle", "depth", "size"],
)
def test_job_files(text, message, tmp_path):
    with pytest.raises(rr.JobError, match=f"^[^\n]*{message}[^\n]*$"):
        plan(tmp_path, text)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("cluster.nodes=1000000", "limits of 4,096 nodes"),
        ("cluster.devices_per_node=1000000", "128 devices on each"),
        ("batch_size=1000000000", "batch_size: .*1048576"),
        ("batch_size=1000000 generation.samples_per_prompt=100", "limit of 4,194,304"),
        ("generation.max_new_tokens=1000000000", "max_new_tokens: .*16777216"),
        ("algorithm.minibatches=1000000000", "limit of 65,536"),
        ("algorithm.max_staleness=1000000000", "limit of 64"),
        (
            "batch_size=500000 workload.new_tokens=30000",
            r"samples of one step need [\d,.]+ GiB of host memory",
        ),
    ],
)
def test_sizes(overrides, message, tmp_path):
    with pytest.raises((rr.JobError, rr.PlanError), match=f"^[^\n]*{message}[^\n]*$"):
        plan(tmp_path, JOB, *overrides.split())


def test_a_plan_counts_a_steps_samples_in_host_memory(tmp_path):
    small, large = (plan(tmp_path, JOB, f"batch_size={rows}").host_memory_gib[0] for rows in (1000, 11000))
    ids_and_logprobs = 10000 * 8 * (5000 * 4 + 4000 * 4) / 2**30
    assert ids_and_logprobs < large - small < 10 * ids_and_logprobs
