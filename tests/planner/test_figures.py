"""What `plan` says so that a reader can check it, and what it advises when nothing fits."""

import re

import pytest

import rlhf_ray as rr
from planner.errors import PlanError
from planner.explain.figures import plan_figures
from planner.hardware.profiles import recognise_gpu

from ..scores import vowels

QWEN, PARAMETERS, EMBEDDING = (
    "Qwen/Qwen2.5-7B",
    7_615_616_512,
    152_064 * 3584,
)  # from its model card and config


def experiment(actor=QWEN, batch_size=16, ref=0.0, **generation):
    graph = rr.algorithms.grpo(actor, [vowels], {"max_new_tokens": 1024, **generation}, kl_coef=ref)
    return rr.Experiment(graph, batch_size=batch_size, workload={"prompt_tokens": 256})


def test_the_figures_follow_from_six_flops_a_parameter_and_token():
    workload = {"prompt_tokens": 1, "new_tokens": 255}
    job = rr.Experiment(rr.algorithms.sft(QWEN), batch_size=512, workload=workload)
    plan = job.plan(rr.Cluster(1, 8, "h100"))
    figures, tokens = plan_figures(plan, job.setup.dataflow, 900), 512 * 256
    assert figures.tokens_per_second == pytest.approx(tokens / plan.step_seconds)
    flops = 6 * (PARAMETERS - EMBEDDING) * tokens
    assert figures.mfu == pytest.approx(flops / plan.step_seconds / (8 * 989e12), rel=0.02)
    assert figures.checkpoint_gib == pytest.approx(12 * PARAMETERS / 2**30)
    assert figures.hours == pytest.approx(plan.step_seconds / 4)
    assert figures.step_seconds_range[0] < plan.step_seconds < figures.step_seconds_range[1]


@pytest.mark.parametrize(
    ("driver_says", "name"),
    [
        ("NVIDIA GeForce RTX 4090", "rtx4090"),
        ("NVIDIA GeForce RTX 3090", "rtx3090"),
        ("NVIDIA RTX A5000", "a5000"),
        ("NVIDIA A10G", "a10g"),
        ("NVIDIA A10", "a10"),
        ("NVIDIA L4", "l4"),
        ("NVIDIA L40S", "l40s"),
    ],
)
def test_cards_are_known_by_their_drivers_names(driver_says, name):
    assert recognise_gpu(driver_says).name == name == rr.Cluster(1, 1, name).hardware.name


def test_a_refusal_lists_changes_that_really_fit_before_it_asks_for_gpus():
    cluster = rr.Cluster(1, 1, "rtx4090")
    with pytest.raises(PlanError) as refused:
        experiment().plan(cluster)
    assert re.search(r"any one of these:.*models\.actor\.lora\.rank=32\n.*smallest", str(refused.value), re.S)
    assert experiment({"path": QWEN, "lora": {"rank": 32}}, engine="builtin").plan(cluster).fits


def test_auto_leaves_vllm_where_only_the_builtin_engine_fits(monkeypatch):
    monkeypatch.setattr("rlhf_ray.experiment.engine_choice.install_problem", lambda kind: None)
    cluster, actor = rr.Cluster(1, 1, "rtx4090"), {"path": QWEN, "lora": {"rank": 32}}
    assert experiment(actor).plan(cluster).engines == {"actor_gen": "builtin"}
    assert experiment(actor).plan(rr.Cluster(1, 1, "h100")).engines == {"actor_gen": "vllm"}
    with pytest.raises(PlanError, match=r"generation\.engine=builtin"):
        experiment(actor, engine="vllm").plan(cluster)


def test_a_length_beyond_the_models_positions_is_a_warning(said):
    experiment("Qwen/Qwen3-8B", max_new_tokens=65_536).setup.dataflow  # noqa: B018
    assert said == ["A sequence may have 65,792 tokens here, but Qwen/Qwen3-8B has only 40,960 positions."]
