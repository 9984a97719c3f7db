"""OpenRLHF's advantage estimator, loss and KL terms, as the keys under `algorithm`."""

from pydantic import PositiveFloat, PositiveInt

from ...util.trees import as_list
from ..common_keys import count_minibatches
from ..draft import JobDraft
from .table import ADVANTAGE

ESTIMATOR = f"{ADVANTAGE}.estimator"
SAMPLES = "rollout.n_samples_per_prompt"
KL_CLIP = 10.0

_ESTIMATORS = ("gae", "group_norm", "dr_grpo", "rloo", "reinforce_baseline")


def import_algorithm(draft: JobDraft) -> None:
    settings = draft.settings
    estimator = settings.read_choice(ESTIMATOR, {name: name for name in _ESTIMATORS})
    is_ppo = estimator == "gae"
    draft.set("algorithm.name", "ppo" if is_ppo else "grpo", ESTIMATOR)
    if estimator in ("gae", "reinforce_baseline"):
        settings.require(f"{ADVANTAGE}.no_std_norm", [False], "We centre advantages only as we scale them.")
    if is_ppo:
        _import_critic_terms(draft)
    else:
        _import_group_terms(draft, estimator)
    _import_surrogate(draft, is_ppo)
    _import_kl(draft, is_ppo)
    _import_importance_weights(draft)
    draft.set(
        "algorithm.entropy_coef",
        settings.read("actor.entropy_coef", float | None) or 0.0,
        "actor.entropy_coef",
    )

    samples = settings.read("rollout.batch_size", PositiveInt) * settings.read(SAMPLES, PositiveInt)
    minibatches = count_minibatches(draft, samples, "train.batch_size", "samples")
    draft.set("algorithm.minibatches", minibatches, "train.batch_size")
    draft.carry("algorithm.update_epochs", "train.max_epochs", PositiveInt)
    if settings.read("train.async_enable", bool):
        steps = settings.read("train.async_queue_size", PositiveInt)
        draft.set("algorithm.max_staleness", steps, "train.async_enable", "train.async_queue_size")
        draft.carry("generation.partial_rollouts", "train.partial_rollout_enable", bool)
        draft.note("How stale a sample is follows from max_staleness here. In OpenRLHF it depends on timing.")


def _import_critic_terms(draft: JobDraft) -> None:
    settings = draft.settings
    draft.carry("algorithm.gamma", f"{ADVANTAGE}.gamma", float)
    draft.carry("algorithm.gae_lambda", f"{ADVANTAGE}.lambd", float)
    draft.carry("algorithm.value_clip", "critic.value_clip", float)
    low, high = settings.read("reward.clip_range", tuple[float, float])
    if low != -high:
        settings.refuse("reward.clip_range", "Our clip is the same on both sides of 0.")
    draft.set("algorithm.reward_clip", high, "reward.clip_range")
    draft.set("algorithm.normalize_values", False, remark="OpenRLHF's critic learns the returns as they are")
    draft.set("algorithm.max_ratio", None, remark="OpenRLHF skips no update")
    settings.require("algo.dynamic_filtering_enable", [False], "Our PPO has no dynamic sampling.")
    settings.require("reward.overlong_buffer_len", [None], "Our PPO has no penalty for overlong responses.")


def _import_group_terms(draft: JobDraft, estimator: str) -> None:
    settings = draft.settings
    if settings.read(SAMPLES, PositiveInt) < 2:
        settings.refuse(SAMPLES, "A group of one has no baseline, so we need 2 or more.")
    if estimator == "group_norm":
        draft.set("algorithm.std_epsilon", 1e-9, remark="as OpenRLHF adds to a group's standard deviation")
    else:
        draft.set("algorithm.normalize_std", False, ESTIMATOR)
        draft.note("OpenRLHF clips a reward's distance from its baseline at 10. Here it is not clipped.")
    if estimator == "rloo":
        draft.set("algorithm.baseline", "leave_one_out", ESTIMATOR)
    if estimator == "reinforce_baseline":
        draft.set("algorithm.normalize_advantages", True, ESTIMATOR)
    settings.require("reward.clip_range", [[-10, 10]], "Only our PPO clips rewards.")

    if settings.read("reward.overlong_buffer_len") is not None:
        settings.read_required("rollout.max_new_tokens", int)
        draft.carry("algorithm.overlong_scale", "reward.overlong_penalty_factor", float)
        tokens = int(settings.read("reward.overlong_buffer_len", PositiveFloat))
        draft.set("algorithm.overlong_tokens", tokens, "reward.overlong_buffer_len")
    if settings.read("algo.dynamic_filtering_enable", bool):
        draft.set("algorithm.dynamic_sampling", True, "algo.dynamic_filtering_enable")
        settings.require(
            "algo.dynamic_filtering_range", [[0, 1]], "We drop the groups that are tied, and no others."
        )
        draft.note(
            "A group is dropped here if its rewards are all equal, and in OpenRLHF if its mean `scores` is 0 or 1. "
            "That is the same for rewards of 0 and 1. If your `scores` differ from your rewards, set "
            "algorithm.filter_on to scores."
        )


