"""Training, evaluating, going back to a checkpoint and exporting, from a job file."""

import json
import math
import subprocess
import sys
from itertools import combinations

import pyarrow.parquet as pq
import pytest
import torch
import yaml
from safetensors.torch import load_file

import rlhf_ray as rr
from rlhf_ray.launch.evaluate_job import evaluate_job
from rlhf_ray.output.offline_export import export_checkpoint, find_checkpoint
from rlhf_ray.report import write_report

from .. import harness, plain
from ..algorithms.test_grpo import PLAN, within_groups
from ..algorithms.test_recipes import surrogate
from . import jobs

pytestmark = pytest.mark.slow

PASS_REWARD = 0.55
ONE = {name: {"devices": [0]} for name in PLAN}


@pytest.fixture
def job_file(models, tmp_path):
    sets = {
        "train": harness.PROMPTS,
        "math": [row | {"data_source": "ab"[row["answer"] % 2]} for row in harness.PROMPTS[:5]],
        "code": harness.PROMPTS[5:],
    }
    for name, rows in sets.items():
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    job = {
        "algorithm": "grpo",
        "models": {"actor": {"path": models.actor, **harness.OPTIMIZER}},
        "rewards": [{"function": "tests.scores:vowels"}],
        "data": "train.jsonl",
        "generation": harness.GENERATION | {"samples_per_prompt": 4},
        "evaluation": {
            "sets": {"math": "math.jsonl", "code": "code.jsonl"},
            **{"samples_per_prompt": 6, "pass_at": [1, 4], "pass_reward": PASS_REWARD, "max_new_tokens": 5},
        },
        **{"batch_size": 2, "steps": 4, "eval_every": 1, "checkpoint_every": 2, "export_every": 2},
        "keep_best": "eval_reward/math",
        "cluster": {"nodes": 2, "devices_per_node": 2, "device": "cpu"},
        "plan": PLAN,
        "output": str(tmp_path / "run"),
    }
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    return tmp_path / "job.yaml"


def lines(run):
    return {line["step"]: line for line in map(json.loads, (run / "metrics.jsonl").read_text().splitlines())}


def table(run, kind, step):
    return pq.read_table(run / kind / f"step-{step:06}.parquet").to_pylist()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def command(*words):
    done = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done


def assert_evaluated(line, samples):
    """pass@k by trying every choice of k samples."""
    assert max(len(sample["response_ids"]) for sample in samples) == 5
    for name in ("math", "code", "math/a", "math/b"):
        own = [s for s in samples if name in (s["set"], f"{s['set']}/{s['data_source']}")]
        groups = [[s["reward"] for s in own[first : first + 6]] for first in range(0, len(own), 6)]
        assert len(groups) == {"math": 5, "code": 3, "math/a": 3, "math/b": 2}[name]
        assert line[f"eval_reward/{name}"] == pytest.approx(sum(map(sum, groups)) / len(own))
        for k in (1, 4):
            passed = sum(max(some) >= PASS_REWARD for group in groups for some in combinations(group, k))
            assert line[f"eval_pass@{k}/{name}"] == pytest.approx(passed / math.comb(6, k) / len(groups))
    assert line["eval_pass@1/math"] < line["eval_pass@4/math"]
    assert line["eval_reward"] == pytest.approx((line["eval_reward/math"] + line["eval_reward/code"]) / 2)


