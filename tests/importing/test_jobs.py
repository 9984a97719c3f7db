"""The job that a command line gives, and the settings that are refused."""

import json
import os
from pathlib import Path

import pytest
import yaml

import rlhf_ray as rr
from rlhf_ray.importing.command import import_job
from rlhf_ray.jobfile import load_job
from rlhf_ray.util.trees import flatten

from .. import tiny
from .jobs import imported, words_of

TOOLS = "A.rollout.multi_turn.enable=True A.rollout.multi_turn.tool_config_path=tools.yaml"
OVERLONG = (
    "reward_model.reward_manager=dapo +reward_model.reward_kwargs.overlong_buffer_cfg.enable=True "
    "+reward_model.reward_kwargs.overlong_buffer_cfg.len=100 "
    "+reward_model.reward_kwargs.overlong_buffer_cfg.penalty_factor=2"
)
CARRIED = [
    (
        "verl",
        "",
        {"batch_size": 1024, "algorithm.minibatches": 4, "epochs": 30, "algorithm.importance_cap": 0},
    ),
    ("verl", "", {"models.actor.lr": 1e-6, "models.actor.weight_decay": 0.01, "evaluation.temperature": 0}),
    ("verl", "A.rollout.top_p=0.9", {"generation.top_p": 0.9, "evaluation.top_p": 1}),
    ("verl", "trainer.total_training_steps=7 trainer.total_epochs=2", {"steps": 7, "epochs": 2}),
    ("verl", "A.rollout.response_length=99", {"generation.max_new_tokens": 99}),
    ("verl", "A.rollout.max_model_len=600", {"generation.max_total_tokens": 600}),
    ("verl", "A.rollout.max_model_len=1024", {"generation.max_total_tokens": None}),
    ("verl", "algorithm.filter_groups.enable=True", {"whole_batches": True}),
    (
        "openrlhf",
        "--data.max_samples 5 --eval.dataset a.jsonl",
        {"data.max_rows": 5, "evaluation.max_rows": 5},
    ),
    (
        "openrlhf",
        "--reward.remote_url http://host:5000/get_reward_v2",
        {"rewards.0.url": "http://host:5000/get_reward_v2"},
    ),
    (
        "openrlhf",
        "--train.agent_func_path agent.py --rollout.max_new_tokens 2000",
        {
            "generation.max_turn_tokens": None,
            "data.max_prompt_tokens": 48,
            "generation.max_total_tokens": 2048,
        },
    ),
    ("trl", "--accelerate_config single_gpu", {"batch_size": 1, "cluster.devices_per_node": 1}),
    ("verl", "data.prompt_key=question", {"data.columns.prompt": "question"}),
    ("verl", "A.actor.grad_clip=0.5", {"models.actor.max_grad_norm": 0.5}),
    ("verl", "A.model.lora_rank=8", {"models.actor.lora.rank": 8, "models.actor.lora.alpha": 16}),
    (
        "verl",
        "trainer.save_freq=5 trainer.max_actor_ckpt_to_keep=3",
        {"checkpoint_every": 5, "keep_checkpoints": 3},
    ),
    (
        "verl",
        "+data.apply_chat_template_kwargs.enable_thinking=False",
        {"data.chat_template_kwargs.enable_thinking": False},
    ),
    ("verl", "reward_model.enable=True reward_model.model.path=some/rm", {"rewards.0.model": "some/rm"}),
    ("verl", f"{OVERLONG} +reward_model.reward_kwargs.max_resp_len=512", {"algorithm.overlong_tokens": 100}),
    # The penalty starts at 300 tokens, and rises by 2 in each 100 until the 512th.
    ("verl", f"{OVERLONG} +reward_model.reward_kwargs.max_resp_len=400", {"algorithm.overlong_scale": 4.24}),
    (
        "verl",
        "algorithm.filter_groups.enable=True algorithm.filter_groups.metric=acc",
        {"algorithm.filter_on": "acc"},
    ),
    (
        "verl",
        f"{TOOLS} A.rollout.multi_turn.max_user_turns=2",
        {"generation.max_turns": 3, "generation.max_episode_tokens": 512},
    ),
    (
        "verl",
        "--config-name ppo_megatron_trainer A.actor.optim.lr_decay_style=cosine A.actor.optim.min_lr=1e-7",
        {"models.actor.schedule": "cosine", "models.actor.min_lr_ratio": 0.1},
    ),
    (
        "verl",
        "algorithm.adv_estimator=gae algorithm.use_kl_in_reward=True algorithm.kl_ctrl.type=adaptive "
        "critic.model.path=a/b",
        {
            "algorithm.kl_coef": 0.001,
            "algorithm.kl_target": 0.1,
            "algorithm.value_clip": 0.5,
            "models.critic.path": "a/b",
        },
    ),
    (
        "verl",
        "algorithm.adv_estimator=gae",
        {"algorithm.kl_coef": 0, "algorithm.reward_clip": None, "algorithm.max_ratio": None},
    ),
    (
        "openrlhf",
        "",
        {"algorithm.minibatches": 32, "algorithm.kl_coef": 0.01, "models.critic.lr": 9e-6, "seed": 42},
    ),
    (
        "openrlhf",
        "",
        {"models.actor.schedule": "cosine", "models.actor.warmup_ratio": 0.03, "models.actor.betas.1": 0.95},
    ),
    ("openrlhf", "", {"generation.max_total_tokens": 2048, "data.columns.prompt": "input"}),
    ("openrlhf", "--rollout.max_new_tokens=300", {"generation.max_new_tokens": 300, "data.max_tokens": 2048}),
    (
        "openrlhf",
        "--eval.dataset a/b --eval.steps -1",
        {"data.eval": "a/b:train", "evaluation.samples_per_prompt": 4},
    ),
    (
        "openrlhf",
        "--data.prompt_dataset a/b,c/d --data.prompt_probs 0.3,0.7",
        {"data.train.1": "c/d", "data.weights.1": 0.7},
    ),
    ("openrlhf", "--train.async_enable", {"algorithm.max_staleness": 1, "cluster.nodes": 2}),
    (
        "trl",
        "",
        {"batch_size": 1, "epochs": 3, "models.actor.schedule": "linear", "generation.max_new_tokens": 512},
    ),
    (
        "trl",
        "--nproc_per_node 4 --nnodes 2 --gradient_accumulation_steps 2 --steps_per_generation 8 --max_steps 400",
        {
            "batch_size": 64,
            "algorithm.minibatches": 4,
            "steps": 100,
            "checkpoint_every": 125,
            "cluster.nodes": 2,
        },
    ),
    (
        "trl",
        "--use_vllm",
        {
            "algorithm.importance_cap": 3,
            "algorithm.importance_level": "sequence",
            "algorithm.importance_floor": 0,
        },
    ),
    ("trl", "--use_vllm --no_vllm_importance_sampling_correction", {"algorithm.importance_cap": 0}),
    (
        "trl",
        "--use_peft --lora_dropout 0.0",
        {"models.actor.lora.alpha": 32, "models.actor.lora.targets.1": "v_proj"},
    ),
    (
        "trl",
        """--chat_template_kwargs '{"enable_thinking": false}'""",
        {"data.chat_template_kwargs.enable_thinking": False},
    ),
    (
        "trl",
        "--dataset_name a/b --dataset_config main --eval_strategy steps",
        {"data.eval": "a/b:main:test", "eval_every": 10},
    ),
]
REFUSED = [
    ("verl", "algorithm.adv_estimator=gpg", "algorithm.adv_estimator=gpg"),
    ("verl", "A.rollout.n=1", "actor_rollout_ref.rollout.n"),
    ("verl", "trainer.critic_warmup=10", "trainer.critic_warmup"),
    ("verl", "A.actor.ppo_mini_batch_size=100", "ppo_mini_batch_size=100: It must divide the 1,024"),
    ("verl", "A.actor.optim.lrr=1", "Did you mean actor_rollout_ref.actor.optim.lr?"),
    ("verl", "+A.actor.optim.override_optimizer_config.amsgrad=True", "amsgrad"),
    ("verl", "+A.rollout.engine_kwargs.vllm.hf_overrides.rope_theta=1", "rope_theta"),
    (
        "verl",
        "+A.model.override_config.max_position_embeddings=9 data.max_response_length=50000",
        "max_position_embeddings",
    ),
    ("verl", "A.model.path=Qwen/Qwen2.5-VL-7B-Instruct A.model.lora_rank=8", "exclude_modules"),
    ("verl", "A.actor.use_kl_loss=True algorithm.use_kl_in_reward=True", "use_kl_in_reward"),
    ("verl", "A.rollout.multi_turn.enable=True data.truncation=right", "data.truncation"),
    ("verl", "A.actor.optim.lr=fast", "actor_rollout_ref.actor.optim.lr"),
    ("verl", "A.actor.optim.lr=${oc.env:NO_SUCH_VARIABLE}", "NO_SUCH_VARIABLE"),
    ("verl", "A.actor.clip_ratio_c=0.5", "comes from actor_rollout_ref.actor.clip_ratio_c"),
    ("verl", "--config-name missing", "missing.yaml cannot be read"),
    ("verl", "python3", "name=value"),
    ("openrlhf", "--algo.advantage.estimator group_norm", "--algo.kl.init_coef, which is 0.01 by default"),
    ("openrlhf", "--reward.stop_properly_penalty_coef 0", "--reward.stop_properly_penalty_coef"),
    ("openrlhf", "--actor.optim muon", "--actor.optim"),
    ("openrlhf", "--data.input_template 'User: {}'", "--data.input_template"),
    ("trl", "--use_peft", "--lora_dropout, which is 0.05 by default"),
    ("trl", "--loss_type vespo", "--loss_type"),
    ("trl", "--num_train_epochs 0.5", "--num_train_epochs"),
    ("trl", "--num_generations 3", "--num_generations"),
    ("trl", "--repetition_penalty 1.1 --min_p 0.1", "--min_p"),
    ("verl", "+trainer.v1.sync.parameter_sync_step=4", "parameter_sync_step"),
    ("verl", "trainer.use_v1=false data.gen_batch_size=256", "data.gen_batch_size"),
    ("verl", "+A.actor.fsdp_config.mixed_precision.param_dtype=fp16", "param_dtype"),
    ("openrlhf", "--data.prompt_dataset a.jsonl,b.jsonl --data.max_samples 5", "--data.max_samples"),
    ("openrlhf", "--rollout.max_new_tokens 2048", "--rollout.max_new_tokens"),
    ("trl", "--mixed_precision fp16", "--mixed_precision"),
    ("trl", "--num_train_epochs inf", "--num_train_epochs"),
    (
        "trl",
        """--accelerator_config '{"gradient_accumulation_kwargs": {"num_steps": 4}}'""",
        "--accelerator_config",
    ),
    ("trl", "--invented 1", "--invented"),
]


