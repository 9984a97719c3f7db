"""verl's advantage estimator, loss and KL terms, as the keys under `algorithm`."""

from pydantic import PositiveInt

from ..common_keys import count_minibatches
from ..draft import JobDraft
from .table import ACTOR, CORRECTION, ROLLOUT

ESTIMATOR = "algorithm.adv_estimator"
LOSS_MODE = f"{ACTOR}.policy_loss.loss_mode"
AGGREGATION = f"{ACTOR}.loss_agg_mode"

_ESTIMATORS = {
    "grpo": "grpo",
    "gae": "ppo",
    "rloo": "rloo",
    "reinforce_plus_plus_baseline": "whitened",
    "grpo_vectorized": "grpo",
    "rloo_vectorized": "rloo",
}
_LOSS_MODES = {
    "vanilla": "vanilla",
    "gspo": "gspo",
    "cispo": "cispo",
    "sapo": "sapo",
    "geo_mean": "gmpo",
    "dppo_tv": "dppo",
}
_REDUCTIONS = {
    "token-mean": "token",
    "seq-mean-token-mean": "sample",
    "seq-mean-token-sum-norm": "constant",
    "seq-mean-token-sum": "sum",
}
_KL_ESTIMATORS = {"low_var_kl": "k3", "k3": "k3", "kl": "k1", "k1": "k1", "mse": "k2", "k2": "k2"}
# With a plus, an estimate has the gradient of k2.
_KL_LOSSES = _KL_ESTIMATORS | dict.fromkeys(("k1+", "k2+", "k3+", "kl+", "mse+", "low_var_kl+"), "k2")
K3_CLIP = 10.0


def import_algorithm(draft: JobDraft) -> None:
    settings = draft.settings
    estimator = settings.read_choice(ESTIMATOR, _ESTIMATORS)
    draft.set("algorithm.name", "ppo" if estimator == "ppo" else "grpo", ESTIMATOR)
    if estimator == "ppo":
        _import_critic_terms(draft)
    else:
        _import_group_terms(draft, estimator)
    _import_surrogate(draft, is_ppo=estimator == "ppo")
    _import_kl(draft, is_ppo=estimator == "ppo")
    _import_importance_weights(draft)
    draft.carry("algorithm.entropy_coef", f"{ACTOR}.entropy_coeff", float)

    prompts = settings.read("data.train_batch_size", PositiveInt)
    size_source = f"{ACTOR}.ppo_mini_batch_size"
    draft.set("algorithm.minibatches", count_minibatches(draft, prompts, size_source, "prompts"), size_source)
    draft.carry("algorithm.update_epochs", f"{ACTOR}.ppo_epochs", PositiveInt)
    if settings.read(f"{ACTOR}.shuffle", bool):
        draft.note(
            "A mini-batch holds whole groups here, in the order of their rows. verl shuffles the samples."
        )


def _import_critic_terms(draft: JobDraft) -> None:
    settings = draft.settings
    draft.carry("algorithm.gamma", "algorithm.gamma", float)
    draft.carry("algorithm.gae_lambda", "algorithm.lam", float)
    draft.carry("algorithm.value_clip", "critic.cliprange_value", float)
    draft.set("algorithm.normalize_values", False, remark="verl's critic learns the returns as they are")
    draft.set("algorithm.reward_clip", None, remark="verl clips no reward")
    draft.set("algorithm.max_ratio", None, remark="verl skips no update")
    settings.require("critic.enable", [None, True], "The estimator gae needs a critic.")
    settings.require("algorithm.filter_groups.enable", [False], "Our PPO has no dynamic sampling.")
    for name in ("ppo_mini_batch_size", "ppo_epochs", "loss_agg_mode"):
        same = [settings.read(f"{ACTOR}.{name}")]
        settings.require(f"critic.{name}", same, "Our critic takes that of the actor.")


