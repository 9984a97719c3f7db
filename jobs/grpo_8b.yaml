# GRPO on GSM8K with an 8B model, on one node of H100s. Planned, but not run, on that hardware.
# The data comes from the Hub, which needs the extra `hub`.
algorithm: {name: grpo, kl_coef: 0.001, minibatches: 4}
models:
  actor: {path: Qwen/Qwen3-8B, lr: 1.0e-6}
rewards:
  - function: rewards.py:correct
data:
  train: openai/gsm8k:main:train
  eval: openai/gsm8k:main:test
  chat: true
  chat_template_kwargs: {enable_thinking: false}
  max_prompt_tokens: 512
generation: {samples_per_prompt: 8, max_new_tokens: 1024}
workload: {prompt_tokens: 128, new_tokens: 350}
batch_size: 256
epochs: 5
eval_every: 10
checkpoint_every: 20
cluster: {nodes: 1, devices_per_node: 8, device: h100}
output: runs/grpo_8b
