"""The quote, against `rlhf-ray plan`, against importing its own advice, and against a published step."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from jobs.benchmarks import step_runs
from planner.search.hand_layouts import HandLayout, estimate_hand_layout
from rlhf_ray.importing.command import import_job
from rlhf_ray.importing.quote import make_quote

from .jobs import words_of

SMALL = "A.model.path=Qwen/Qwen3-1.7B data.train_batch_size=64 A.actor.ppo_mini_batch_size=32 trainer.n_gpus_per_node=2"


def quoted(folder, peer, more):
    file = folder / f"job{len(list(folder.iterdir()))}.yaml"
    return make_quote(file, import_job(peer, words_of(peer, more), file), None)


def plan_command(said):
    """The quote's last line. After a slow quote, the line that tells of the wait follows it."""
    return re.search(r"rlhf-ray (plan job\.yaml( \S+=\S+)*)", said)[1].split()


def test_the_quote_has_each_figure_with_its_range_and_plan_repeats_it(run):
    Path("rows.jsonl").write_text('{"prompt": "a"}\n' * 640)
    words = words_of("verl", f"{SMALL} data.train_files=rows.jsonl trainer.total_epochs=3")
    status, said = run("import", "verl", "--out", "job.yaml", "--response-tokens", 200, *words)
    assert status == 0 and "Every figure is simulated" in said and "30 steps" in said
    assert "Your layout fits" in said and "The job fits on one GPU" in said and "responses of 200" in said
    assert (
        len(re.findall(r"\([\d.]+ \w+ to [\d.]+ \w+\)", said)) == 2 * len(re.findall(r"\d GiB \d", said)) >= 6
    )
    assert "h100" not in Path("job.yaml").read_text()

    status, printed = run(*plan_command(said), "--json")
    seconds = float(re.search(r"Our plan 2 \d+ GiB ([\d.]+) s", said)[1])
    assert json.JSONDecoder().raw_decode(printed)[0]["step_seconds"] == pytest.approx(seconds, abs=0.5)


@pytest.mark.parametrize(
    ("peer", "more"),
    [
        ("verl", f"{SMALL} A.actor.ppo_micro_batch_size_per_gpu=1 A.rollout.gpu_memory_utilization=0.1"),
        ("verl", f"{SMALL} model_engine=megatron A.actor.megatron.pipeline_model_parallel_size=2"),
        (
            "openrlhf",
            "--actor.num_gpus_per_node 4 --ref.num_gpus_per_node 4 --critic.num_gpus_per_node 4 --vllm.num_engines 4",
        ),
    ],
)
def test_the_better_layout_takes_what_is_promised_once_it_is_imported(peer, more, tmp_path):
    first = quoted(tmp_path, peer, more)
    assert not first.own.fits or first.tuned.step_seconds < 0.95 * first.own.step_seconds
    second = quoted(tmp_path, peer, " ".join([more, *first.tuned_keys]))
    assert second.own.fits and second.own.step_seconds == pytest.approx(first.tuned.step_seconds)
    assert second.tuned is None


def test_a_job_too_large_for_its_cluster_is_told_the_fewest_gpus(run):
    more = "A.model.path=/models/Qwen3-32B trainer.n_gpus_per_node=2 data.train_batch_size=256"
    status, said = run("import", "verl", "--out", "job.yaml", "--device", "h100", *words_of("verl", more))
    assert status == 0 and "Your layout does not fit" in said and "No plan of ours fits on 2 x h100" in said
    fewest = int(re.search(r"The fewest GPUs that fit the job are (\d+)", said)[1])
    # Training holds 18 bytes for each of its 32.8 billion parameters.
    assert fewest * 79 * 2**30 > 18 * 32.8e9
    status, said = run(*plan_command(said), "cluster.devices_per_node=8", "--json")
    assert status == (0 if fewest == 8 else 2), said


def test_vllm_takes_all_of_its_share_and_keeps_it_unless_it_sleeps(tmp_path):
    def peak_gib(more):
        return max(quoted(tmp_path, "trl", f"--use_vllm {more}").own.peak_memory_gib)

    asleep = peak_gib("--vllm_gpu_memory_utilization 0.7 --vllm_enable_sleep_mode")
    assert asleep - peak_gib("--vllm_gpu_memory_utilization 0.5 --vllm_enable_sleep_mode") == pytest.approx(
        0.2 * 79, abs=1
    )
    assert peak_gib("--vllm_gpu_memory_utilization 0.7") > asleep + 1


def test_a_limit_on_the_whole_sequence_bounds_what_is_priced(tmp_path):
    quote = quoted(tmp_path, "openrlhf", "--actor.model_name_or_path Qwen/Qwen3-0.6B --train.async_enable")
    work = quote.job.setup.dataflow.call("actor_gen").work
    assert work.prompt_tokens + work.response_tokens == 2048
    assert quote.tuned is None


def test_only_the_quote_keeps_quiet_about_its_plans(run):
    Path("rows.jsonl").write_text('{"prompt": "a"}\n' * 640)
    words = words_of("verl", f"{SMALL} data.train_files=rows.jsonl")
    _, quote = run("import", "verl", "--out", "job.yaml", *words)
    _, planned = run(*plan_command(quote))
    assert "actor_gen runs on the" not in quote
    assert "actor_gen runs on the" in planned


def test_without_the_models_config_the_job_is_still_written(run):
    status, said = run("import", "verl", "--out", "job.yaml", *words_of("verl", "A.model.path=/models/mine"))
    assert status == 0 and "There is no quote" in said and "/models/mine" in said
    assert Path("job.yaml").exists()


def test_a_layout_is_priced_as_the_published_steps_are():
    step = step_runs.steps_with_phases()[0]
    published = step_runs.plan_of(step)
    flow = step_runs._flow_of(step)
    flow = flow.with_call(replace(flow.call("train"), work=step.work))
    degrees = {name: step.train.get(name, 1) for name in ("tp", "pp")}
    layout = HandLayout(
        generation_tp=step.generate["tp"],
        memory_share=0.6,
        zero=1,
        micro_batch_tokens=4096,
        offload=True,
        **degrees,
    )
    found = estimate_hand_layout(flow, step.cluster, layout)
    assert found.step_seconds == pytest.approx(published.step_seconds, rel=0.03)
    # Where its optimizer is changes its memory, and not which kernels are priced.
    on_host = estimate_hand_layout(flow, step.cluster, replace(layout, optimizer_on_host=True))
    assert on_host.call_seconds["old"] == found.call_seconds["old"]
    assert max(on_host.host_memory_gib) < max(found.host_memory_gib)
    assert found.step_seconds == pytest.approx(step.measured["step"], rel=0.4)
