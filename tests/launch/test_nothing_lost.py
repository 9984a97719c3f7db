"""We delete only what we wrote, save before we stop, and resume only the run that was begun."""

import errno
import fcntl
import json
import os
import resource
import shutil
import threading
from collections import Counter

import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file, save_file

import rlhf_ray as rr
from rlhf_ray.launch.controller import run_attempt
from rlhf_ray.models.checkpoint import identity
from rlhf_ray.output.folder_lock import locked_folder
from rlhf_ray.output.forking import fork_changes
from rlhf_ray.output.offline_export import export_checkpoint, find_checkpoint
from rlhf_ray.output.run_folder import RunFolder

from .. import harness, machine, scores
from ..data.families import TEMPLATES
from . import jobs
from .test_identity import begin
from .test_launch import claimed, contents

slow = pytest.mark.slow


def plain_job(job_file, **changes):
    """GRPO, which has one model to load."""
    plan = {name: {"devices": [0]} for name in ("actor_gen", "actor_train")}
    actor = rr.load_job(job_file).models["actor"].model_dump(exclude_defaults=True, mode="json")
    keys = {"algorithm": "grpo", "models": {"actor": actor}, "plan": plan, "generation.samples_per_prompt": 2}
    return jobs.orders(job_file, **keys | changes)


@slow
def test_an_export_replaces_only_an_export_of_ours_that_is_unchanged(job_file, models, pool, tmp_path):
    jobs.run(plain_job(job_file, steps=1), pool)
    checkpoint, out = find_checkpoint(tmp_path / "run"), tmp_path / "out"

    def refused(path, reason):
        before = contents(path)
        with pytest.raises(rr.JobError, match=reason):
            export_checkpoint(checkpoint, path)
        assert contents(path) == before

    refused(shutil.copytree(models.other, tmp_path / "theirs"), "no rlhf_ray_export.json")
    export_checkpoint(checkpoint, out)
    export_checkpoint(checkpoint, out)
    (out / "notes.txt").write_text("mine")
    refused(out, r"it holds notes\.txt")
    (out / "notes.txt").unlink()
    (out / "config.json").write_text((out / "config.json").read_text().replace("{", " {", 1)[:-1])
    refused(out, r"config\.json has changed")

    base = tmp_path / "run/export/actor"
    graph = rr.algorithms.grpo(base, [scores.vowels], harness.GENERATION)
    with harness.start(rr.Experiment(graph, harness.PROMPTS), pool) as run:
        with pytest.raises(rr.JobError, match="a model that this job reads"):
            run.export("actor", base)
        with pytest.raises(rr.JobError, match="is no checkpoint"):
            run.save(out)

    (base / "README.md").write_text("my model card")
    (checkpoint / "notes.txt").write_text("the good one")
    jobs.run(plain_job(job_file, steps=2, keep_checkpoints=1), pool)
    aside = {path.name: text for path, text in contents(tmp_path / "run/set-aside").items()}
    assert (aside["README.md"], aside["notes.txt"]) == (b"my model card", b"the good one")

    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))
    try:
        with pytest.raises(rr.RunError, match=r"^The export does not fit in .*Nothing has changed\.$"):
            export_checkpoint(find_checkpoint(tmp_path / "run"), tmp_path / "full")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))


@slow
def test_a_rewind_moves_aside_and_a_run_without_its_checkpoints_is_refused(job_file, pool, tmp_path):
    run = tmp_path / "run"
    given = plain_job(job_file, steps=2, checkpoint_every=1, export_every=1)
    jobs.run(given, pool)
    first = contents(run / "exports/step-000002")
    (run / "checkpoints/step-000002/manifest.json").write_text("{")
    assert jobs.run(given, pool) == [2]
    kept = contents(run / "set-aside/1/exports/step-000002")
    assert list(kept.values()) == list(first.values())
    assert json.loads((run / "set-aside/1/metrics.jsonl").read_text())["step"] == 2

    shutil.rmtree(run / "checkpoints")
    for is_released in (False, True):
        record = json.loads((run / "run.json").read_text())
        if is_released:
            (run / "run.json").write_text(json.dumps(record | {"saved": None}))
        before = contents(run)
        with pytest.raises(rr.JobError, match="checkpoints are gone"):
            jobs.run(given, pool)
        assert contents(run) == before


