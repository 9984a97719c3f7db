# Stage 2 of 2: GRPO rewards only the right product, and the model finds that it should always use the tool.
algorithm: {name: grpo}
models:
  actor: {path: ../runs/tool-sft/export/actor, lr: 1.0e-5}
rewards:
  - function: rewards.py:correct
data: {train: data/products_train.jsonl, eval: data/products_eval.jsonl, chat: true}
generation:
  tools: [tools.py:multiply]
  samples_per_prompt: 8
  max_turns: 3
  max_new_tokens: 128
batch_size: 4
steps: 12
output: runs/tool-grpo
