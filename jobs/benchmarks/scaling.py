"""Whether time and memory grow faster than the work, at ten times the batch and ten times the length.

    python -m jobs.benchmarks.scaling

GRPO with a reference model, on one CPU device. The model is small and random, which makes the scheduler's
share far larger than a real model would.
"""

import argparse
import random
import tempfile
from dataclasses import replace

import tokenizers
import torch
import transformers

import rlhf_ray as rr
from rlhf_ray.cluster import connection

from . import speed_ours
from .speed import seconds, table
from .speed_workloads import Workload

WORDS = 2048
BASE = Workload("Base", "grpo", 4, (), samples=4, new_tokens=48, kl_coef=0.04, prompt_words=32)
CASES = [
    BASE,
    replace(BASE, title="10x the batch", rows=40),
    replace(BASE, title="10x the length", new_tokens=480, prompt_words=320),
]


def save_model(folder: str, end_logit: float = 0.0) -> None:
    """With `end_logit`, the end token has about that logit at every position."""
    config = transformers.LlamaConfig(
        vocab_size=WORDS,
        hidden_size=256,
        intermediate_size=768,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        eos_token_id=0,
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    if end_logit:  # 16 features dominate every state, and so leave the last norm at about 4 each
        model.model.embed_tokens.weight[:, :16] = 1
        model.lm_head.weight[0, :16] = end_logit / 64
    model.save_pretrained(folder)
    vocabulary = {"<end>": 0} | {str(number): number for number in range(1, WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<end>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one that warms up")
    steps, draw, results = parser.parse_args().steps, random.Random(0), []
    with tempfile.TemporaryDirectory() as model, connection.connected():
        save_model(model)
        for case in CASES:
            prompts = (draw.choices(range(1, WORDS), k=case.prompt_words or 0) for _ in range(case.rows))
            rows = [{"prompt": " ".join(map(str, prompt))} for prompt in prompts]
            job = speed_ours.experiment(case, rows, model)
            result = speed_ours.measure(job, job.plan(rr.Cluster(1, 1, "cpu")), steps)
            result["grown_bytes"] = result["peak_bytes"] - result["loaded_bytes"]
            results.append(result | {"flops": speed_ours.necessary_flops(case, rows, model)})
    base = results[0]
    lines = (
        {
            "Case": case.title,
            "Samples x tokens": f"{case.rows * case.samples} x ({case.prompt_words} + {case.new_tokens})",
            "Work": f"{one['flops'] / base['flops']:.1f}x",
            "Step": f"{seconds(one):.2f} s ({seconds(one) / seconds(base):.1f}x)",
            "Peak above the loaded models": (
                f"{one['grown_bytes'] / 2**20:.0f} MiB ({one['grown_bytes'] / base['grown_bytes']:.1f}x)"
            ),
            "Outside the worker's tasks": (
                f"{one['outside_seconds'] * 1e3:.0f} ms, "
                f"{one['outside_seconds'] * 1e3 / (case.rows * case.samples):.2f} a sample"
            ),
        }
        for case, one in zip(CASES, results, strict=True)
    )
    print(table(lines), end="")


if __name__ == "__main__":
    main()
