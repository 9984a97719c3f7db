"""Our tables of defaults, and the jobs that follow from them, against the installed verl and OpenRLHF."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from rlhf_ray.importing.command import import_job
from rlhf_ray.importing.flags import flatten_sections
from rlhf_ray.importing.openrlhf.flat_flags import NEW_NAMES
from rlhf_ray.importing.openrlhf.table import TABLE as OPENRLHF
from rlhf_ray.importing.verl.arguments import read_arguments
from rlhf_ray.importing.verl.table import TABLE as VERL
from rlhf_ray.jobfile import load_job

from ..algorithms.test_peers import ANSWERS
from ..episodes.hubs.peers import folder_of
from .jobs import advantages_of, imported, loss_and_gradient, words_of

pytestmark = pytest.mark.slow

KL_LOSS = "A.actor.use_kl_loss=True A.actor.kl_loss_coef=0.3"
VERL_CASES = {
    "defaults": "",
    "k3 in the loss": f"{KL_LOSS} A.actor.entropy_coeff=0.02 A.actor.optim.lr_warmup_steps=3",
    "k2 by samples": f"{KL_LOSS} A.actor.kl_loss_type=mse A.actor.loss_agg_mode=seq-mean-token-mean",
    "dapo": "A.actor.clip_ratio_high=0.28 A.actor.clip_ratio_c=10 A.actor.optim.lr_warmup_steps_ratio=0.27",
    "clip_ratio alone": "A.actor.clip_ratio=0.5",
    "clip_ratio in force": "A.actor.clip_ratio=0.5 A.actor.clip_ratio_low=null A.actor.clip_ratio_high=null",
    "dr_grpo": "algorithm.norm_adv_by_std_in_grpo=False A.actor.loss_agg_mode=seq-mean-token-sum-norm "
    "data.max_response_length=6",
    "sum": "A.actor.loss_agg_mode=seq-mean-token-sum A.actor.optim.lr_scheduler_type=cosine "
    "A.actor.optim.min_lr_ratio=0.1 A.actor.optim.lr_warmup_steps=4",
    "gspo": "A.actor.policy_loss.loss_mode=gspo A.actor.loss_agg_mode=seq-mean-token-mean",
    "cispo": "A.actor.policy_loss.loss_mode=cispo A.actor.clip_ratio_low=10",
    "sapo": "A.actor.policy_loss.loss_mode=sapo A.actor.tau_neg=1.3",
    "gmpo": "A.actor.policy_loss.loss_mode=geo_mean A.actor.clip_ratio_low=0.4 A.actor.clip_ratio_high=0.3",
    "dppo": "A.actor.policy_loss.loss_mode=dppo_tv A.actor.clip_ratio_low=0.01 A.actor.clip_ratio_high=0.02",
    "rloo": "algorithm.adv_estimator=rloo algorithm.use_kl_in_reward=True algorithm.kl_ctrl.kl_coef=0.2",
    "reinforce++ baseline": "algorithm.adv_estimator=reinforce_plus_plus_baseline",
    "capped weights": "algorithm.rollout_correction.rollout_is=token "
    "algorithm.rollout_correction.rollout_is_threshold=1.2",
    "masked weights": "algorithm.rollout_correction.rollout_is=token "
    "algorithm.rollout_correction.rollout_is_threshold='\"0.7_1.4\"'",
    "ppo": "algorithm.adv_estimator=gae",
    "ppo with k3 in the loss": f"algorithm.adv_estimator=gae {KL_LOSS}",
}
ENGINES = {"dp": [], "megatron": ["model_engine=megatron"], "veomni": ["model_engine=veomni"]}
AS_SCRIPTS_WRITE = [
    "data.train_files=['/data/a b.parquet', \"/data/c,d.parquet\"]",
    "data.val_files=[/data/e.parquet,/data/f.parquet]",
    "actor_rollout_ref.actor.optim.lr=5e-7",
    "actor_rollout_ref.actor.optim.betas=[0.9, 0.98]",
    "data.truncation='left'",
    "data.shuffle=false",
    "data.seed=null",
    "data.max_prompt_length=${data.max_response_length}",
    "data.max_response_length=4_096",
    "trainer.experiment_name=${trainer.project_name}-007",
    "trainer.project_name=007",
    "++data.apply_chat_template_kwargs={enable_thinking:False,effort:'a: b'}",
    "+reward.custom_reward_function.reward_kwargs.weights=[1,2.,x]",
    "actor_rollout_ref.model.exclude_modules='.*visual.*'",
    'actor_rollout_ref.model.custom_chat_template="{% for m in messages %}{{ m.content }}\n{% endfor %}"',
    "trainer.default_local_dir=",
]
IN_LOSS = "--algo.advantage.estimator group_norm --algo.kl.use_loss --algo.kl.init_coef 0.3"
CORRECTED = "--algo.advantage.is_correction_level token --algo.advantage.is_correction_threshold 0.8 1.3"
OPENRLHF_CASES = {
    "defaults": "",
    "k3": f"{IN_LOSS} --algo.kl.estimator k3 --actor.eps_clip_low_high 0.2 0.27 --actor.dual_clip 2",
    "k2 by samples": f"{IN_LOSS} --algo.kl.estimator k2 --actor.loss_agg_mode seq-mean-token-mean",
    "gspo": f"{IN_LOSS} --actor.policy_loss_type gspo",
    "masked weights": CORRECTED,
    "clamped weights": f"{CORRECTED} --algo.advantage.is_correction_mode clip",
}


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    file = tmp_path_factory.mktemp("peers") / "answers.json"
    request = {
        "flat openrlhf": f"{folder_of('flat_openrlhf')}/openrlhf",
        "given": ANSWERS["given"],
        "verl": {name: words_of("verl", more) for name, more in VERL_CASES.items()},
        "verl configs": ENGINES
        | {"as scripts write": AS_SCRIPTS_WRITE}
        | {f"job on {name}": [*words_of("verl"), *words] for name, words in ENGINES.items()},
        "openrlhf": {name: words_of("openrlhf", more) for name, more in OPENRLHF_CASES.items()},
    }
    subprocess.run(
        [sys.executable, Path(__file__).with_name("peer_answers.py"), file],
        input=json.dumps(request),
        text=True,
        env=os.environ | {"PYTHONPATH": folder_of("trainers")},
        check=True,
        timeout=300,
    )
    return json.loads(file.read_text())


def assert_same_loss(job, wanted):
    value, gradient = loss_and_gradient(job)
    assert value == pytest.approx(wanted[0], rel=1e-4)
    assert gradient == pytest.approx(wanted[1], rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("engine", ENGINES)
def test_our_defaults_are_those_of_verl(engine, answers):
    theirs = dict(flatten_sections(answers["verl configs"][engine]))
    ours = read_arguments(ENGINES[engine]).defaults
    ours |= {
        name: each.values[0] for name, each in VERL.unsupported.items() if not name.endswith(".optimizer")
    }
    shared = ours.keys() & theirs.keys()
    assert {name: ours[name] for name in shared} == {name: theirs[name] for name in shared}


def test_verl_has_each_setting_that_we_read(answers):
    theirs = {name for engine in ENGINES for name, _ in flatten_sections(answers["verl configs"][engine])}
    assert VERL.defaults.keys() - theirs == set()


def test_values_are_read_as_hydra_reads_them(answers):
    theirs = dict(flatten_sections(answers["verl configs"]["as scripts write"]))
    ours = read_arguments(AS_SCRIPTS_WRITE).given
    assert len(ours) == len(AS_SCRIPTS_WRITE) + 1
    assert ours == {name: theirs[name] for name in ours}


@pytest.mark.parametrize("engine", ENGINES)
def test_a_resolved_config_gives_the_job_of_its_arguments(engine, answers, tmp_path):
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(answers["verl configs"][f"job on {engine}"]))
    import_job("verl", [str(tmp_path / "config.yaml")], tmp_path / "from_file.yaml")
    from_arguments = imported(tmp_path, "verl", " ".join(ENGINES[engine]))
    assert load_job(tmp_path / "from_file.yaml").model_dump() == from_arguments.model_dump()
    assert len((tmp_path / "from_file.yaml").read_text().splitlines()) < 170


def test_verls_own_unresolved_config_imports(tmp_path):
    config = Path(folder_of("trainers"), "verl/trainer/config/_generated_ppo_megatron_trainer.yaml")
    job = imported(tmp_path, "verl", f"{config} data.max_response_length=77")
    assert job.generation.max_new_tokens == 77


@pytest.mark.parametrize("case", VERL_CASES)
def test_a_job_from_verl_has_its_loss_advantages_and_rates(case, answers, tmp_path):
    job = imported(tmp_path, "verl", VERL_CASES[case])
    wanted = answers["verl"][case]
    assert_same_loss(job, wanted["loss"])
    assert [job.models["actor"].lr_at(step, 20) for step in range(1, 21)] == pytest.approx(
        wanted["rates"], abs=1e-15
    )
    if wanted["advantages"]:
        # verl's variance over tokens has Bessel's correction, which vanishes in a real step.
        correction = (31 / 30) ** 0.5 if case == "reinforce++ baseline" else 1
        assert advantages_of(job) == pytest.approx(
            [each * correction for each in wanted["advantages"]], rel=2e-5
        )


def test_our_defaults_are_those_of_openrlhf(answers):
    ours = OPENRLHF.defaults | {name: each.values[0] for name, each in OPENRLHF.unsupported.items()}
    assert ours == {name: answers["openrlhf defaults"][name] for name in ours}


def test_every_flag_of_openrlhf_has_a_fate(answers):
    others = answers["openrlhf defaults"].keys() - OPENRLHF.defaults.keys() - OPENRLHF.unsupported.keys()
    assert [
        name for name in others if not (OPENRLHF.planned.fullmatch(name) or OPENRLHF.idle.fullmatch(name))
    ] == []


def test_every_flat_flag_of_openrlhf_has_a_new_name_with_the_same_default(answers):
    old = answers["flat openrlhf defaults"]
    new = answers["openrlhf defaults"]
    assert old.keys() - NEW_NAMES.keys() == {"local_rank", "use_ms", "actor_init_on_gpu", "perf", "ptx_coef"}
    pairs = [(flat, dotted) for flat, names in NEW_NAMES.items() for dotted in names.split()]
    differing = {flat for flat, dotted in pairs if old[flat] != new.get(dotted, "gone")}
    assert differing - {"wandb_run_name"} == {
        "micro_rollout_batch_size",
        "micro_train_batch_size",
        # Release 0.11.0 still has these.
        "enable_vllm_is_correction",
        "vllm_is_correction_type",
    }


@pytest.mark.parametrize("case", OPENRLHF_CASES)
def test_a_job_from_openrlhf_has_its_loss(case, answers, tmp_path):
    assert_same_loss(imported(tmp_path, "openrlhf", OPENRLHF_CASES[case]), answers["openrlhf"][case]["loss"])


def test_verls_own_scores_need_none_of_its_dependencies(tmp_path):
    (tmp_path / "verl").symlink_to(Path(folder_of("trainers"), "verl"))
    code = (
        "import sys; from rlhf_ray.rewards.verl_scores import compute_score as score;"
        "print(score('openai/gsm8k', 'So #### 72', '72'), score('openai/gsm8k', '#### 7', '72'),"
        "score('DigitalLearningGmbH/MATH-lighteval', r'\\boxed{\\frac12}', r'\\frac{1}{2}'), 'torch' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True, timeout=60)
    assert printed.split() == ["1.0", "0.0", "1.0", "False"]
