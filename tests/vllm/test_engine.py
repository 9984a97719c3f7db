"""Real vLLM. An engine takes long to start, so each test checks all that one engine can show."""

import importlib.util
import json
import shutil
from contextlib import nullcontext
from pathlib import Path

import psutil
import pytest
import ray
import torch

import rlhf_ray as rr
from rlhf_ray.driver.pool import WorkerPool
from rlhf_ray.errors import RunError, WorkerLostError

from .. import harness, plain, scores, tiny
from . import heads
from .conftest import EVEN

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="run `make test-vllm`")

CLUSTER = rr.Cluster(nodes=2, devices_per_node=4)
# Every step reads the same prompts, each several cache blocks long, so a stale prefix cache would show.
PROMPTS = [{"prompt": text * 12} for text in ("once upon a time ", "out of the blue, ", "stop 1 2 3 4 5 ")]
GENERATION = {**harness.GENERATION, "engine": "vllm", "samples_per_prompt": 4, "min_new_tokens": 3}
ONE = {"devices": [0]}


@pytest.fixture(scope="module")
def pool(ray_cluster):
    pool = WorkerPool(wait_seconds=30, call_timeout=300)
    yield pool
    pool.close()


def start(experiment, pool, pins):
    return rr.Run(experiment, experiment.plan(CLUSTER, pins), 30, 300, pool)


def engines():
    return sorted(name for name in ray.util.list_named_actors() if name.startswith("vLLM"))


def pid_of(rank):
    return ray.get(ray.get_actor(rank).__ray_call__.remote(lambda _: psutil.Process().pid), timeout=60)


def follow(run, actor, folder, steps=3):
    """Runs large updates, each of which vLLM must have taken in whole by the next step."""
    for step in run.steps(steps):
        assert step.metrics["logprob_gap"] < 1e-4
        samples = step.samples.to_pylist()
        assert all(len(sample["response_ids"]) >= 3 for sample in samples)
        assert max(max(sample["response_ids"]) for sample in samples) < tiny.TOKENS
    run.export("actor", folder)
    with torch.no_grad():
        before, after = (
            torch.cat([plain.logprobs(model, s["prompt_ids"], s["response_ids"]) for s in samples])
            for model in map(plain.language_model, (actor, folder))
        )
    assert (after - before).abs().mean() > 0.1


@pytest.mark.parametrize("degree", ["dp", "tp", "pp"])
def test_it_follows_training_on_shared_and_then_on_disjoint_devices(pool, actor, tmp_path, capfd, degree):
    graph = rr.algorithms.grpo({"path": actor, "lr": 0.01}, [scores.vowels], GENERATION, importance_cap=2.0)
    experiment = rr.Experiment(graph, {"train": PROMPTS, "eval": PROMPTS[:1]}, batch_size=3)

    def pins(training):
        return {
            "actor_gen": {"devices": "0-1", degree: 2},
            "actor_train": {"devices": training, "tp": 2, "pp": 2},
        }

    with start(experiment, pool, pins("0-3")) as run:
        steps = run.steps(2)
        first = next(steps).samples.to_pylist()
        assert len(first[0]["prompt_ids"]) > 128
        assert len({tuple(sample["response_ids"]) for sample in first}) == 12
        assert "eval_reward" in run.evaluate()  # it comes between the next step's update and its call
        assert next(steps).metrics["logprob_gap"] < 1e-4
        follow(run, actor, tmp_path / "shared")

        started = engines()
        assert len(started) == 2 and len({name.split()[1] for name in started}) == (
            2 if degree == "dp" else 1
        )
        run.apply(experiment.plan(CLUSTER, pins("2-5")))
        assert engines() == started
        follow(run, tmp_path / "shared", tmp_path / "disjoint")

        ranks = [psutil.Process(pid_of(name)) for name in started]
        # A killed process could not remove a file there.
        mapped = [each.path for rank in ranks for each in rank.memory_maps()]
        assert not [path for path in mapped if path.startswith("/dev/shm/") and Path(path).exists()]
        ranks[-1].kill()
        with pytest.raises(WorkerLostError, match=r"step \d+: The vLLM engine on devices"):
            list(run.steps(1))
        assert degree == "dp" or not psutil.wait_procs(ranks, timeout=30)[1]
    pool.close()
    assert "ShmRingBuffer" not in capfd.readouterr().err


