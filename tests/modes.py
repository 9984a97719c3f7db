"""A small experiment for each way in which samples reach the trainer, and a digest of what its run leaves.

`fixtures/modes.json` holds the digests that version 0.2.0 gave. Never write it again.
"""

import torch

import rlhf_ray as rr

from . import scores
from .data.families import TEMPLATES
from .harness import METRICS_OF_SPEED, OPTIMIZER, PROMPTS

STEPS = 5
UNEVEN = {
    "max_new_tokens": 24,
    "temperature": 0.9,
    "stop_token_ids": list(range(20, 45)),
    "samples_per_prompt": 3,
}
PARTIAL = UNEVEN | {"partial_rollouts": True}
EPISODES = UNEVEN | {"environment": "tests.episodes.games:Echo", "max_turn_tokens": 6, "max_turns": 4}
SOME_TIED = [scores.every_third_row]
DYNAMIC = {"rewards": SOME_TIED, "dynamic_sampling": True}

# By name: the algorithm, its `generation`, and its other arguments.
MODES = {
    "plain": ("grpo", UNEVEN, {"kl_coef": 0.1, "overlong_scale": 1.0, "minibatches": 2}),
    "ppo": ("ppo", UNEVEN, {"kl_target": 0.01, "gae_lambda": 0.9, "rewards": [scores.odd_rows_only]}),
    "a lag": ("grpo", UNEVEN, {"max_staleness": 2, "minibatches": 2}),
    "partial rollouts": ("grpo", PARTIAL, {"max_staleness": 3, "kl_coef": 0.1}),
    "partial rollouts of two calls": ("remax", PARTIAL, {"max_staleness": 1}),
    "dynamic sampling": ("grpo", UNEVEN, DYNAMIC),
    "dynamic sampling at its limit": ("grpo", UNEVEN, DYNAMIC | {"max_sampling_batches": 2}),
    "dynamic sampling with a lag": ("grpo", UNEVEN, DYNAMIC | {"max_staleness": 1}),
    "episodes": ("grpo", EPISODES, {"rewards": []}),
    "partial episodes": ("grpo", EPISODES | {"partial_rollouts": True}, {"rewards": [], "max_staleness": 2}),
}


def experiment(actor, mode):
    algorithm, generation, options = MODES[mode]
    options = {"rewards": [scores.logged_vowels]} | options
    build = getattr(rr.algorithms, algorithm)
    graph = build({"path": actor, **OPTIMIZER}, generation=generation, **options)
    data = {"train": PROMPTS}
    if "environment" in generation:
        data |= {"chat_template": TEMPLATES["qwen"], "max_tokens": 400}
    return rr.Experiment(graph, data, batch_size=3)


def digest(result):
    """Every sample's tokens, every metric that is no time, and four numbers of each trained tensor."""
    columns = ("step", "row", "weight_version", "response_ids")
    samples = [" ".join(str(sample[name]) for name in columns) for sample in result.samples]
    metrics = {}
    for name in result.metrics[-1]:
        if not name.endswith(METRICS_OF_SPEED):
            metrics[name] = [round(line[name], 5) for line in result.metrics]
    weights = {}
    for role, tensors in result.weights.items():
        picked = []
        for _, tensor in sorted(tensors.items()):
            places = torch.linspace(0, tensor.numel() - 1, 4).long()
            picked += tensor.flatten()[places].tolist()
        weights[role] = [round(number, 6) for number in picked]
    return {"samples": samples, "metrics": metrics, "weights": weights}
