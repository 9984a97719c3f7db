# GRPO with a rule reward that a small model can learn in a few steps: answer in arithmetic, not in words.
algorithm: {name: grpo}
models:
  actor: {path: HuggingFaceTB/SmolLM2-135M-Instruct, lr: 3.0e-5}
rewards:
  - function: rewards.py:arithmetic
data: {train: data/sums_train.jsonl, eval: data/sums_eval.jsonl, chat: true}
generation: {samples_per_prompt: 8, max_new_tokens: 16}
batch_size: 4
steps: 6
output: runs/grpo