def test_the_week(job_file, models, pool, tmp_path):
    old, new = tmp_path / "run", tmp_path / "slower"
    assert jobs.run(jobs.orders(job_file), pool) == [0, 1, 2, 3, 4]
    for step, line in lines(old).items():
        assert_evaluated(line, table(old, "eval", step))
    best = max(range(1, 5), key=lambda step: lines(old)[step]["eval_reward/math"])
    assert f"step-{best:06}" in jobs.checkpoints(old)

    slower = {"models.actor.lr": 0.005, "steps": 3, "plan": ONE}
    with pytest.raises(rr.JobError, match=r"models\.actor\.lr.*resume_from=.*step-000004"):
        jobs.run(jobs.orders(job_file, **slower), pool)
    source = old / "checkpoints/step-000002"
    at, before = int(source.name[5:]), contents(old)
    slower |= {"output": str(new), "resume_from": str(source), "steps": at + 2}
    assert jobs.run(jobs.orders(job_file, **slower), pool) == [at + 1, at + 2]
    assert contents(old) == before

    actor = plain.language_model(models.actor)
    adam, weights = plain.adamw(actor), {}  # its moments go on, at the new rate
    for step in range(1, at + 3):
        batch, adam.param_groups[0]["lr"] = (
            table(new if step > at else old, "samples", step),
            0.01 / (1 + (step > at)),
        )
        pairs = zip(batch, within_groups({}, batch, None), strict=True)
        plain.update(actor, adam, torch.cat([surrogate(actor, *pair) for pair in pairs]).mean())
        weights[step] = {name: each.clone() for name, each in actor.state_dict().items()}
    drawn = [[sample["response_ids"] for sample in table(run, "samples", at + 1)] for run in (old, new)]
    assert drawn[0] == drawn[1]
    harness.assert_weights(load_file(new / "export/actor/model.safetensors"), actor)

    best = max(lines(new), key=lambda step: lines(new)[step]["eval_reward/math"])
    done = command(
        "-X", "importtime", "-m", "rlhf_ray", "export", new, "--step", "best", "--out", tmp_path / "best"
    )
    assert " ray\n" not in done.stderr
    exported = plain.language_model(tmp_path / "best")
    torch.testing.assert_close(exported.state_dict(), weights[best], rtol=0, atol=5e-5)
    periodic = plain.language_model(old / "exports/step-000002/actor")
    torch.testing.assert_close(periodic.state_dict(), weights[2], rtol=0, atol=5e-5)

    again = evaluate_job(rr.load_job(job_file, [f"plan={json.dumps(ONE)}"]), str(tmp_path / "best")).metrics
    assert again == pytest.approx(
        {name: value for name, value in lines(new)[best].items() if "eval_" in name}
    )

    page = write_report(old, new, out=tmp_path / "both.html").read_text()
    assert all(text in page for text in ("slower", "models.actor.lr", "0.005", "eval_pass@4/math"))
    assert '"key":"math/0"' in write_report(old).read_text()


def test_eval_prints_the_metrics_of_a_checkpoint_and_leaves_its_run_alone(job_file, pool, tmp_path):
    run = tmp_path / "run"
    jobs.run(jobs.orders(job_file, steps=1, **{"models.actor.lora": {"rank": 4}}), pool)
    before, small = contents(run), ["cluster={device: cpu}", "plan=search"]
    found = json.loads(command("-m", "rlhf_ray", "eval", job_file, *small, "--model", run, "--json").stdout)
    assert found == pytest.approx({name: value for name, value in lines(run)[1].items() if "eval_" in name})
    assert contents(run) == before
    export_checkpoint(find_checkpoint(run), tmp_path / "merged")
    merged, own = (
        plain.language_model(path).state_dict() for path in (tmp_path / "merged", run / "export/actor")
    )
    torch.testing.assert_close(merged, own, rtol=0, atol=1e-6)


def test_going_on_with_other_data_and_rewards_starts_at_the_new_datas_first_row(job_file, pool, tmp_path):
    plain_job = {"evaluation": {}, "keep_best": None, "data.shuffle": False, "plan": ONE}
    jobs.run(jobs.orders(job_file, steps=1, **plain_job), pool)
    source = tmp_path / "run/checkpoints/step-000001"
    changes = plain_job | {"output": str(tmp_path / "next"), "resume_from": str(source), "steps": 3}
    changes |= {
        "data.train": str(tmp_path / "code.jsonl"),
        "rewards.0.weight": 2,
        "generation.max_new_tokens": 3,
    }
    assert jobs.run(jobs.orders(job_file, **changes), pool, stop_after=2) == [2]
    assert jobs.run(jobs.orders(job_file, **changes), pool) == [3]  # now from its own checkpoint
    prompts = [
        sample["prompt"] for step in (2, 3) for sample in table(tmp_path / "next", "samples", step)[::4]
    ]
    assert [text.removeprefix("<|bos|>") for text in prompts] == [
        harness.PROMPTS[n]["prompt"] for n in (5, 6, 7, 5)
    ]
    assert "A restart after step 2" in write_report(tmp_path / "next").read_text()

    for change, message in [
        ({"steps": 1}, "where this job ends already"),
        ({"resume_from": str(tmp_path / "run")}, "is not a checkpoint. That run has .*step-000001"),
        ({"models.actor.lora": {"rank": 4}}, "other sizes or roles"),
    ]:
        with pytest.raises(rr.JobError, match=message):
            jobs.run(
                jobs.orders(job_file, **changes | change | {"output": str(tmp_path / str(len(message)))}),
                pool,
            )
    with pytest.raises(rr.JobError, match=r"no checkpoint of step 7\. It has those of 1"):
        find_checkpoint(tmp_path / "run", "7")