def test_a_folder_with_the_users_own_job_file_is_not_written_over(job_file):
    job, setup = jobs.checked(job_file, f"output={job_file.parent}")
    with (
        pytest.raises(rr.JobError, match=r"would write over its job\.yaml"),
        RunFolder(job_file.parent).claimed(job, setup),
    ):
        pass


@slow
@pytest.mark.parametrize("staleness", [0, 2])
def test_a_run_whose_reward_breaks_saves_its_last_whole_step(staleness, job_file, pool, tmp_path):
    keys = {"steps": 5, "checkpoint_every": 100, "algorithm.max_staleness": staleness}
    jobs.run(plain_job(job_file, output=str(tmp_path / "straight"), **keys), pool)

    def break_after_two(line, _):
        if line["step"] == 2:
            (tmp_path / "broken").touch()
            (tmp_path / "hold-3").unlink()

    (tmp_path / "hold-3").touch()
    with pytest.raises(rr.RunError, match="a slip in the reward"):
        jobs.run(plain_job(job_file, **keys), pool, each_step=break_after_two)
    assert jobs.checkpoints(tmp_path / "run") == ["step-000002"]
    (tmp_path / "broken").unlink()
    assert jobs.run(plain_job(job_file, **keys), pool) == [3, 4, 5]
    found, wanted = (
        load_file(tmp_path / name / "export/actor/model.safetensors") for name in ("run", "straight")
    )
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


BREAKING = """
import os
def score(completions, trainer_state, **_):
    if trainer_state.global_step >= 3 and os.path.exists({flag!r}):
        raise ConnectionError("the service is down")
    return [len(text) for text in completions]

class Game:
    def reset(self, seed=None, options=None):
        return "", {{}}
    def step(self, text):
        if os.path.exists({flag!r}):
            raise ConnectionError("the service is down")
        return "", float(len(text)), True, False, {{}}
"""


