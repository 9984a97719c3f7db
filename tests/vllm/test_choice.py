"""Which engine a job gets, with and without vLLM in the environment."""

import importlib.util
import subprocess
import sys

import pytest

import rlhf_ray as rr
from planner.errors import PlanError
from rlhf_ray.errors import JobError
from rlhf_ray.experiment import vllm_release

from .. import tiny
from ..harness import CLUSTER, PROMPTS
from ..scores import vowels
from .conftest import EVEN

INSTALLED = bool(importlib.util.find_spec("vllm"))  # then it is the CPU build
needs_vllm = pytest.mark.skipif(not INSTALLED, reason="run `make test-vllm`")
PIPELINE = {"actor_gen": {"devices": "0-1", "pp": 2}}


def experiment(actor, **generation):
    return rr.Experiment(rr.algorithms.grpo(actor, [vowels], {"max_new_tokens": 4, **generation}), PROMPTS)


@pytest.mark.parametrize(
    "generation, message",
    [
        ({"top_p": 0.9}, "how many tokens generation.top_p kept"),
        ({"top_k": 5, "temperature": 0}, "ignores generation.top_k"),
        ({"temperature": 0.001}, "between 0 and 0.01"),
    ],
)
def test_sampling_that_training_could_not_score_is_refused(actor, generation, message):
    with pytest.raises(JobError, match=message):
        experiment(actor, engine="vllm", **generation).plan(CLUSTER)


def test_a_pinned_pipeline_is_refused_with_a_drafter(actor):
    assert experiment(actor, engine="vllm").plan(CLUSTER, PIPELINE).calls["actor_gen"].layout.pp == 2
    with pytest.raises(PlanError, match="drafts only with a pp of 1"):
        experiment(actor, engine="vllm", drafter="suffix").plan(CLUSTER, PIPELINE)


@pytest.mark.parametrize(
    "model, generation, device, message",
    [
        ({}, {}, "cpu", "cpu has no FP8 products"),
        ({}, {}, "a100", "a100 has no FP8 products"),
        ({}, {}, "rtx3090", "rtx3090 has no FP8 products"),
        ({}, {"engine": "builtin"}, "h100", "only vLLM has"),
        ({}, {"temperature": 0.001}, "h100", "weight_dtype is fp8, which needs vLLM, but"),
        ({"lora": {"rank": 4}}, {}, "h100", "LoRA's adapters"),
    ],
)
def test_fp8_weights_are_refused_where_they_cannot_run(actor, model, generation, device, message):
    with pytest.raises(JobError, match=message):
        experiment({"path": actor, **model}, weight_dtype="fp8", **generation).plan(rr.Cluster(1, 1, device))


def test_fp8_weights_take_vllm_and_importance_weights(actor):
    graph = rr.algorithms.grpo(actor, [vowels], {"max_new_tokens": 4, "weight_dtype": "fp8"})
    assert graph.definition.nodes["actor_train"].loss.importance_cap == 2
    assert rr.Experiment(graph, PROMPTS).plan(rr.Cluster(1, 1, "l40s")).engines == {"actor_gen": "vllm"}