def _import_group_terms(draft: JobDraft, estimator: str) -> None:
    settings = draft.settings
    if settings.read(f"{ROLLOUT}.n", PositiveInt) < 2:
        settings.refuse(f"{ROLLOUT}.n", "A group of one has no baseline, so we need 2 or more.")
    if estimator == "grpo":
        draft.carry("algorithm.normalize_std", "algorithm.norm_adv_by_std_in_grpo", bool)
        if settings.read("algorithm.norm_adv_by_std_in_grpo", bool):
            draft.set("algorithm.std_epsilon", 1e-6, remark="as verl adds to a group's standard deviation")
    else:
        draft.set("algorithm.normalize_std", False, ESTIMATOR)
    if estimator == "rloo":
        draft.set("algorithm.baseline", "leave_one_out", ESTIMATOR)
    if estimator == "whitened":
        draft.set("algorithm.normalize_advantages", True, ESTIMATOR)

    if not settings.read("algorithm.filter_groups.enable", bool):
        return
    draft.set("algorithm.dynamic_sampling", True, "algorithm.filter_groups.enable")
    metric = "algorithm.filter_groups.metric"
    if settings.read(metric, str) not in ("reward", "seq_reward", "seq_final_reward", "score"):
        draft.carry("algorithm.filter_on", metric, str)
    batches = "algorithm.filter_groups.max_num_gen_batches"
    if settings.read(batches, int) > 0:
        draft.carry("algorithm.max_sampling_batches", batches, int)
    else:
        draft.note("A step looks at 10 batches at most for groups that are not tied. verl has no such limit.")


def _import_surrogate(draft: JobDraft, is_ppo: bool) -> None:
    settings = draft.settings
    if is_ppo:
        settings.require(LOSS_MODE, ["vanilla"], "Our PPO has only the clipped loss.")
        settings.require(AGGREGATION, ["token-mean"], "Our PPO takes the mean over all tokens.")
        mode = "vanilla"
    else:
        mode = settings.read_choice(LOSS_MODE, _LOSS_MODES)
        _import_reduction(draft, mode)
    if mode == "sapo":
        taus = [f"{ACTOR}.tau_pos", f"{ACTOR}.tau_neg"]
        draft.set("algorithm.surrogate", "sapo", LOSS_MODE)
        draft.set("algorithm.sapo_tau", [settings.read(name, float) for name in taus], *taus)
        return

    clips = []
    for side in ("low", "high"):
        source = f"{ACTOR}.clip_ratio_{side}"
        clips.append(source if settings.read(source) is not None else f"{ACTOR}.clip_ratio")
    low, high = clips
    draft.carry("algorithm.clip", low, float)
    if settings.read(high, float) != settings.read(low, float):
        draft.carry("algorithm.clip_high", high, float)
    if settings.is_changed(f"{ACTOR}.clip_ratio") and f"{ACTOR}.clip_ratio" not in clips:
        draft.note(
            "verl ignores clip_ratio unless clip_ratio_low and clip_ratio_high are null, and so does this job."
        )
    if mode in ("vanilla", "dppo"):
        draft.carry("algorithm.dual_clip", f"{ACTOR}.clip_ratio_c", float)
    if mode == "gmpo":
        settings.require(
            f"{CORRECTION}.rollout_is", [None], "With geo_mean, verl averages the weights. We do not."
        )
    if mode == "gspo":
        draft.set("algorithm.ratio", "sequence", LOSS_MODE)
    elif mode != "vanilla":
        draft.set("algorithm.surrogate", mode, LOSS_MODE)


def _import_reduction(draft: JobDraft, mode: str) -> None:
    settings = draft.settings
    reduction = settings.read_choice(AGGREGATION, _REDUCTIONS)
    if mode not in ("sapo", "gmpo"):
        draft.set("algorithm.reduction", reduction, AGGREGATION)
    else:
        draft.set("algorithm.reduction", "sample", LOSS_MODE)
        has_other_terms = settings.read(f"{ACTOR}.use_kl_loss", bool) or settings.read(
            f"{ACTOR}.entropy_coeff"
        )
        if has_other_terms and reduction != "sample":
            settings.refuse(
                AGGREGATION, "With this loss, our KL and entropy terms are seq-mean-token-mean too."
            )
    if reduction == "constant":
        longest = settings.read(f"{ROLLOUT}.response_length")
        settings.require(
            f"{ACTOR}.loss_scale_factor", [None, longest], "We divide by the longest response allowed."
        )