@slow
@pytest.mark.parametrize("kind", ["ppo", "dynamic sampling", "environment", "distill"])
def test_a_failure_in_a_step_that_is_drawn_ahead_loses_no_step(kind, job_file, models, pool, tmp_path):
    flag, file = tmp_path / "down", job_file.parent / "breaking.py"
    file.write_text(BREAKING.format(flag=str(flag)))
    keys = {"steps": 6, "checkpoint_every": 100, "rewards.0.function": f"{file}:score"}
    if kind == "ppo":
        keys |= {"algorithm": {"name": "ppo"}, "models.critic": {}}
    elif kind == "environment":
        keys |= {
            "generation.environment": f"{file}:Game",
            "rewards": [],
            "data.chat_template": TEMPLATES["qwen"],
        }
    elif kind == "distill":
        keys |= {"algorithm": "distill", "models.teacher": models.other, "plan.teacher_inf": {"devices": [0]}}
    else:
        keys |= {"algorithm.dynamic_sampling": True}
    given = (jobs.orders if kind == "ppo" else plain_job)(job_file, **keys, **{"algorithm.max_staleness": 1})
    with pytest.raises(rr.RunError, match="the service is down"):
        jobs.run(given, pool, each_step=lambda *_: flag.touch())
    last = RunFolder(tmp_path / "run").metrics()[-1]["step"]
    assert jobs.checkpoints(tmp_path / "run") == [f"step-{last:06}"]
    flag.unlink()
    assert jobs.run(given, pool) == list(range(last + 1, 7))
    rows = pq.read_table(tmp_path / "run/samples")["row"].to_pylist()
    assert kind == "dynamic sampling" or set(Counter(rows).values()) == {len(rows) // 8}


@slow
def test_a_step_whose_evaluation_fails_is_saved_and_evaluated_on_resuming(job_file, pool, tmp_path):
    (job_file.parent / "held_out.jsonl").write_text('{"prompt": "held out", "answer": 0}\n' * 4)
    (job_file.parent / "flaky.py").write_text(
        "import os\n"
        "def score(prompts, completions, trainer_state, **_):\n"
        "    held_out = prompts[0] == 'held out' and trainer_state.global_step\n"
        f"    if held_out and os.path.exists({str(tmp_path / 'down')!r}):\n"
        "        raise ConnectionError('the judge is down')\n"
        "    return [len(text) for text in completions]\n"
    )
    keys = {
        "rewards.0.function": f"{job_file.parent}/flaky.py:score",
        "data.eval": f"{job_file.parent}/held_out.jsonl",
    }
    keys["export_every"] = 1
    (tmp_path / "down").touch()
    with pytest.raises(rr.RunError, match="the judge is down"):
        jobs.run(plain_job(job_file, steps=1, **keys), pool)
    (tmp_path / "down").unlink()
    assert jobs.run(plain_job(job_file, steps=1, **keys), pool) == []
    lines = RunFolder(tmp_path / "run").metrics()
    assert [(line["step"], "eval_reward" in line) for line in lines] == [(0, True), (1, True)]
    assert (tmp_path / "run/exports/step-000001/actor/config.json").exists()


@slow
def test_long_steps_are_saved_by_time_and_at_an_interruption(job_file, pool, tmp_path):
    jobs.run(plain_job(job_file, steps=2, checkpoint_every=100, checkpoint_minutes=1e-9), pool)
    assert jobs.checkpoints(tmp_path / "run") == ["step-000001", "step-000002"]

    (tmp_path / "hold-4").touch()
    pressed, recorded = threading.Event(), []

    def press():
        machine.wait_for(lambda: (tmp_path / "at-4").exists() and recorded)
        pressed.set()

    threading.Thread(target=press, daemon=True).start()
    given = plain_job(job_file, checkpoint_every=100)
    run_attempt(
        given, lambda line, _: recorded.append(line), pressed.is_set, pool=pool, interrupted=pressed.is_set
    )
    assert jobs.checkpoints(tmp_path / "run") == ["step-000002", "step-000003"]


@slow
@pytest.mark.parametrize("changes", [{"generation.temperature": 0.7}, {"generation.partial_rollouts": False}])
def test_going_on_from_partial_rollouts_trains_every_row_once(changes, job_file, pool, tmp_path):
    rows = job_file.parent / "many.jsonl"
    rows.write_text("".join(json.dumps({"prompt": f"row {number}"}) + "\n" for number in range(24)))
    keys = {"data.train": str(rows), "epochs": 1, "batch_size": 3, "generation.max_new_tokens": 24}
    keys |= {"algorithm.max_staleness": 3, "generation.partial_rollouts": True}
    jobs.run(plain_job(job_file, **keys), pool, stop_after=3)
    saved = find_checkpoint(tmp_path / "run")
    held = json.loads((saved / "manifest.json").read_text())["buffer"]["held"]
    assert min(group["row"] for group in held["groups"]) < 9, "a row must have been overtaken"

    forked = plain_job(job_file, **keys | changes, resume_from=str(saved), output=str(tmp_path / "next"))
    jobs.run(forked, pool, stop_after=4)
    jobs.run(forked, pool)
    trained = [
        row
        for name in ("run", "next")
        for row in pq.read_table(tmp_path / name / "samples")["row"].to_pylist()
    ]
    assert sorted(trained[::2]) == list(range(24))


@slow
def test_adapters_are_not_rescaled_nor_a_state_begun_afresh(job_file, models, pool, tmp_path):
    lora = {"models.actor.lora": {"rank": 4, "alpha": 8}}
    jobs.run(plain_job(job_file, steps=1, **lora), pool)
    saved = find_checkpoint(tmp_path / "run")
    copied = shutil.copytree(saved, tmp_path / "a/b/copied")
    manifest = json.loads((saved / "manifest.json").read_text())
    del manifest["models"]["actor"]["lora_scale"]  # as in a released checkpoint
    (saved / "manifest.json").write_text(json.dumps(manifest))
    other = plain_job(job_file, **{"models.actor.lora": {"rank": 4, "alpha": 32}})
    for path in (saved, copied):
        with pytest.raises(rr.JobError, match=r"trained with models\.actor\.lora\.alpha=8\."):
            fork_changes(other.job, jobs.setup_of(other), path)

    graph = rr.algorithms.grpo({"path": models.actor, "lora": lora["models.actor.lora"]}, [scores.vowels])
    graph.log(
        "count",
        graph.map(lambda _, state: 0.0, graph.prompts.tokens, scope="batch", state={"n": 0}, name="counter"),
    )
    experiment = rr.Experiment(graph, harness.PROMPTS)
    with (
        harness.start(experiment, pool) as run,
        pytest.raises(rr.JobError, match="no state for the map counter"),
    ):
        run.restore(saved)


@pytest.mark.parametrize(
    "edited", ["reward.py", "grading/rules.py", "../library/marks.py", "algorithm.py", "template.jinja"]
)
def test_edited_code_is_refused_unless_the_edit_was_meant(edited, job_file, tmp_path, monkeypatch):
    files = job_file.parent
    (tmp_path / "library").mkdir()
    (tmp_path / "library/marks.py").write_text("BEST = 1\n")
    monkeypatch.syspath_prepend(tmp_path / "library")
    (files / "grading").mkdir()
    (files / "grading/rules.py").write_text("from marks import BEST\n")
    (files / "template.jinja").write_text("{{ messages[0].content }}")
    (files / "unrelated.py").write_text("")
    (files / "reward.py").write_text((files / "reward.py").read_text() + "from grading import rules\n")
    template = f"data.chat_template={files}/template.jinja"
    begin(job_file, template)

    moved = shutil.copytree(files, tmp_path / "moved")
    (moved / "unrelated.py").write_text("print(1)")
    (moved / "reward.py").write_bytes((moved / "reward.py").read_bytes().replace(b"\n", b"\r\n"))
    with claimed(moved / "job.yaml", f"data.chat_template={moved}/template.jinja"):
        pass

    (files / edited).write_text((files / edited).read_text() + "\n\n")
    with pytest.raises(
        rr.JobError, match=f"code has changed since: {edited.removeprefix('../library/')} .*--accept-edits"
    ):
        begin(job_file, template)
    with RunFolder(tmp_path / "run").claimed(*jobs.checked(job_file, template), accept_edits=True):
        assert json.loads((tmp_path / "run/events.jsonl").read_text())["event"] == "edit"
    begin(job_file, template)


def test_a_module_that_has_become_a_package_counts_as_edited(job_file):
    files = job_file.parent
    (files / "grader.py").write_text("SIGN = 1")
    (files / "reward.py").write_text((files / "reward.py").read_text() + "import grader\n")
    begin(job_file)
    (files / "grader.py").unlink()
    (files / "grader").mkdir()
    (files / "grader/__init__.py").write_text("SIGN = -1")
    with pytest.raises(rr.JobError, match=r"changed since: grader/__init__\.py"):
        begin(job_file)


def test_a_model_that_differs_in_a_few_rows_is_another(job_file, models, tmp_path, monkeypatch):
    """As in a large model, the samples miss those rows, and the whole hash is kept on disk."""
    monkeypatch.setattr(identity, "_READ_BYTES", 1)
    monkeypatch.setattr(identity, "_LEAST_TENSOR_BYTES", 64)
    folder = shutil.copytree(models.actor, tmp_path / "actor")
    file = folder / "model.safetensors"
    begin(job_file, f"models.actor.path={folder}")
    before, status, stamps = (
        identity.identify_model(str(folder)),
        file.stat(),
        identity.file_stamps(str(folder)),
    )
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    weights["model.embed_tokens.weight"][5:20] = 0
    save_file(weights, file, {"format": "pt"})
    assert identity.model_fingerprint(str(folder)) == before.sampled
    assert identity.is_same_model(str(folder), None, before, stamps) is False
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(rr.JobError, match="another actor model"):
        begin(job_file, f"models.actor.path={folder}")


def test_a_file_system_without_locks_still_keeps_a_second_run_out(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    with locked_folder(tmp_path), pytest.raises(rr.JobError, match="a live run"), locked_folder(tmp_path):
        pass
    (tmp_path / ".live").touch(exist_ok=False)
    os.utime(tmp_path / ".live", (0, 0))  # as a run leaves it that was killed long ago
    with locked_folder(tmp_path):
        assert (tmp_path / ".live").stat().st_mtime > 0