@pytest.mark.parametrize(("peer", "more", "wanted"), CARRIED)
def test_a_setting_is_carried_over(peer, more, wanted, tmp_path):
    found = dict(flatten(imported(tmp_path, peer, more).model_dump(mode="json")))
    assert {key: found[key] for key in wanted} == pytest.approx(wanted)


@pytest.mark.parametrize(("peer", "more", "name"), REFUSED)
def test_what_we_cannot_honour_is_refused_by_name(peer, more, name, run):
    status, said = run("import", peer, "--out", "job.yaml", *words_of(peer, more))
    assert status == 2 and name in said
    assert not Path("job.yaml").exists()


@pytest.mark.parametrize(
    ("peer", "more"),
    [
        (
            "verl",
            "A.rollout.tensor_model_parallel_size=4 trainer.log_val_generations=3 "
            "A.actor.entropy_coeff=0 critic.optim.lr=1",
        ),
        ("openrlhf", "--ds.zero_stage 3 --ckpt.save_hf --train.max_epochs 1"),
        ("trl", "--vllm_gpu_memory_utilization 0.5 --log_completions --epsilon 0.2"),
    ],
)
def test_the_job_names_every_setting_that_was_given(peer, more, run):
    words = words_of(peer, more)
    assert run("import", peer, "--out", "job.yaml", "--no-quote", *words)[0] == 0
    text = Path("job.yaml").read_text()
    names = [word.partition("=")[0] for word in words if "=" in word or word.startswith("--")]
    assert [name for name in names if name not in text] == []
    planned = " ".join(text.partition("The planner now decides these")[2].partition("\n\n")[0].split())
    assert more.replace("A.", "actor_rollout_ref.").split()[0].partition("=")[0] in planned


