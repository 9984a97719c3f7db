"""Job files, and what the command line does before any worker starts."""

import importlib.metadata
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import rlhf_ray as rr
from rlhf_ray import cli
from rlhf_ray.cluster import connection
from rlhf_ray.jobfile import load_job

from . import plain, tiny
from .conftest import ROOT
from .harness import PROMPTS


@pytest.fixture
def job(tmp_path, models, monkeypatch):
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in PROMPTS))
    (tmp_path / "jobs/rewards.py").write_text(
        "def score(completions, answer, **_):\n    return answer\n"
        "def broken(completions, **_):\n    return 1 / 0\n"
        "def needy(completions, solution):\n    return solution\n"
    )
    content = {
        "algorithm": {"name": "ppo"},
        "models": {"actor": {"path": models.actor}},
        "rewards": [{"function": "rewards.py:score"}, {"model": models.encoder}],
        "data": {"train": "rows.jsonl"},
        "generation": {"max_new_tokens": 4},
        "cluster": {"devices_per_node": 2, "device": "cpu"},
    }
    (tmp_path / "jobs/job.yaml").write_text(yaml.safe_dump(content))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "jobs/job.yaml"


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs the command line as on a machine with no Ray yet, where starting one fails the test."""
    monkeypatch.setattr(connection, "is_external", lambda: False)
    monkeypatch.setattr(connection, "connected", lambda: pytest.fail("Ray was started"))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["rlhf-ray", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            cli.main()
        return exit.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("batchsize=4", "unknown key 'batchsize'. Did you mean 'batch_size'?"),
        ("algorithm.kl_coeff=0", "Did you mean 'kl_coef'?"),
        ("algorithm.filter_groups.enable=true", "Here that is `algorithm.dynamic_sampling`"),
        ("algorithm.name=cispo", "Here that is `algorithm: {name: grpo, surrogate: cispo}`"),
        ("algorithm.kl_estimator=low_var_kl", "Here that is `algorithm.kl_estimator: k3`"),
        ("models.actor.lora={r: 16}", "Here that is `models.actor.lora.rank`"),
        ("generation.num_generations=8", "Here that is `generation.samples_per_prompt`"),
        ("generation.num_speculative_tokens=3", "pin `draft_tokens` under `plan`"),
        ("generation.speculative_config.method=eagle3", "Here that is `generation.drafter`"),
        ("generation.quantization=fp8", "Here that is `generation.weight_dtype: fp8`"),
        ("generation.drafter=ngram", "Here that is `suffix`"),
        ("plan.actor_train={devices: 0, draft_tokens: 2}", "which is for a generate call"),
        ("per_device_train_batch_size=8", "the planner chooses it"),
        ("evaluation.pass_at=4", "pass@4 needs as many samples_per_prompt"),
        ("evaluation.temprature=0", "Did you mean 'temperature'?"),
        ("keep_best=eval_reward", "keep_best needs held-out rows"),
        ("resume_from=nowhere", "nowhere is not a checkpoint"),
        ("algorithm.name=pp0", "Did you mean 'ppo'?"),
        ("algorithm.minibatches=0", "algorithm.minibatches: input should be greater than 0"),
        ("models.actor.lr=fast", "models.actor.lr: input should be a valid number"),
        ("models.critc.lr=1e-5", "Did you mean 'critic'?"),
        ("models.actor.path=./nowhere", "nowhere"),
        ("models.critic.ema=0.9", "models.critic.ema is for a reference model"),
        ("generation.min_new_tokens=9", "min_new_tokens (9) is more than max_new_tokens (4)"),
        ("generation.partial_rollouts=true", "needs algorithm.max_staleness of 1 or more"),
        ("generation={engine: builtin, kv_cache_dtype: fp8}", "which only vLLM has"),
        ("workload.new_tokens={0.5: 9}", "workload.new_tokens: give two quantiles or more"),
        ("workload.new_tokens={0.5: 9, 0.9: 3}", "quantiles cannot fall, but 0.5 has 9 tokens and 0.9 has 3"),
        ("workload.new_tokens={50: 9, 90: 30}", "less than 1, but it is 50"),
        ("workload.new_tokens=nowhere", "nowhere is not the folder of a run"),
        ("workload.group_correlation=2", "workload.group_correlation"),
        ("plan={actor_gen: {devices: [0, 1], dp: 2, tail_replicas: 2}}", "frees none of its 2 DP replicas"),
        ("plan={ref_inf: {devices: [0, 1], dp: 2, tail_replicas: 1}}", "only a generate call that draws"),
        ("generation.max_new_tokens=512", "leaves no room for a prompt"),
        ("data.train=missing.jsonl", "missing.jsonl: file not found"),
        ("data.max_prompt_tokens=12", "rows.jsonl:3"),
        ("rewards=[]", "rewards is required"),
        ("rewards.0.function=jobs/rewards.py:scor", "Did you mean 'score'?"),
        ("rewards.0.function=jobs/rewards.py:needy", "solution"),
        ("rewards.0.label=1", "label does not apply to a function reward"),
        ("rewards.1.label=happy", "NEGATIVE, POSITIVE"),
        ("rewards.2.weight=1", "rewards is a list of 2"),
        ("plan={actor_gen: {devices: [0, 1], dp: 4}}", "actor_gen"),
        ("plan={actor_gen: {devices: 0-3, dp: 4}}", "actor_gen"),
        ("plan={actor_gne: {devices: [0]}}", "actor_gen"),
        ("plan=missing.json", "missing.json"),
        ("cluster.device=h10", "h100"),
        ("cluster.nodes=3", "wanted 6 x cpu in 3 nodes, but only this machine is available"),
        ("cluster={devices_per_node: 64, device: h100}", "wanted 64 x h100"),
        ("steps=[", "not valid YAML"),
        ("steps", "dotted.key=value"),
    ],
)
def test_a_wrong_job_exits_2_with_one_message(override, message, job, command):
    status, out, err = command("train", job, override)
    assert (status, out) == (2, "")
    assert message in err and err.count("Error: ") == 1 and "Traceback" not in err


def test_a_language_model_is_refused_as_a_reward(job, command, models):
    status, _, err = command("train", job, f"rewards.1.model={models.actor}")
    assert status == 2 and "not a sequence classifier" in err


def test_a_repeated_key_is_refused_with_its_line(job, command):
    job.write_text("steps: 1\nseed: 0\nsteps: 2\n")
    assert command("plan", job)[::2] == (
        2,
        f"Error: {job}, line 3: not valid YAML: the key 'steps' is repeated.\n",
    )


def test_a_users_planner_module_is_named(job, command, tmp_path):
    (tmp_path / "planner.py").touch()
    status, _, err = command("plan", job)
    assert status == 2 and "planner.py hides the package" in err


def test_paths_follow_the_job_file_but_overrides_the_working_directory(job, tmp_path):
    loaded = load_job(
        job, ["data.eval=held.jsonl", "output=out", "models.actor.lr=3e-6", "models.ref=org/name"]
    )
    assert (loaded.data.train, loaded.data.eval) == (
        str(job.with_name("rows.jsonl")),
        str(tmp_path / "held.jsonl"),
    )
    assert loaded.rewards[0].function == f"{job.with_name('rewards.py')}:score"
    assert (loaded.output, loaded.models["actor"].lr) == (str(tmp_path / "out"), 3e-6)
    assert loaded.models["ref"].path == "org/name"


def test_a_saved_plan_is_the_printed_one_and_can_be_used_again(job, command):
    status, out, _ = command("plan", job, "--json", "--out", "saved.json", "--html", "plan.html")
    plan = json.loads(out)
    assert status == 0 and plan["step_seconds"] <= plan["symmetric_step_seconds"]
    assert plan["calls"].keys() == {
        "actor_gen",
        "reward_inf",
        "ref_inf",
        "critic_inf",
        "actor_train",
        "critic_train",
    }
    assert json.loads(command("plan", job, "--json", "plan=saved.json")[1])["calls"] == plan["calls"]
    assert "algorithm: {max_staleness: 1}" in command("plan", job)[1]
    assert "algorithm: {max_staleness: 1}" in Path("plan.html").read_text()
    assert [row["devices"] for row in json.loads(command("plan", job, "--json", "--sweep", "1,2")[1])] == [
        1,
        2,
    ]


def test_plan_shows_the_baseline_the_bound_and_what_each_option_would_gain(command):
    job = (
        ROOT / "jobs/grpo_8b.yaml",
        "cluster.devices_per_node=4",
        "batch_size=16",
        "generation.max_new_tokens=8192",
    )
    lengths = "workload.new_tokens={0.5: 465, 0.9: 1041, 0.99: 2711}"
    status, out, _ = command("plan", *job, lengths)
    out = " ".join(out.split())
    assert status == 0 and "as fast as the colocated plan" in out and "bound by its longest sample" in out
    assert "generation: {kv_cache_dtype: fp8}" in out and "generation: {weight_dtype: fp8}" in out
    assert re.search(r"drafter: <an EAGLE head>}` makes it \d+% longer, at [\d.]+ s", out)
    assert re.search(r"It needs vLLM, on which a step takes [\d.]+ s even without", out)
    promised = float(re.findall(r"true} +([\d.]+) s \d+% shorter and algorithm: {max_staleness: 4}", out)[0])
    partial = "generation.partial_rollouts=true", "algorithm.max_staleness=4"
    colocated, found = (
        json.loads(command("plan", *job, lengths, "--json", *keys)[1])
        for keys in (["plan=colocated"], partial)
    )
    assert found["step_seconds"] == pytest.approx(promised, rel=0.05)
    assert found["colocated_drafted_step_seconds"] == colocated["step_seconds"] > 1.4 * found["step_seconds"]
    assert found["colocated_step_seconds"] == colocated["colocated_step_seconds"] > colocated["step_seconds"]


@pytest.mark.parametrize("name", ["grpo_8b.yaml", "ppo_70b.yaml"])
@pytest.mark.slow
def test_the_gpu_recipes_plan_with_no_data_and_no_download(name, command):
    status, out, _ = command("plan", ROOT / "jobs" / name, "--json")
    assert status == 0 and max(json.loads(out)["peak_memory_gib"]) < 80


def test_check_names_the_drafter_and_refuses_what_cannot_generate(job, command, models):
    status, out, _ = command("check", job, f"generation.drafter={models.actor}")
    assert status == 0 and "drafter of actor_gen: a small model" in out
    status, _, err = command("check", job, "generation.drafter=mtp")
    assert status == 2 and "has no MTP head" in err
    status, _, err = command("check", job, "generation.weight_dtype=fp8")
    assert status == 2 and "no FP8 products" in err


def test_check_reads_the_data_and_tries_the_rewards(job, command):
    status, out, _ = command("check", job)
    assert (
        status == 0
        and "data.train: 8 rows" in out
        and "on the first 4 rows: 0, 1, 2, 3" in out
        and "the sun" in out
    )
    status, _, err = command("check", job, "rewards.0.function=jobs/rewards.py:broken")
    assert status == 2 and "ZeroDivisionError" in err and "rows.jsonl:1" in err


def test_check_scores_the_users_response_with_reward_models_too(job, command, models):
    rewards = f"rewards=[{{function: 'tests.scores:explained', weight: 2}}, {{model: {models.reward}, name: liked}}]"
    status, out, _ = command("check", job, rewards, "--response", "a [b] c")
    ids = tiny.tokenizer().encode("the sun") + tiny.tokenizer().encode("a [b] c", add_special_tokens=False)
    wanted = plain.head(plain.classifier(models.reward), [*ids, tiny.EOS_ID])[-1].item()
    first = dict(re.findall(r"^(reward \w+|sum of rewards), for .*?rows:\s+([-\d.e]+)", out, re.M))
    assert {name: float(text) for name, text in first.items()} == pytest.approx(
        {"reward explained": 7, "reward liked": wanted, "sum of rewards": 14 + wanted}, rel=1e-4
    )
    assert not status and "7 letters" in out


def test_a_breakpoint_in_a_reward_has_the_terminal_under_check(job):
    (job.parent / "stop.py").write_text(
        "def score(completions, **_):\n    breakpoint()\n    return [1] * len(completions)\n"
    )
    words = ["check", job, f"rewards=[{{function: '{job.parent}/stop.py:score'}}]", "--response", "hello"]
    typed = "p completions[0].upper()\ncontinue\n"
    done = subprocess.run(
        [sys.executable, "-m", "rlhf_ray", *words], input=typed, capture_output=True, text=True, timeout=120
    )
    assert "(Pdb) 'HELLO'" in done.stderr and "sum of rewards" in done.stdout, done.stderr


def test_plan_shows_what_it_has_assumed_and_names_each_lane(job, command):
    _, out, _ = command("plan", job, "steps=50", "workload.reward_seconds=2")
    assert all(
        text in out
        for text in ("16 rows, with 1 sample", "tokens a second", "of 50 steps", "A checkpoint takes")
    )
    assert "no device" not in out and re.search(r"^score +\S", out, re.M)
    figures = json.loads(command("plan", job, "steps=50", "--json")[1])
    assert figures["hours"] == pytest.approx(figures["step_seconds"] * 50 / 3600)


def test_evaluating_another_model_keeps_the_reference_of_an_algorithm_of_ones_own(models, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import rlhf_ray as rr\n\ndef build(actor):\n    return rr.algorithms.dpo(actor)\n"
    )
    (tmp_path / "job.yaml").write_text(f"algorithm: mine.py:build\nmodels: {{actor: {models.actor}}}\n")
    for overrides in ([], ["models.actor.lora={rank: 2}"]):
        job = rr.load_job(tmp_path / "job.yaml", overrides)
        found = job.experiment(evaluation_only=True, model=str(models.other)).setup.resolved.models
        assert (found["actor"].config.path, found["ref"].config.path) == (
            str(models.other),
            str(models.actor),
        )


def test_the_version_is_the_packages_and_the_changelogs():
    said = subprocess.run(
        [sys.executable, "-m", "rlhf_ray", "--version"], capture_output=True, text=True, check=True
    )
    assert said.stdout == f"rlhf-ray {importlib.metadata.version('rlhf-ray')}\n"
    assert f"## {rr.__version__}\n" in (ROOT / "CHANGELOG.md").read_text()
