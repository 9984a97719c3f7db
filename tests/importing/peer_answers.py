"""What verl and OpenRLHF themselves make of some command lines. It runs with their folder first on the path.

Standard input has the tensors and the command lines as JSON, and the file that the argument names gets the answers.
"""

import argparse
import ast
import itertools
import json
import sys
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import torch
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf
from verl.trainer.ppo import core_algos
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_weights
from verl.utils import torch_functional
from verl.utils.config import omega_conf_to_dataclass

REQUEST = json.load(sys.stdin)
GIVEN = {name: torch.tensor(values) for name, values in REQUEST["given"].items()}
MASK = GIVEN["mask"]
STEPS = 20
OPENRLHF = Path(find_spec("openrlhf").submodule_search_locations[0])


def with_gradient(loss):
    logprobs = GIVEN["logprobs"].clone().requires_grad_()
    value = loss(logprobs)
    return value.item(), (torch.autograd.grad(value, logprobs)[0] * MASK).flatten().tolist()


def verl_config(words):
    with initialize_config_module("verl.trainer.config", version_base=None):
        return compose("ppo_trainer", words)


def verl_loss(config):
    """As `ppo_loss` puts the terms together."""
    actor = omega_conf_to_dataclass(
        OmegaConf.merge(
            config, {"actor_rollout_ref": {"actor": {"use_dynamic_bsz": True}}}
        ).actor_rollout_ref.actor
    )
    correction = config.algorithm.rollout_correction
    weights = None
    if correction.rollout_is:
        log_ratio = GIVEN["old"] - GIVEN["sampled"]
        bounds = (correction.rollout_is, correction.rollout_is_threshold)
        weights = compute_rollout_correction_weights(log_ratio, MASK.float(), *bounds)[0]
    policy_loss = core_algos.get_policy_loss_fn(actor.policy_loss.loss_mode)
    mode = actor.loss_agg_mode

    def loss(logprobs):
        total = policy_loss(
            GIVEN["old"], logprobs, GIVEN["advantages"][:, None] * MASK, MASK, mode, actor, weights
        )[0]
        total = total - actor.entropy_coeff * core_algos.agg_loss(GIVEN["entropy"], MASK, mode)
        if actor.use_kl_loss:
            kl = core_algos.kl_penalty(logprobs, GIVEN["ref"], actor.kl_loss_type)
            total = total + actor.kl_loss_coef * core_algos.agg_loss(kl, MASK, mode)
        return total

    return with_gradient(loss)


def verl_advantages(algorithm):
    if algorithm.adv_estimator == "gae":
        return None
    rewards = torch.zeros(MASK.shape)
    rewards[:, 0] = GIVEN["rewards"]
    if algorithm.use_kl_in_reward:
        kl = core_algos.kl_penalty(GIVEN["old"], GIVEN["ref"], algorithm.kl_penalty)
        rewards -= algorithm.kl_ctrl.kl_coef * kl * MASK
    options = (
        {"norm_adv_by_std_in_grpo": algorithm.norm_adv_by_std_in_grpo}
        if algorithm.adv_estimator == "grpo"
        else {}
    )
    estimate = core_algos.get_adv_estimator_fn(algorithm.adv_estimator)
    return estimate(rewards, MASK.float(), np.repeat([0, 1], 4), **options)[0][:, 0].tolist()


def verl_rates(optim):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], optim.lr)
    warmup = optim.lr_warmup_steps if optim.lr_warmup_steps > 0 else int(optim.lr_warmup_steps_ratio * STEPS)
    if optim.lr_scheduler_type == "cosine":
        schedule = torch_functional.get_cosine_schedule_with_warmup(
            optimizer, warmup, STEPS, optim.min_lr_ratio
        )
    else:
        schedule = torch_functional.get_constant_schedule_with_warmup(optimizer, warmup)
    return [optim.lr * schedule.lr_lambdas[0](step) for step in range(STEPS)]


def ask_verl(words):
    config = verl_config(words)
    rates = verl_rates(config.actor_rollout_ref.actor.optim)
    return {"loss": verl_loss(config), "advantages": verl_advantages(config.algorithm), "rates": rates}


def openrlhf_parser(package=OPENRLHF):
    """It is built under `if __name__ == "__main__"`, in a module that imports vLLM and DeepSpeed."""
    main = ast.parse((package / "cli/train_ppo_ray.py").read_text()).body[-1]
    building = list(itertools.takewhile(lambda node: "parse_args" not in ast.unparse(node), main.body))
    names = {"argparse": argparse, "datetime": datetime}
    exec(compile(ast.Module(building, []), "train_ppo_ray", "exec"), names)
    return names["parser"]


def ask_openrlhf(words):
    sys.modules.setdefault("deepspeed", ModuleType("deepspeed"))
    if "openrlhf.models" not in sys.modules:
        sys.modules["openrlhf.models"] = ModuleType("openrlhf.models")
        sys.modules["openrlhf.models"].__path__ = [str(OPENRLHF / "models")]
    from openrlhf.models import loss as losses
    from openrlhf.models import utils

    flags = SimpleNamespace(
        **{name.replace(".", "_"): value for name, value in vars(openrlhf_parser().parse_args(words)).items()}
    )
    low, high = flags.actor_eps_clip_low_high or [flags.actor_eps_clip] * 2
    policy_loss = losses.PolicyLoss(
        low,
        high,
        flags.actor_dual_clip,
        flags.actor_loss_agg_mode == "token-mean",
        flags.actor_policy_loss_type,
        flags.algo_advantage_is_correction_level,
        flags.algo_advantage_is_correction_mode,
        is_correction_threshold=flags.algo_advantage_is_correction_threshold,
    )

    def loss(logprobs):
        advantages = GIVEN["advantages"][:, None] * MASK
        total = policy_loss(logprobs, GIVEN["old"], advantages, MASK, GIVEN["sampled"])[0]
        if flags.algo_kl_use_loss:
            kl = utils.compute_approx_kl(logprobs, GIVEN["ref"], kl_estimator=flags.algo_kl_estimator)
            total = total + flags.algo_kl_init_coef * losses.aggregate_loss(
                kl, MASK, policy_loss.token_level_loss
            )
        return total

    return {"loss": with_gradient(loss)}


def resolved(words):
    return OmegaConf.to_container(verl_config(words), resolve=True)


Path(sys.argv[1]).write_text(
    json.dumps(
        {
            "verl": {name: ask_verl(words) for name, words in REQUEST["verl"].items()},
            "verl configs": {name: resolved(words) for name, words in REQUEST["verl configs"].items()},
            "openrlhf": {name: ask_openrlhf(words) for name, words in REQUEST["openrlhf"].items()},
            "flat openrlhf defaults": vars(openrlhf_parser(Path(REQUEST["flat openrlhf"])).parse_args([])),
            "openrlhf defaults": vars(openrlhf_parser().parse_args([])),
        }
    )
)