def test_an_existing_file_is_left_as_it_is(run):
    Path("job.yaml").write_text("mine")
    Path("link.yaml").symlink_to("nowhere.yaml")
    for name in ("job.yaml", "link.yaml"):
        status, said = run("import", "verl", "--out", name, *words_of("verl"))
        assert status == 2 and f"{name} exists" in said
    assert Path("job.yaml").read_text() == "mine" and not Path("nowhere.yaml").exists()


@pytest.mark.parametrize(
    ("peer", "more"),
    [
        ("verl", "custom_reward_function.path=r.py +custom_reward_function.reward_kwargs.api_key=SECRET"),
        ("verl", "custom_reward_function.path=r.py +custom_reward_function.reward_kwargs.judge=sk-SECRET"),
        ("verl", "reward.sandbox_fusion.url='\"https://box.example/run?token=SECRET\"'"),
        ("verl", "+ray_kwargs.ray_init.runtime_env.env_vars.WANDB_API_KEY=SECRET"),
        ("verl", "+trainer.wandb_key=SECRET"),
        ("openrlhf", "--logger.wandb.key SECRET"),
        ("openrlhf", "--reward.remote_url http://me:SECRET@host/get_reward"),
        ("trl", "--hub_token SECRET --push_to_hub"),
    ],
)
def test_a_key_is_neither_written_nor_shown(peer, more, run):
    secret = "a81b7c6d5e4f3a2b1c0d"
    status, said = run(
        "import", peer, "--out", "job.yaml", "--no-quote", *words_of(peer, more.replace("SECRET", secret))
    )
    assert status == (2 if "wandb_key" in more else 0) and secret not in said
    assert status or secret not in Path("job.yaml").read_text()


