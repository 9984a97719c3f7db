"""What drafts gain on the built-in engine, with the schedule that the planner gives this machine.

    python -m jobs.benchmarks.speculation QUESTIONS.jsonl [--model NAME] [--drafter suffix] [--temperature 1]

Each line of the file has a `question`. Every case runs in one process, with drafts and without in turns, and both must
give the same tokens. A straggler is the last sample of a group of eight, whose others have ended.
"""

import argparse
import json
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from planner.dataflow.graph import Call, CallWorkload, Dataflow, DataflowModel
from planner.engines.drafting import DraftSchedule, DraftTally
from planner.estimator.estimate import estimate
from planner.explain.drafts import describe_schedule
from planner.geometry.layout import Layout, Placement
from rlhf_ray.cluster.discovery import local_cluster
from rlhf_ray.data import load_tokenizer
from rlhf_ray.engines.allocator import keep_freed_memory
from rlhf_ray.engines.generation.builtin import BuiltinEngine, Drafting
from rlhf_ray.engines.generation.protocol import GenerationRequest
from rlhf_ray.engines.mesh import MeshFactory
from rlhf_ray.engines.messages import SamplingParams
from rlhf_ray.engines.replica import Replica
from rlhf_ray.experiment.drafters import describe_drafter, planned_drafter
from rlhf_ray.models.describe import describe_model
from rlhf_ray.models.spec import ModelSpec

GROUP = 8
MAX_TOKENS = 1024


@dataclass
class Bench:
    """A model with its drafter, on this process's cores."""

    replica: Replica
    small: Replica | None
    schedule: DraftSchedule
    sampling: SamplingParams

    def draw(
        self, requests: Sequence[GenerationRequest], tally: DraftTally | None
    ) -> tuple[dict[int, list[int]], float]:
        """The new tokens by id, and the seconds after the prefill. Without a `tally` there are no drafts."""
        drafting = Drafting(self.schedule, self.small is not None, self.small, tally) if tally else None
        samples = sum(len(request.ids) for request in requests)
        engine = BuiltinEngine(
            self.replica,
            max_samples=samples,
            max_tokens=MAX_TOKENS,
            cache_tokens=samples * MAX_TOKENS,
            prefill_tokens=samples * MAX_TOKENS,
            sampling=self.sampling,
            drafting=drafting,
        )
        for request in requests:
            engine.add(request)
        drawn = engine.step()
        start = time.perf_counter()
        while engine.busy:
            drawn += engine.step()
        seconds = time.perf_counter() - start
        engine.close()
        tokens: dict[int, list[int]] = {}
        for token in drawn:
            tokens.setdefault(token.id, []).append(token.token)
        return tokens, seconds

    def compare(self, name: str, cases: Sequence[Sequence[GenerationRequest]]) -> None:
        tally = DraftTally()
        gains = []
        for number, requests in enumerate(cases):
            results = {}
            for has_drafts in (False, True) if number % 2 else (True, False):
                results[has_drafts] = self.draw(requests, tally if has_drafts else None)
            if results[True][0] != results[False][0]:
                raise SystemExit(f"{name}: drafts have changed the tokens.")
            gains.append(results[False][1] / results[True][1])
        acceptance = f"{tally.accepted / tally.tried:.2f}" if tally.tried else "no drafts"
        spread = f"{min(gains):.2f} to {max(gains):.2f}"
        print(f"| {name} | {acceptance} | {statistics.median(gains):.2f}x ({spread}) |", flush=True)

    def group_request(self, prompt: np.ndarray, number: int) -> GenerationRequest:
        ids = range(number * GROUP, (number + 1) * GROUP)
        return GenerationRequest(prompt, ids, ids, self.sampling)

    def straggler_request(self, prompt: np.ndarray, number: int) -> GenerationRequest:
        """All but its first sample resume with one token to go, and so end in the prefill."""
        whole = self.group_request(prompt, number)
        others = GenerationRequest(prompt, whole.ids[1:], whole.keys[1:], self.sampling)
        ended, _ = self.draw([others], None)
        drawn = {id: np.array(tokens[:-1]) for id, tokens in ended.items()}
        return GenerationRequest(prompt, whole.ids, whole.keys, self.sampling, drawn=drawn)


def on_this_process(spec: ModelSpec) -> Replica:
    mesh = MeshFactory("cpu").get([0], Layout())
    assert mesh
    return Replica(spec, mesh, dtype=torch.float32)


def make_bench(options: argparse.Namespace, prompt_tokens: float, vocab: int, stop_id: int) -> Bench:
    spec = describe_model(options.model, head="lm")
    drafter = describe_drafter(options.drafter, spec)
    work = CallWorkload(2, GROUP, prompt_tokens, options.new_tokens)
    call = Call(
        "draw", "generate", "actor", work=work, drafter=planned_drafter(options.drafter, drafter, None)
    )
    flow = Dataflow({"actor": DataflowModel(spec.shape)}, (call,))
    placement = Placement(range(1), draft_tokens=options.draft_tokens)
    plan = estimate(flow, local_cluster(), {"draw": placement})
    length = options.new_tokens
    return Bench(
        replica=on_this_process(spec),
        small=on_this_process(drafter.model) if drafter and drafter.model else None,
        schedule=plan.draft_schedules["draw"],
        sampling=SamplingParams(length, length, options.temperature, stop_ids=(stop_id,), vocab=vocab),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("questions", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--drafter", default="suffix")
    parser.add_argument("--draft-tokens", type=int, help="in place of the planner's schedule")
    parser.add_argument("--temperature", type=float, default=1.0)
    parser.add_argument("--new-tokens", type=int, default=160)
    parser.add_argument("--cases", type=int, default=6)
    options = parser.parse_args()
    keep_freed_memory()
    tokenizer = load_tokenizer(options.model)
    prompts = []
    for line in options.questions.read_bytes().splitlines()[: 2 * options.cases]:
        messages = [{"role": "user", "content": json.loads(line)["question"]}]
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        prompts.append(np.array(tokenizer.encode(text, add_special_tokens=False)))
    bench = make_bench(options, statistics.mean(map(len, prompts)), len(tokenizer), tokenizer.eos_token_id)

    print(f"Measured, with {describe_schedule(bench.schedule)}.")
    print("| Case | Acceptance | Gain (range) |\n|---|--:|--:|")
    numbers = range(options.cases)
    bench.compare("A lone straggler", [[bench.straggler_request(prompts[n], n)] for n in numbers])
    pairs = [[bench.group_request(prompts[n], n) for n in (2 * case, 2 * case + 1)] for case in numbers]
    bench.compare("16 rows", pairs)


if __name__ == "__main__":
    main()
