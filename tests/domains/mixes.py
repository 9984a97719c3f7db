"""A small job of three domains, and the ways to place it."""

import rlhf_ray as rr

from ..harness import OPTIMIZER, PROMPTS
from . import rules

COLOURS = [
    {"prompt": f"paint it {name}", "colour": name} for name in ("red", "green", "blue", "grey", "pink")
]
GENERATION = {
    "max_new_tokens": 16,
    "samples_per_prompt": 3,
    "temperature": 0.9,
    "stop_token_ids": list(range(20, 36)),
}
ECHO = {
    "environment": "tests.episodes.games:Echo",
    "max_turn_tokens": 6,
    "max_turns": 3,
    "max_new_tokens": 14,
}
DIGITS = list("0123456789")
TRAIN = {"actor_train": {"devices": "0-3", "dp": 4}}
PLANS = {
    "apart, streamed": {
        "actor_gen": {"devices": "0-1", "pp": 2},
        "judge_gen": {"devices": "2-3", "dp": 2, "kv_cache_tokens": 2600},
        "actor_train": {"devices": "0-1", "tp": 2},
    },
    "on the devices that a tail frees": TRAIN
    | {
        "actor_gen": {"devices": "0-3", "dp": 4, "tail_replicas": 1, "tail_share": 0.6},
        "judge_gen": {"devices": "0-3", "dp": 2, "tp": 2},
    },
}


def judged_by(model, **keys):
    """A random model ends its verdict with the first digit that it happens to draw."""
    parameters = {"temperature": 1.0, "stop": DIGITS, "max_tokens": 300} | keys.pop("parameters", {})
    judge = {
        "model": model,
        "prompt": "Rate {response}",
        "pattern": r"\d",
        "max_score": 9,
        "parameters": parameters,
    }
    return {"judge": judge | keys.pop("judge", {}), "max_failure_rate": 0.5, **keys}


def with_sources(rows):
    return [row | {"data_source": f"set/{number % 2}"} for number, row in enumerate(rows)]


def three_domains(judge):
    return {
        "words": {"train": PROMPTS, "eval": PROMPTS[:2], "weight": 2, "rewards": [judged_by(judge)]},
        "colours": {
            "train": with_sources(COLOURS),
            "generation": {"max_new_tokens": 5, "stop": ["e"]},
            "rewards": [{"function": rules.knows_its_rows, "chunk_size": 64}],
        },
        "echo": {
            "train": with_sources(PROMPTS),
            "eval": PROMPTS[2:5],
            "generation": ECHO,
            "rewards": [judged_by(judge)],
        },
    }


def experiment(actor, domains, generation=None, data=None, batch_size=4, algorithm="grpo", **options):
    build = getattr(rr.algorithms, algorithm)
    evaluation = options.pop("evaluation", None)
    generation = GENERATION | (generation or {})
    graph = build({"path": actor, **OPTIMIZER}, generation=generation, domains=domains, **options)
    return rr.Experiment(
        graph, {"max_tokens": 400} | (data or {}), batch_size=batch_size, evaluation=evaluation
    )