@pytest.mark.parametrize(
    ("given", "is_secret"),
    [
        ("password=12345678", True),
        ("openai_key=AIzaSyAbcdefGhijk_lmnop-qrstUVWXyz", True),
        ("auth=alice:hunter2", True),
        ("db_pwd=hunter2", True),
        ("headers.X-Team=hunter2", True),
        ("judge=3f2a9c1e-0000-4000-8000-00000000abcd", True),
        ("answer_key=reward_model.ground_truth", False),
        ("max_tokens=12345678", False),
    ],
)
def test_a_rewards_argument_is_kept_out_if_it_may_be_a_key(given, is_secret, tmp_path):
    more = f"custom_reward_function.path=r.py +custom_reward_function.reward_kwargs.{given}"
    import_job("verl", words_of("verl", more), tmp_path / "job.yaml")
    assert (given.partition("=")[2] not in (tmp_path / "job.yaml").read_text()) == is_secret


def test_a_variable_that_verl_gives_a_reward_stays_a_variable(tmp_path):
    more = "custom_reward_function.path=r.py +custom_reward_function.reward_kwargs.judge=${oc.env:MINE}"
    os.environ["MINE"] = "hunter2"
    import_job("verl", words_of("verl", more), tmp_path / "job.yaml")
    assert "hunter2" not in (tmp_path / "job.yaml").read_text()
    assert load_job(tmp_path / "job.yaml").rewards[0].kwargs == {"judge": "hunter2"}


def test_a_deepspeed_config_with_a_schedule_of_its_own_is_refused(tmp_path):
    file = tmp_path / "ds.json"
    file.write_text(json.dumps({"optimizer": {"type": "AdamW", "params": {"lr": "auto"}}}))
    assert imported(tmp_path, "trl", f"--deepspeed {file}").models["actor"].schedule == "linear"
    file.write_text(json.dumps({"optimizer": None, "scheduler": {"type": "WarmupLR"}}))
    with pytest.raises(rr.JobError, match=r"scheduler\.type"):
        imported(tmp_path, "trl", f"--deepspeed {file}")


def test_a_key_reaches_the_reward_through_its_variable(tmp_path):
    kwargs = "{api_key:abc123xyz,model:Qwen2.5-7B-Instruct}"
    more = f"custom_reward_function.path=r.py +custom_reward_function.reward_kwargs={kwargs}"
    import_job("verl", words_of("verl", more), tmp_path / "job.yaml")
    os.environ["REWARD_API_KEY"] = "another"
    assert load_job(tmp_path / "job.yaml").rewards[0].kwargs == {
        "api_key": "another",
        "model": "Qwen2.5-7B-Instruct",
    }


@pytest.mark.parametrize(
    "text", ["a\nsteps: 1", "a\u2028steps: 1 # b", "${env:HOME}", "1e5", "no", "é: [", " a "]
)
def test_a_users_text_stays_text(text, tmp_path):
    words = [
        *words_of("trl"),
        "--report_to",
        "wandb",
        "--run_name",
        text,
        "--chat_template_kwargs",
        json.dumps({text: text}),
    ]
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({f"logging_{text}": 1}))
    import_job(
        "trl",
        [*words, *["--config", str(tmp_path / "config.yaml")] * ("\n" not in text)],
        tmp_path / "job.yaml",
    )
    job = load_job(tmp_path / "job.yaml")
    assert job.trackers["wandb"]["name"] == text and job.data.chat_template_kwargs == {text: text}
    assert job.steps is None