def test_replicas_that_share_experts_follow_training_while_some_have_nothing_to_decode(pool, tmp_path):
    """Its MTP head drafts, and its episodes wait for their environment. One row leaves a replica without samples."""
    actor = heads.save_target_with_mtp(tmp_path / "actor", n_routed_experts=8)
    episodes = {"environment": "tests.episodes.games:Echo", "max_turn_tokens": 6, "max_new_tokens": 20}
    generation = GENERATION | episodes | {"drafter": "mtp"}
    graph = rr.algorithms.grpo({"path": actor, "lr": 0.003}, [scores.vowels], generation)
    experiment = rr.Experiment(graph, {"train": PROMPTS, "eval": PROMPTS[:1]}, batch_size=3)
    pins = {
        "actor_gen": {"devices": "0-3", "dp": 2, "tp": 2, "ep": 4, "draft_tokens": 2},
        "actor_train": {"devices": "0-2", "dp": 3, "ep": 3},
    }
    with start(experiment, pool, pins) as run:
        assert len({name.split()[1] for name in engines()}) == 1
        for step in run.steps(2):
            assert step.metrics["logprob_gap"] < 1e-4 and step.metrics["grad_norm"]
            assert step.metrics["turns"] > 1 and step.metrics["draft_acceptance"] > 0.5
        assert "eval_reward" in run.evaluate()
        # The replicas have different numbers of samples, and must still draft alike.
        for schedule in (((3, 2), (6, 1)), ()):
            run.driver.deployed.follow_schedules({"actor_gen": schedule})
            (step,) = run.steps(1)
            assert step.metrics["logprob_gap"] < 1e-4 and ("draft_acceptance" in step.metrics) == bool(
                schedule
            )


def test_a_head_keeps_its_acceptance_through_sleep_and_updates(pool, tmp_path):
    actor = heads.save_target(tmp_path / "actor")
    drafting = {"drafter": heads.save_eagle(tmp_path / "head"), "max_new_tokens": 40, "stop_token_ids": [20]}
    graph = rr.algorithms.grpo({"path": actor, "lr": 3e-4}, [scores.vowels], GENERATION | drafting)
    pins = {"actor_gen": ONE | {"draft_tokens": 3}, "actor_train": ONE}
    with start(rr.Experiment(graph, PROMPTS, batch_size=3), pool, pins) as run:
        metrics = [step.metrics for step in run.steps(4)]
    assert all(each["logprob_gap"] < 1e-5 and each["grad_norm"] for each in metrics)
    assert min(each["draft_acceptance"] for each in metrics) > 0.6


def test_lora_and_two_calls_on_one_engine(pool, actor, tmp_path):
    """ReMax also decodes greedily."""
    model = {"path": actor, "lr": 0.03, "lora": {"rank": 4}}
    experiment = rr.Experiment(rr.algorithms.remax(model, [scores.vowels], GENERATION), PROMPTS, batch_size=3)
    pins = {name: {"devices": "0-1", "tp": 2} for name in harness.one_device(experiment)}
    pins["actor_train"] = {"devices": "0-1", "dp": 2, "zero": 3}
    with start(experiment, pool, pins) as run:
        assert len(engines()) == 2  # the ranks of one
        follow(run, actor, tmp_path / "lora")


def test_a_frozen_model_is_loaded_from_its_files_and_honours_top_k(pool, actor):
    graph = rr.Graph()
    model = graph.model("actor", actor)
    rollout = model.generate(graph.prompts, GENERATION, top_k=5, engine="auto")
    gap = graph.map(lambda a, b: float((a - b).abs().max()), rollout.logprobs, model.infer(rollout))
    graph.log("gap", gap)
    experiment = rr.Experiment(graph, PROMPTS, batch_size=3)
    with start(experiment, pool, {"actor_gen": ONE, "actor_inf": ONE}) as run:
        assert len(engines()) == 1
        steps = list(run.steps(2))  # it sleeps in between, and must keep its weights
    assert max(step.metrics["gap"] for step in steps) < 1e-4
    reference = plain.language_model(actor)
    for sample in steps[-1].samples.to_pylist():
        prompt, response = sample["prompt_ids"], sample["response_ids"]
        logits = reference(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1, : tiny.TOKENS]
        logits[:3, [tiny.EOS_ID, *GENERATION["stop_token_ids"]]] = -torch.inf
        assert (logits.topk(5).indices == torch.tensor(response)[:, None]).any(1).all()


