# Stage 2 of 3: turn the export of sft.yaml into a reward model.
algorithm: {name: reward_model}
models:
  reward: {path: ../runs/sft/export/actor, lr: 2.0e-5}
data: {train: data/sums_pairs_train.jsonl, eval: data/sums_pairs_eval.jsonl, chat: true}
batch_size: 8
steps: 4
output: runs/reward_model
