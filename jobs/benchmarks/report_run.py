"""Makes up the folder of a long GRPO run, for the report's benchmark.

To save disk, only a few step files are distinct, and the other steps are hard links to them. So they are read from the
kernel's cache, and each prompt comes back every few steps.
"""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

GROUP_SAMPLES = 8
PROMPT_TOKENS = 200
VOCABULARY = 50_000
PARTS = 8  # of a file, as from that many helpers
EVAL_EVERY = 100
EVAL_SAMPLES = 2000
SOURCES = 8
OTHER_METRICS = 40


def write_run(run: Path, steps: int, samples: int, mean_tokens: int, distinct: int) -> None:
    draws = np.random.default_rng(0)
    words = make_words(draws)
    for kind in ("samples", "eval"):
        (run / kind).mkdir(parents=True)
    (run / "run.json").write_text("{}")
    write_metrics(run / "metrics.jsonl", steps, mean_tokens, draws)
    for step in range(1, steps + 1):
        path = run / f"samples/step-{step:06}.parquet"
        if step <= distinct:
            write_step(path, (step - 1) * samples, samples, mean_tokens, words, draws)
        else:
            path.hardlink_to(run / f"samples/step-{(step - 1) % distinct + 1:06}.parquet")
    first_eval = run / "eval/step-000000.parquet"
    write_step(first_eval, 0, EVAL_SAMPLES, mean_tokens, words, draws)
    for step in range(EVAL_EVERY, steps + 1, EVAL_EVERY):
        (run / f"eval/step-{step:06}.parquet").hardlink_to(first_eval)


def make_words(draws: np.random.Generator) -> pa.Array:
    """A token is 4 characters on average, as in English."""
    letters = list("etaoinshrdlucmfw")
    return pa.array([" " + "".join(draws.choice(letters, size)) for size in draws.integers(1, 6, VOCABULARY)])


def draw_texts(lengths: np.ndarray, words: pa.Array, draws: np.random.Generator) -> tuple[pa.Array, pa.Array]:
    """Ids by Zipf's law, and their text."""
    ids = (VOCABULARY ** draws.random(lengths.sum())).astype(np.int32) - 1
    offsets = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
    texts = pc.binary_join(pa.ListArray.from_arrays(offsets, words.take(ids)), "")
    return pa.ListArray.from_arrays(offsets, ids), texts


def write_step(
    path: Path, first_sample: int, samples: int, mean_tokens: int, words: pa.Array, draws: np.random.Generator
) -> None:
    groups = np.arange(samples) // GROUP_SAMPLES
    prompt_ids, prompts = draw_texts(np.full(groups[-1] + 1, PROMPT_TOKENS), words, draws)
    limit = 4 * mean_tokens
    lengths = np.clip(draws.lognormal(np.log(mean_tokens) - 0.18, 0.6, samples), 1, limit).astype(int)
    response_ids, responses = draw_texts(lengths, words, draws)
    rewards = draws.integers(0, 2, samples).astype(float)
    baselines = (np.bincount(groups, rewards) / np.bincount(groups))[groups]
    columns = {
        "row": groups + first_sample // GROUP_SAMPLES,
        "prompt": prompts.take(groups),
        "prompt_ids": prompt_ids.take(groups),
        "response": responses,
        "response_ids": response_ids,
        "reward": rewards,
        "truncated": lengths == limit,
        "ground_truth": draws.integers(0, 1000, samples)[groups].astype(str),
        "data_source": [f"source-{group % SOURCES}" for group in groups],
        "kl_penalty": draws.normal(0, 0.01, samples),
        "baseline": baselines,
        "advantage": rewards - baselines,
        "reward/correct": rewards,
        "reward/format": draws.random(samples),
        "reward_extras": [json.dumps({"correct": {"acc": reward}}) for reward in rewards],
    }
    pq.write_table(pa.table(columns), path, row_group_size=-(-samples // PARTS))


def write_metrics(path: Path, steps: int, mean_tokens: int, draws: np.random.Generator) -> None:
    with path.open("w") as file:
        for step in range(1, steps + 1):
            learnt = 1 - np.exp(-4 * step / steps)
            line = {
                "step": step,
                "step_seconds": draws.normal(60, 3),
                "reward": draws.normal(0.2 + 0.5 * learnt, 0.02),
                "response_tokens": mean_tokens * draws.normal(0.6 + 0.4 * learnt, 0.02),
                "entropy": draws.normal(0.6 - 0.3 * learnt, 0.01),
                "truncation_rate": draws.uniform(0.01, 0.02),
                "logprob_gap": draws.normal(0.01, 0.001),
                "grad_norm": draws.lognormal(-1, 0.3),
            }
            for source in range(SOURCES):
                for name in ("reward", "response_tokens", "truncation_rate"):
                    line[f"source/source-{source}/{name}"] = line[name] * draws.normal(1, 0.05)
            for number in range(OTHER_METRICS):
                line[f"metric_{number}"] = draws.normal(1, 0.1)
            if step % EVAL_EVERY == 0:
                line["eval_reward"] = draws.normal(0.2 + 0.4 * learnt, 0.01)
            file.write(json.dumps(line) + "\n")