def test_top_p_stop_strings_dynamic_sampling_and_an_evaluation_of_its_own(pool, actor):
    generation = GENERATION | {"top_k": 20, "top_p": 0.5, "stop": ["e", "t"], "max_new_tokens": 24}
    graph = rr.algorithms.dapo({"path": actor, "lr": 0.01}, [scores.every_third_row], generation)
    rows = [row | {"answer": number} for number, row in enumerate(PROMPTS)]
    evaluation = {"sets": {"held": rows}, "temperature": 0, "top_k": 0, "max_new_tokens": 40, "stop": []}
    experiment = rr.Experiment(graph, rows, batch_size=2, evaluation=evaluation)
    with start(experiment, pool, harness.one_device(experiment)) as run:
        steps = list(run.steps(2))
        # Its further rounds have had the weights, and the update has found them dropped, not moved to the host.
        engine = ray.get_actor(*engines())
        assert not ray.get(engine.__ray_call__.remote(lambda own: own._has_weights), timeout=60)
        evaluated = run.evaluate()
    assert max(step.metrics["logprob_gap"] for step in steps) < 1e-4
    assert steps[0].metrics["drawn_rows"] > 2 and "eval_reward/held" in evaluated
    samples, decode = [s for step in steps for s in step.samples.to_pylist()], tiny.tokenizer().decode
    assert not any({"e", "t"} & set(decode(sample["response_ids"][3:-1])) for sample in samples)
    assert any({"e", "t"} & set(decode(sample["response_ids"][-1:])) for sample in samples)


def test_an_engine_that_cannot_start_says_why(pool, actor, tmp_path):
    path = shutil.copytree(actor, tmp_path / "actor")
    config = Path(path, "config.json")
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"architectures": ["UnheardOfForCausalLM"]})
    )
    experiment = rr.Experiment(rr.algorithms.generate(str(path), GENERATION), PROMPTS, batch_size=3)
    with pytest.raises(RunError, match=r"(?s)vLLM engine on devices 0 failed to start.*UnheardOf"):
        start(experiment, pool, {"actor_gen": ONE})


def test_a_run_stops_if_vllm_has_other_weights(pool, actor):
    def send_other_weights(worker):
        real = worker._weights
        worker._weights = lambda replica: {name: 4 * tensor for name, tensor in real(replica).items()}

    graph = rr.algorithms.grpo(actor, [scores.vowels], GENERATION, max_staleness=1)
    experiment = rr.Experiment(graph, PROMPTS, batch_size=3)
    with start(experiment, pool, harness.one_device(experiment)) as run:
        ray.get(pool.workers[0].__ray_call__.remote(send_other_weights))
        try:
            with pytest.raises(RunError, match="the weights did not arrive in vLLM"):
                list(run.steps(2))
        finally:
            ray.get(pool.workers[0].__ray_call__.remote(lambda worker: delattr(worker, "_weights")))


def test_samples_move_between_engines_and_go_on_under_new_weights(pool, actor):
    generation = GENERATION | {"max_new_tokens": 100, "stop_token_ids": list(range(20, 28))}
    rewards = [{"function": scores.vowels, "chunk_size": 64, "processes": 1}]
    both = {"devices": "0-1", "dp": 2, "micro_batch_tokens": 512}
    pins = {"actor_gen": both | {"kv_cache_tokens": 1024}, "actor_train": both}

    graph = rr.algorithms.grpo({"path": actor, "lr": 0.01}, rewards, generation)
    experiment = rr.Experiment(graph, PROMPTS, batch_size=3, workload={"new_tokens": 35})
    tail = {"actor_gen": pins["actor_gen"] | {"tail_replicas": 1, "tail_share": 0.5}}
    with start(experiment, pool, pins | tail) as run:
        for step in run.steps(
            3
        ):  # each token, from either engine, has the log-prob that the trainer gives it
            assert step.metrics["logprob_gap"] < 1e-4 and len(step.samples) == 12
    assert [event.device for event in step.events if event.task == "actor_gen"] == [0, 1, 0, 0, 0, 0, 0]

    partial = generation | {"partial_rollouts": True}
    graph = rr.algorithms.grpo({"path": actor, "lr": 0}, rewards, partial, max_staleness=2)
    with start(rr.Experiment(graph, PROMPTS, batch_size=3), pool, pins) as run:
        steps = list(run.steps(4))
    assert max(step.metrics["logprob_gap"] for step in steps) < 1e-4
    assert steps[1].metrics["unfinished_samples"] > 0 and steps[-1].metrics["staleness"] > 0
    graph = rr.algorithms.dapo(
        {"path": actor, "lr": 0}, rewards, partial | {"weight_lag": 1}, max_staleness=2
    )
    experiment = rr.Experiment(graph, PROMPTS, batch_size=3, workload={"new_tokens": 35})
    with start(experiment, pool, pins | tail) as run:
        assert max(step.metrics["logprob_gap"] for step in run.steps(3)) < 1e-4
    for sample in steps[-1].samples.to_pylist():
        stopped = sample["response_ids"][-1] in [tiny.EOS_ID, *generation["stop_token_ids"]]
        assert sample["truncated"] != stopped and (stopped or len(sample["response_ids"]) == 100)


