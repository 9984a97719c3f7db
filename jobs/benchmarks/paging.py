"""Generation with long-tailed lengths in a small KV cache, beside a full cache and beside another checkout.

    python -m jobs.benchmarks.paging [--baseline FOLDER] [--rounds 2]

Every 10th of the rarer tokens ends a response, so lengths are about geometric. The worst case is every sample at
the limit. All sides draw the same tokens, and take turns in new processes.
"""

import argparse
import json
import os
import subprocess
import sys
import zlib
from pathlib import Path
from statistics import median
from typing import Any

PROMPTS, SAMPLES, NEW_TOKENS = 8, 8, 384


def measure(model: str, share: float) -> dict[str, Any]:
    """Through the public API alone, so that it also runs on an older checkout."""
    import rlhf_ray as rr
    from rlhf_ray.data import load_tokenizer

    texts = [f"Write a long story about a shop that had {500 + n} apples." for n in range(PROMPTS)]
    chats = [[{"role": "user", "content": text}] for text in texts]
    tokenizer = load_tokenizer(model)
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    worst = PROMPTS * SAMPLES * (max(map(len, prompts)) + NEW_TOKENS)
    generation = rr.Generation(
        samples_per_prompt=SAMPLES,
        max_new_tokens=NEW_TOKENS,
        stop_token_ids=list(range(2000, len(tokenizer), 10)),
        engine="builtin",
    )
    graph = rr.algorithms.generate(model, generation)
    experiment = rr.Experiment(
        graph, [{"prompt": chat} for chat in chats], batch_size=PROMPTS, dtype="float32"
    )
    pins = {"actor_gen": {"devices": [0], "kv_cache_tokens": int(share * worst)}}
    with experiment.start(experiment.plan(rr.Cluster(1, 1, "cpu"), pins)) as run:
        (step,) = run.steps(1)
    assert step.samples is not None
    responses = step.samples["response_ids"].to_pylist()
    lengths = sorted(map(len, responses))
    return {
        "seconds": step.metrics["step_seconds"],
        "lengths": f"median {median(lengths):.0f}, mean {sum(lengths) / len(lengths):.0f}, longest {lengths[-1]}",
        "checksum": zlib.crc32(json.dumps(responses).encode()),
    }


def in_checkout(folder: Path, model: str, share: float) -> dict[str, Any]:
    program = "import json, runpy, sys; measure = runpy.run_path(sys.argv[1])['measure'];"
    program += "print(json.dumps(measure(sys.argv[2], float(sys.argv[3]))))"
    command = [sys.executable, "-c", program, str(Path(__file__).absolute()), model, str(share)]
    environment = os.environ | {"PYTHONPATH": str(folder.absolute())}
    return json.loads(
        subprocess.check_output(command, cwd=folder, env=environment, timeout=3600).splitlines()[-1]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--baseline", type=Path, help="a checkout of another commit")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    here = Path(__file__).parents[2]
    sides = {"A tenth of the worst case": (here, 0.1), "The worst case": (here, 1.0)}
    if options.baseline:
        sides["A tenth, on the baseline"] = options.baseline, 0.1
    rounds = [
        {name: in_checkout(folder, options.model, share) for name, (folder, share) in sides.items()}
        for _ in range(options.rounds)
    ]
    seconds = {name: median(results[name]["seconds"] for results in rounds) for name in sides}
    first, *_ = sides
    print(f"Lengths: {rounds[0][first]['lengths']}.")
    print("| KV cache | Time | Over the first | Same tokens |\n|---|---|---|---|")
    for name, spent in seconds.items():
        same = all(results[name]["checksum"] == rounds[0][first]["checksum"] for results in rounds)
        print(f"| {name} | {spent:.1f} s | {spent / seconds[first]:.2f}x | {'yes' if same else 'no'} |")


if __name__ == "__main__":
    main()
