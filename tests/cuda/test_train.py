"""The whole `train` command on one GPU, through Ray: evaluation, checkpoints and export too."""

import json
import os
import subprocess
import sys

import pytest
import transformers
import yaml

from .. import tiny
from ..harness import PROMPTS
from .conftest import ON_NULL_GPU

# Sizes that every GPU kernel takes.
SIZES = {
    "hidden_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
}
# The null GPU draws the same tokens for every sample, and a group of equal rewards would not be trained.
REWARD = """
def score(completions, **_):
    return [float(number % 3) for number in range(len(completions))]
"""

pytestmark = pytest.mark.timeout(1500)


@pytest.mark.parametrize(
    ("engine", "actor", "chosen"),
    [("builtin", {}, "builtin"), ("auto", {}, "vllm"), ("auto", {"lora": {"rank": 4}}, "vllm")],
    ids=["builtin", "vllm", "vllm-lora"],
)
def test_grpo_runs_with_every_fast_path(tmp_path, engine, actor, chosen):
    (tmp_path / "reward.py").write_text(REWARD)
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in PROMPTS))
    path = tiny.save_model(tmp_path / "actor", "qwen3", **SIZES)
    transformers.AutoModelForCausalLM.from_pretrained(path, dtype="bfloat16").save_pretrained(
        tmp_path / "half"
    )
    tiny.tokenizer().save_pretrained(tmp_path / "half")
    job = {
        "algorithm": {"name": "grpo", "kl_coef": 0.01},
        "models": {"actor": {"path": str(tmp_path / "half"), **actor}},
        "rewards": [{"function": "reward.py:score"}],
        "data": {"train": "rows.jsonl", "eval": "rows.jsonl"},
        "generation": {"engine": engine, "samples_per_prompt": 2, "max_new_tokens": 8},
        "batch_size": 2,
        "steps": 3,
        "eval_every": 2,
        "checkpoint_every": 2,
        "cluster": {"devices_per_node": 1},
        "output": str(tmp_path / "run"),
    }
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    command = [sys.executable, "-m", "rlhf_ray", "train", str(tmp_path / "job.yaml")]

    subprocess.run(command, env=environment, check=True)

    plan = json.loads((tmp_path / "run/plan.json").read_text())
    assert plan["engines"] == {"actor_gen": chosen}
    assert "H100" in plan["cluster"]["device"]["name"].upper() or not ON_NULL_GPU
    assert plan["cluster"]["device"]["lacks"] == []
    lines = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    steps = [line for line in lines if "loss" in line]
    assert [line["step"] for line in steps] == [1, 2, 3]
    assert all(line["response_tokens"] > 0 and line["logprob_gap"] < 0.1 for line in steps)
    assert any("eval_reward" in line for line in lines)
    assert (tmp_path / "run/export/actor/model.safetensors").exists()