def test_paths_mean_the_same_from_a_job_in_another_folder(run, tmp_path):
    Path("models/mine").mkdir(parents=True)
    Path("my_rewards.py").touch()
    more = "--model_name_or_path models/mine --reward_funcs my_rewards.right package.other --output_dir out"
    for name in ("job.yaml", "deep/er/job.yaml"):
        assert run("import", "trl", "--out", name, "--no-quote", *words_of("trl", more))[0] == 0
        job = load_job(name)
        assert [job.models["actor"].path, job.data.train, job.output] == [
            str(tmp_path / each) for each in ("models/mine", "rows.jsonl", "out")
        ]
        assert [reward.function for reward in job.rewards] == [
            f"{tmp_path}/my_rewards.py:right",
            "package:other",
        ]


def test_a_folder_with_the_peers_checkpoints_is_not_taken_over(run, tmp_path):
    Path("saved/global_step_5").mkdir(parents=True)
    status, said = run(
        "import",
        "verl",
        "--out",
        "job.yaml",
        "--no-quote",
        *words_of("verl", "trainer.default_local_dir=saved"),
    )
    assert status == 0 and "starts afresh" in said
    assert load_job("job.yaml").output == str(tmp_path / "saved/rlhf-ray")


def test_a_config_file_gives_way_to_the_command_line(tmp_path):
    (tmp_path / "base.yaml").write_text(
        "defaults: [ppo_megatron_trainer, _self_]\ndata: {train_batch_size: 512, seed: 3}"
    )
    (tmp_path / "mine.yaml").write_text(
        "hydra: {searchpath: [x]}\ndefaults: [base]\ndata: {seed: 4, max_prompt_length: 9}"
    )
    job = imported(tmp_path, "verl", f"--config-path={tmp_path} --config-name mine data.max_prompt_length=10")
    assert (job.batch_size, job.seed, job.data.max_prompt_tokens) == (512, 4, 10)

    (tmp_path / "trl.yaml").write_text("learning_rate: 2e-5\nbeta: 0.1\nnum_processes: 2\nenv: {A: b}")
    job = imported(tmp_path, "trl", f"--config {tmp_path}/trl.yaml --beta 0.2")
    assert (job.models["actor"].lr, job.algorithm.kl_coef) == (2e-5, 0.2)


def test_openrlhfs_flat_flags_give_the_job_of_its_dotted_ones(tmp_path):
    flat = (
        "--pretrain Qwen/Qwen3-8B --remote_rm_url reward.py --prompt_data rows.jsonl --n_samples_per_prompt 4 "
        "--vllm_num_engines 8 --colocate_all_models --bf16 --flash_attn --l2 0.1 --generate_max_len 300"
    )
    import_job("openrlhf", flat.split(), tmp_path / "flat.yaml")
    dotted = "--actor.adam.weight_decay 0.1 --critic.adam.weight_decay 0.1 "
    dotted += "--rollout.max_new_tokens 300 --data.max_len 1324"
    job = imported(tmp_path, "openrlhf", dotted)
    assert load_job(tmp_path / "flat.yaml").model_dump() == job.model_dump()
    assert "default for --actor_learning_rate" in (tmp_path / "flat.yaml").read_text()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tabs.json", b'{\r\n\t"beta": 0.25,\r\n\t"torch_dtype": "bfloat16"\r\n}'),
        ("marked.yaml", "beta: 0.25\r\n".encode("utf-8-sig")),
        ("wandb.yaml", b"wandb_version: 1\n_wandb: {value: {cli: 1}}\nbeta: {desc: null, value: 0.25}"),
    ],
)
def test_a_config_is_read_as_people_save_it(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert imported(tmp_path, "trl", f"--config {tmp_path / name}").algorithm.kl_coef == 0.25


def test_a_kl_weight_that_verl_no_longer_uses_is_pointed_out(run):
    words = words_of("verl", "algorithm.kl_ctrl.kl_coef=0.001")
    assert "The job has no KL term" in run("import", "verl", "--out", "job.yaml", "--no-quote", *words)[1]


def test_a_config_that_includes_itself_is_refused(tmp_path):
    (tmp_path / "mine.yaml").write_text("defaults: [mine]")
    with pytest.raises(rr.JobError, match="includes itself"):
        imported(tmp_path, "verl", f"{tmp_path}/mine.yaml")


def test_a_tower_is_trained_where_the_peer_trains_it(tmp_path):
    for name, config in {"text": tiny.config("llama").to_dict(), "sees": {"vision_config": {}}}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))

    def trains(more):
        return imported(tmp_path, "verl", f"A.model.path={tmp_path}/{more}").models["actor"].train_vision

    assert [trains("text"), trains("sees"), trains("absent")] == [False, True, "auto"]
    assert trains("sees A.actor.freeze_vision_tower=True") is False