def test_episodes_go_on_from_its_prefix_cache_with_the_trainers_logprobs(pool, actor):
    generation = GENERATION | {
        "environment": "tests.episodes.games:Echo",
        "max_turn_tokens": 6,
        "max_new_tokens": 20,
    }
    graph = rr.algorithms.grpo({"path": actor, "lr": 0.01}, generation=generation | {"min_new_tokens": 9})
    experiment = rr.Experiment(graph, PROMPTS, batch_size=3)
    with start(experiment, pool, harness.one_device(experiment)) as run:
        for step in run.steps(3):
            assert (
                step.metrics["logprob_gap"] < 1e-4 and step.metrics["turns"] > 2 and step.metrics["grad_norm"]
            )


def test_an_fp8_cache_moves_the_logprobs_a_little_or_is_refused_without_avx512(pool, actor):
    graph = rr.algorithms.grpo(
        actor, [scores.vowels], GENERATION | {"engine": "auto", "kv_cache_dtype": "fp8"}
    )
    assert graph.definition.nodes["actor_train"].loss.importance_cap == 2
    experiment = rr.Experiment(graph, PROMPTS, batch_size=3)
    has_kernels = torch.backends.cpu.get_cpu_capability() != "AVX2"
    with (
        nullcontext() if has_kernels else pytest.raises(RunError, match="FP8 KV cache"),
        start(experiment, pool, harness.one_device(experiment)) as run,
    ):
        for step in run.steps(2):
            assert 1e-4 < step.metrics["logprob_gap"] < 0.2


def test_domains_keep_their_limits_and_a_judge_takes_turns_with_the_actor(pool, actor, tmp_path):
    judge = tiny.save_model(tmp_path / "judge", seed=4, **EVEN)
    greedy = {
        "judge": {"model": judge, "prompt": "{response}", "parameters": {"max_tokens": 6}},
        "max_failure_rate": 1,
    }
    domains = {
        "judged": {"train": PROMPTS, "rewards": [greedy, scores.vowels]},
        "short": {"train": PROMPTS, "generation": {"max_new_tokens": 3}},
        "echo": {
            "train": harness.PROMPTS,
            "generation": {"environment": "tests.episodes.games:Echo"},
            "rewards": [],
        },
    }
    graph = rr.algorithms.grpo({"path": actor, "lr": 0.01}, [scores.vowels], GENERATION, domains=domains)
    experiment = rr.Experiment(graph, batch_size=3)
    with start(experiment, pool, {"actor_gen": ONE, "judge_gen": ONE, "actor_train": ONE}) as run:
        assert run.plan.engines == {"actor_gen": "vllm", "judge_gen": "vllm"}
        steps = list(run.steps(2))
    assert [step.metrics["domain/short/max_response_tokens"] for step in steps] == [3, 3]
    assert max(step.metrics["domain/judged/max_response_tokens"] for step in steps) > 3
    assert max(step.metrics["logprob_gap"] for step in steps) < 1e-4
    model, tokenizer = plain.language_model(judge), tiny.tokenizer()
    for sample in steps[-1].samples.to_pylist():
        if sample["domain"] == "judged":
            asked = [{"role": "user", "content": sample["response"]}]
            ids = torch.tensor(
                [tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]]
            )
            unknown = list(range(tiny.TOKENS, tiny.EMBEDDING_ROWS))
            answer = model.generate(ids, max_new_tokens=6, do_sample=False, suppress_tokens=unknown)[
                0, ids.shape[1] :
            ]
            verdict = json.loads(sample["reward_extras"])["judge"]["verdict"]
            assert verdict == tokenizer.decode(answer).removesuffix(tiny.EOS)
