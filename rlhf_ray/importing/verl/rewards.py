"""verl's reward function, model and manager, as the job's `rewards`."""

from typing import Any

from pydantic import PositiveInt

from ..common_keys import note_package
from ..draft import JobDraft
from .table import ROLLOUT

BUILT_IN_SCORES = "rlhf_ray.rewards.verl_scores:compute_score"
FUNCTION = "reward.custom_reward_function"
OVERLONG = "reward.reward_kwargs.overlong_buffer_cfg"


def import_rewards(draft: JobDraft) -> None:
    settings = draft.settings
    # They differ only in how they call the function, and `dapo` in its penalty.
    manager = settings.read_choice(
        "reward.reward_manager.name", {name: name for name in ("naive", "dapo", "prime", "batch", "remote")}
    )
    model_switch = "reward.reward_model.enable"
    if settings.read(f"{FUNCTION}.path", str | None):
        settings.require(
            model_switch, [False], "Beside a function, verl only serves that model. Make it a `judge`."
        )
        draft.set("rewards", [_import_function(draft)], f"{FUNCTION}.path", f"{FUNCTION}.name")
    elif settings.read(model_switch, bool):
        draft.set("rewards", [_import_model(draft)], "reward.reward_model.model_path")
    else:
        draft.set("rewards", [_import_built_in(draft)], remark="verl's own scores, by each row's data_source")
    if manager == "dapo" and settings.read_section(OVERLONG).get("enable"):
        _import_overlong_penalty(draft)


def _import_function(draft: JobDraft) -> dict[str, Any]:
    settings = draft.settings
    path = settings.read(f"{FUNCTION}.path", str).removeprefix("file://")
    place = (
        path.removeprefix("pkg://").replace("/", ".")
        if path.startswith("pkg://")
        else draft.locate_file(path)
    )
    reward: dict[str, Any] = {"function": f"{place}:{settings.read_required(f'{FUNCTION}.name')}"}
    kwargs = settings.read_section(f"{FUNCTION}.reward_kwargs")
    if kwargs:
        reward["kwargs"] = kwargs
    return reward


def _import_model(draft: JobDraft) -> dict[str, Any]:
    settings = draft.settings
    reward: dict[str, Any] = {
        "model": draft.locate_model(settings.read_required("reward.reward_model.model_path"))
    }
    trust = "reward.reward_model.trust_remote_code"
    if trust in settings.given and settings.read(trust, bool):
        reward["trust_remote_code"] = True
    return reward


def _import_built_in(draft: JobDraft) -> dict[str, Any]:
    settings = draft.settings
    reward: dict[str, Any] = {"function": BUILT_IN_SCORES}
    url = settings.read_section("reward.sandbox_fusion").get("url")
    if url:
        memory_limit_mb = settings.read("reward.sandbox_fusion.memory_limit_mb", int)
        reward["kwargs"] = {"sandbox_fusion_url": url, "memory_limit_mb": memory_limit_mb}
        reward["processes"] = settings.read("reward.sandbox_fusion.max_concurrent", PositiveInt)
    note_package(draft, "verl", "--no-deps verl")
    return reward


def _import_overlong_penalty(draft: JobDraft) -> None:
    settings = draft.settings
    if draft.entries["algorithm.name"].value == "ppo":
        settings.refuse(f"{OVERLONG}.enable", "Our PPO has no penalty for overlong responses.")
        return
    length_source = "reward.reward_kwargs.max_resp_len"
    scale = settings.read_required(f"{OVERLONG}.penalty_factor", float)
    buffer_tokens = settings.read_required(f"{OVERLONG}.len", PositiveInt)
    # verl's penalty goes on rising at the same slope, if its length is not that of the longest response.
    start = settings.read_required(length_source, PositiveInt) - buffer_tokens
    rising_tokens = settings.read(f"{ROLLOUT}.response_length", PositiveInt) - start
    if rising_tokens > 0:
        draft.set(
            "algorithm.overlong_scale", scale * rising_tokens / buffer_tokens, f"{OVERLONG}.penalty_factor"
        )
        draft.set("algorithm.overlong_tokens", rising_tokens, f"{OVERLONG}.len", length_source)
    if settings.read("algorithm.filter_groups.enable", bool) and "algorithm.filter_on" not in draft.entries:
        draft.note(
            "A group is tied here by its rewards before the overlong penalty, and in verl by those after it."
        )
