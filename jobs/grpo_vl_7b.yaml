# GRPO on Geometry3K with a model that reads images, on one node of H100s. Planned, but not run, on that hardware.
# The data comes from the Hub, which needs the extra `hub`.
algorithm: {name: grpo, kl_coef: 0.01, minibatches: 4}
models:
  actor: {path: Qwen/Qwen2.5-VL-7B-Instruct, lr: 1.0e-6}
rewards:
  - function: rewards.py:correct
data:
  train: hiyouga/geometry3k:train
  eval: hiyouga/geometry3k:test
  max_prompt_tokens: 1024
  overlong: drop
generation: {samples_per_prompt: 5, max_new_tokens: 2048}
workload: {prompt_tokens: 350, image_tokens: 260, new_tokens: 400}
batch_size: 512
epochs: 15
eval_every: 5
checkpoint_every: 20
cluster: {nodes: 1, devices_per_node: 8, device: h100}
output: runs/grpo_vl_7b
