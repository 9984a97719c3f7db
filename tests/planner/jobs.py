"""Jobs that the planner's tests share."""

from dataclasses import replace

from jobs.benchmarks.flows import fixed_work, grpo, ppo, shape
from planner.hardware.profiles import GIB, H100, cpu_hardware
from planner.shapes.model import ModelShape

TINY = ModelShape(layers=4, hidden=64, heads=4, kv_heads=2, head_dim=16, ffn=128, vocab=256)
LLAMA_8B, LLAMA_70B = shape("meta-llama/Llama-3.1-8B"), shape("meta-llama/Llama-3.1-70B")
QWEN_4B = shape("Qwen/Qwen3-4B")
HOST = cpu_hardware(2, 16 * GIB)

TINY_PPO = ppo(TINY, TINY, fixed_work(8, 16, 16))
GRPO_4B = grpo(QWEN_4B, fixed_work(16, 128, 256, samples=4))


def h100(**changes):
    return replace(H100, **changes)