def _import_surrogate(draft: JobDraft, is_ppo: bool) -> None:
    settings = draft.settings
    if settings.read("actor.eps_clip_low_high") is None:
        draft.carry("algorithm.clip", "actor.eps_clip", float)
    else:
        low, high = settings.read("actor.eps_clip_low_high", tuple[float, float])
        draft.set("algorithm.clip", low, "actor.eps_clip_low_high")
        draft.set("algorithm.clip_high", high, "actor.eps_clip_low_high")
    draft.carry("algorithm.dual_clip", "actor.dual_clip", float | None)
    if is_ppo:
        settings.require(
            "actor.policy_loss_type", ["ppo"], "Our PPO has only the clipped loss of each token."
        )
        settings.require("actor.loss_agg_mode", ["token-mean"], "Our PPO takes the mean over all tokens.")
    elif settings.read_choice("actor.policy_loss_type", {"ppo": False, "gspo": True}):
        draft.set("algorithm.ratio", "sequence", "actor.policy_loss_type")
        draft.set("algorithm.reduction", "sample", "actor.policy_loss_type")
    else:
        reduction = settings.read_choice(
            "actor.loss_agg_mode", {"token-mean": "token", "seq-mean-token-mean": "sample"}
        )
        draft.set("algorithm.reduction", reduction, "actor.loss_agg_mode")


def _import_kl(draft: JobDraft, is_ppo: bool) -> None:
    settings = draft.settings
    draft.carry("algorithm.kl_coef", "algo.kl.init_coef", float)
    if not settings.read("algo.kl.init_coef", float):
        return
    in_loss = settings.read("algo.kl.use_loss", bool)
    if in_loss:
        draft.set("algorithm.kl_in", "loss", "algo.kl.use_loss")
    elif not is_ppo:
        settings.refuse(
            "algo.kl.init_coef",
            "OpenRLHF adds this penalty after the baseline, token by token, which only our PPO does. "
            "Add --algo.kl.use_loss, or set it to 0.",
        )
    estimator = settings.read_choice("algo.kl.estimator", {name: name for name in ("k1", "k2", "k3")})
    draft.set("algorithm.kl_estimator", estimator, "algo.kl.estimator")
    draft.set("algorithm.kl_clip", KL_CLIP, remark="as OpenRLHF clips that estimate")
    if in_loss or not is_ppo:
        settings.require("algo.kl.target", [None], "We adapt only the penalty in PPO's rewards.")
    elif settings.read("algo.kl.target") is not None:
        draft.carry("algorithm.kl_target", "algo.kl.target", float)
        draft.carry("algorithm.kl_horizon", "algo.kl.horizon", PositiveInt)


def _import_importance_weights(draft: JobDraft) -> None:
    settings = draft.settings
    # Release 0.11.0 has a switch and a type, in place of a level and a mode.
    switch = f"{ADVANTAGE}.is_correction_enable"
    if switch in settings.given:
        is_on = settings.read(switch, bool)
        mode_source = f"{ADVANTAGE}.is_correction_type"
        outside = settings.read_choice(mode_source, {None: "clamp", "tis": "clamp", "icepop": "mask"})
    else:
        switch = f"{ADVANTAGE}.is_correction_level"
        is_on = settings.read_choice(switch, {"off": False, "token": True})
        mode_source = f"{ADVANTAGE}.is_correction_mode"
        outside = settings.read_choice(mode_source, {"mask": "mask", "clip": "clamp"})
    if not is_on:
        draft.set("algorithm.importance_cap", 0, switch)
        return
    if settings.read("actor.policy_loss_type") == "gspo":
        settings.refuse(
            switch, "With gspo, OpenRLHF takes the ratio to the sampler instead, which we do not."
        )
    source = f"{ADVANTAGE}.is_correction_threshold"
    *floor, cap = settings.parse(source, as_list(settings.read(source)), tuple[float] | tuple[float, float])
    draft.set("algorithm.importance_cap", cap, switch, source)
    draft.set("algorithm.importance_floor", floor[0] if floor else 0.0, source)
    draft.set("algorithm.importance_outside", outside, mode_source)
