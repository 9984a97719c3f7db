# GRPO with Qwen3-8B at a context of 131,072 on 32 H100s. Planned and rehearsed, but not run, on that hardware.
# Give your own prompts as data.train, and a copy of the model with YaRN in its config.json.
algorithm: {name: grpo, kl_coef: 0.001, minibatches: 4}
models:
  actor: {path: Qwen/Qwen3-8B, lr: 1.0e-6}
rewards:
  - function: rewards.py:correct
data: {train: data/sums_train.jsonl, chat: true, max_prompt_tokens: 122880}
generation: {samples_per_prompt: 8, max_new_tokens: 8192}
workload: {prompt_tokens: 122880, new_tokens: 2000}
batch_size: 32
steps: 500
checkpoint_every: 20
cluster: {nodes: 4, devices_per_node: 8, device: h100}
output: runs/grpo_128k