def test_planning_for_vllm_does_not_import_it(actor):
    code = (
        f"import sys, rlhf_ray as rr; graph = rr.algorithms.generate({actor!r}, {{'engine': 'vllm'}});"
        "plan = rr.Experiment(graph, workload={'prompt_tokens': 8}).plan(rr.Cluster(1, 2, 'h100'));"
        "assert 'actor_gen vLLM process' in plan.fullest_device_gib and 'vllm' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


@pytest.mark.skipif(INSTALLED, reason="vLLM is installed")
def test_without_vllm(actor, caplog):
    with caplog.at_level("INFO", "rlhf_ray"):
        experiment(actor).plan(CLUSTER)
    assert "actor_gen runs on the builtin engine: vLLM is not installed." in caplog.text
    with pytest.raises(JobError, match=r"pip install '\.\[vllm\]'"):
        experiment(actor, engine="vllm").start()


@needs_vllm
@pytest.mark.parametrize(
    "generation, cluster, how, message",
    [
        ({}, CLUSTER, "search", "vllm engine: it is installed"),
        ({"top_p": 0.9}, CLUSTER, "search", "builtin engine: training must know"),
        ({"top_p": 0.9, "top_k": 50}, CLUSTER, "search", "vllm engine: it is installed"),
        ({"drafter": "suffix"}, CLUSTER, PIPELINE, "builtin engine: vLLM drafts only with a pp of 1"),
        ({}, rr.Cluster(1, 2, "h100"), "search", "builtin engine: the installed vLLM runs only on a CPU"),
    ],
)
def test_auto_says_what_it_picks(actor, caplog, generation, cluster, how, message):
    with caplog.at_level("INFO", "rlhf_ray"):
        experiment(actor, **generation).plan(cluster, how)
    assert message in caplog.text


def engine_on_gpus(monkeypatch, actor, version="0.36.0", evaluation=None, **generation):
    """As where the makers' package of that version is installed."""
    monkeypatch.setattr(vllm_release, "installed_vllm", lambda: vllm_release.InstalledVllm(version, "gpu"))
    graph = rr.algorithms.grpo(actor, [vowels], {"max_new_tokens": 4, **generation})
    found = rr.Experiment(graph, PROMPTS, evaluation=evaluation)
    return found.plan(rr.Cluster(1, 1, "h100")).engines["actor_gen"]


@pytest.mark.parametrize(
    "version, engine",
    [("0.32.0", "builtin"), ("0.35.0", "builtin"), ("0.36.1", "vllm"), ("0.37.0", "builtin")],
)
def test_auto_takes_only_the_release_that_is_checked(monkeypatch, actor, version, engine):
    assert engine_on_gpus(monkeypatch, actor, version) == engine


def test_on_gpus_it_takes_a_plain_top_p_unless_an_evaluation_would_have_it_list_the_vocabulary(
    monkeypatch, actor
):
    assert engine_on_gpus(monkeypatch, actor, top_p=0.9) == "vllm"
    assert engine_on_gpus(monkeypatch, actor, top_p=0.9, evaluation={"temperature": 0, "top_p": 1}) == "vllm"
    assert engine_on_gpus(monkeypatch, actor, top_p=0.9, evaluation={"top_p": 1}) == "builtin"


@pytest.mark.parametrize("family, engine", [("qwen3_moe", "vllm"), ("qwen3_next", "builtin")])
def test_on_gpus_it_takes_routing_replay_without_recurrent_layers(monkeypatch, tmp_path, family, engine):
    actor = tiny.save_model(tmp_path, family, **EVEN)
    assert engine_on_gpus(monkeypatch, actor, routing_replay=True) == engine


@pytest.mark.parametrize("family, engine", [("qwen3", "vllm"), ("deepseek_v3", "builtin")])
def test_it_takes_adapters_only_where_their_values_are_checked(monkeypatch, tmp_path, family, engine):
    path = tiny.save_model(tmp_path, family, **EVEN if family == "qwen3" else {})
    assert engine_on_gpus(monkeypatch, {"path": path, "lora": {"rank": 4}}) == engine


def test_auto_goes_without_vllm_where_only_that_keeps_the_headroom(monkeypatch, actor):
    monkeypatch.setattr(vllm_release, "installed_vllm", lambda: vllm_release.InstalledVllm("0.36.0", "gpu"))
    # A worker's process takes 3 GiB, and vLLM's takes 4.
    cards = [rr.Cluster(1, 1, {"like": "h100", "memory_gib": gib}) for gib in (8, 7.3)]
    plans = [experiment(actor).plan(card) for card in cards]
    assert [plan.engines["actor_gen"] for plan in plans] == ["vllm", "builtin"]
    assert not experiment(actor, engine="vllm").plan(cards[1]).keeps_headroom


@pytest.mark.parametrize("gib, engine", [(7.3, "vllm"), (8, "builtin")])
def test_planning_again_keeps_the_engine_that_runs(monkeypatch, actor, gib, engine):
    """A new search would take the other one on these cards, but the times were measured on this one."""
    monkeypatch.setattr(vllm_release, "installed_vllm", lambda: vllm_release.InstalledVllm("0.36.0", "gpu"))
    card = rr.Cluster(1, 1, {"like": "h100", "memory_gib": gib})
    running = experiment(actor, engine=engine).plan(card)
    setup = experiment(actor).setup
    for how in (running, "search"):
        assert setup.plan_again(setup.dataflow, running, how, None).engines == {"actor_gen": engine}
