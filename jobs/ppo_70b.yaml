# PPO with a 70B actor and an 8B critic, on 128 H100s. Planned, but not run, on that hardware.
# To train, give your prompts, and your reward model (such as a reward_model job's export) twice:
#   data.train=prompts.parquet rewards.0.model=FOLDER models.critic.path=FOLDER
algorithm: {name: ppo, kl_coef: 0.05, minibatches: 8}
models:
  actor: {path: meta-llama/Llama-3.1-70B-Instruct, lr: 1.0e-6}
  critic: {path: meta-llama/Llama-3.1-8B-Instruct, lr: 5.0e-6}
rewards:
  - model: meta-llama/Llama-3.1-8B-Instruct # stands for the shape of your reward model
data:
  max_prompt_tokens: 1024
  overlong: drop
generation: {max_new_tokens: 1024}
workload: {prompt_tokens: 1024, new_tokens: 1024}
batch_size: 2048
steps: 500
checkpoint_every: 50
cluster: {nodes: 16, devices_per_node: 8, device: h100, wait_seconds: 1200}
output: runs/ppo_70b