def _import_kl(draft: JobDraft, is_ppo: bool) -> None:
    settings = draft.settings
    loss_switch = f"{ACTOR}.use_kl_loss"
    reward_switch = "algorithm.use_kl_in_reward"
    loss_coef = f"{ACTOR}.kl_loss_coef"
    reward_coef = "algorithm.kl_ctrl.kl_coef"
    # An unset variable of the shell leaves a switch empty, which verl takes for off.
    in_loss = (
        settings.read(loss_switch) and settings.read(loss_switch, bool) and settings.read(loss_coef, float)
    )
    in_reward = settings.read(reward_switch, bool) and settings.read(reward_coef, float)
    if in_loss and in_reward:
        settings.refuse(reward_switch, "We have a KL term in the reward or in the loss, but not in both.")
    if in_loss:
        estimator_source = f"{ACTOR}.kl_loss_type"
        draft.set("algorithm.kl_coef", in_loss, loss_coef)
        draft.set("algorithm.kl_in", "loss", loss_switch)
        estimator = settings.read_choice(estimator_source, _KL_LOSSES)
    elif in_reward:
        estimator_source = "algorithm.kl_penalty"
        draft.set("algorithm.kl_coef", in_reward, reward_coef)
        draft.set("algorithm.kl_in", "reward", reward_switch)
        estimator = settings.read_choice(estimator_source, _KL_ESTIMATORS)
        _import_kl_controller(draft, is_ppo)
    else:
        draft.set("algorithm.kl_coef", 0.0, reward_switch, loss_switch)
        is_typed = reward_coef in settings.given and reward_coef not in settings.from_file
        if is_typed and settings.peek(reward_coef, float) and reward_switch not in settings.given:
            draft.note(
                f"The job has no KL term, since {reward_coef} counts only with {reward_switch}=True. Early releases "
                "of verl had that on, and an entropy_coeff of 0.001. If yours is one, add both and import again."
            )
        return
    draft.set("algorithm.kl_estimator", estimator, estimator_source)
    if estimator == "k3":
        draft.set("algorithm.kl_clip", K3_CLIP, remark="as verl clips that estimate")


def _import_kl_controller(draft: JobDraft, is_ppo: bool) -> None:
    settings = draft.settings
    kind = "algorithm.kl_ctrl.type"
    if not is_ppo:
        settings.require(kind, ["fixed"], "Only our PPO adapts its KL weight.")
    elif settings.read_choice(kind, {"fixed": False, "adaptive": True}):
        draft.carry("algorithm.kl_target", "algorithm.kl_ctrl.target_kl", float)
        draft.carry("algorithm.kl_horizon", "algorithm.kl_ctrl.horizon", PositiveInt)


def _import_importance_weights(draft: JobDraft) -> None:
    settings = draft.settings
    switch = f"{CORRECTION}.rollout_is"
    threshold = f"{CORRECTION}.rollout_is_threshold"
    level = settings.read_choice(switch, {None: None, "token": "token", "sequence": "sequence"})
    if level is None:
        draft.set("algorithm.importance_cap", 0, switch)
        return
    # "0.5_4.0" masks the weights outside those bounds.
    floor, _, cap = str(settings.read(threshold)).rpartition("_")
    draft.set("algorithm.importance_cap", settings.parse(threshold, cap, float), threshold)
    if floor:
        draft.set("algorithm.importance_floor", settings.parse(threshold, floor, float), threshold)
    draft.set("algorithm.importance_level", level, switch)
