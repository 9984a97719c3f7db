# GRPO with DeepSeek-V3 on 256 H100s. Planned and rehearsed, but not run, on that hardware.
# Give your own prompts as data.train.
algorithm: {name: grpo, kl_coef: 0.001, minibatches: 4}
models:
  actor: {path: deepseek-ai/DeepSeek-V3, lr: 1.0e-6}
rewards:
  - function: rewards.py:correct
data: {train: data/sums_train.jsonl, chat: true, max_prompt_tokens: 2048}
generation: {engine: vllm, samples_per_prompt: 8, max_new_tokens: 8192}
workload: {prompt_tokens: 512, new_tokens: 3000}
batch_size: 512
steps: 500
checkpoint_every: 20
cluster: {nodes: 32, devices_per_node: 8, device: h100}
output: runs/grpo_671b
