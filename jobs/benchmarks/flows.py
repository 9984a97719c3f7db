"""The dataflow graphs that the planner's benchmarks plan, built from shapes alone."""

from dataclasses import replace

from planner.dataflow.graph import Call, CallWorkload, Dataflow, DataflowModel
from planner.shapes.catalog import known_config
from planner.shapes.model import ModelShape


def shape(name: str, labels: int = 0, lora_rank: int = 0) -> ModelShape:
    config = known_config(name)
    if config is None:
        raise KeyError(f"{name} is not in the planner's catalog.")
    return ModelShape.from_config(config, labels=labels, lora_rank=lora_rank)


def fixed_work(
    prompts: int, prompt_tokens: int, new_tokens: int, samples: int = 1, minibatches: int = 1
) -> CallWorkload:
    """Every prompt and every response has the same length."""
    return CallWorkload(prompts, samples, prompt_tokens, new_tokens, prompt_tokens, new_tokens, minibatches)


def ppo(actor: ModelShape, critic: ModelShape, work: CallWorkload, staleness: int = 0) -> Dataflow:
    """The reference is shaped like the actor, and the reward model like the critic."""
    critic = replace(critic, labels=1, tied=False)
    models = {
        "actor": DataflowModel(actor),
        "critic": DataflowModel(critic),
        "ref": DataflowModel(actor),
        "reward": DataflowModel(critic),
    }
    calls = (
        Call("actor_gen", "generate", "actor", (), ("rollout",), work, staleness),
        Call("reward_inf", "infer", "reward", ("rollout",), ("score",), work),
        Call("ref_inf", "infer", "ref", ("rollout",), ("ref_logprobs",), work),
        Call("critic_inf", "infer", "critic", ("rollout",), ("values",), work),
        Call("advantages", "map", None, ("score", "ref_logprobs", "values"), ("advantage", "returns")),
        Call("actor_train", "train", "actor", ("rollout", "advantage"), (), work),
        Call("critic_train", "train", "critic", ("rollout", "returns"), (), work),
    )
    return Dataflow(models, calls)


def grpo(actor: ModelShape, work: CallWorkload, reward_seconds: float = 0.0, staleness: int = 0) -> Dataflow:
    """The reward is a function. With LoRA, the actor's frozen base is the reference."""
    lora = bool(actor.lora_rank)
    models = {"actor": DataflowModel(actor)} | ({} if lora else {"ref": DataflowModel(actor)})
    calls = (
        Call("actor_gen", "generate", "actor", (), ("rollout",), work, staleness),
        Call(
            "reward",
            "map",
            None,
            ("rollout",),
            ("score",),
            CallWorkload(seconds=reward_seconds),
            per_sample=True,
        ),
        Call("advantages", "map", None, ("score",), ("advantage",)),
        Call(
            "ref_inf",
            "infer",
            "actor" if lora else "ref",
            ("rollout",),
            ("ref_logprobs",),
            work,
            base_only=lora,
        ),
        Call("actor_train", "train", "actor", ("rollout", "advantage", "ref_logprobs"), (), work),
    )
    return Dataflow(models, calls)
