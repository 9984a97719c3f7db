# Stage 3 of 3: PPO on the export of sft.yaml. That of reward_model.yaml is the reward, and the critic's start.
algorithm: {name: ppo, kl_coef: 0.05}
models:
  actor: {path: ../runs/sft/export/actor, lr: 5.0e-6}
  critic: {path: ../runs/reward_model/export/reward, lr: 1.0e-5}
rewards:
  - model: ../runs/reward_model/export/reward
data: {train: data/sums_train.jsonl, eval: data/sums_eval.jsonl, chat: true}
generation: {max_new_tokens: 16}
batch_size: 8
steps: 3
output: runs/ppo
