# DPO on pairs of a worked answer and an evasive or wrong one.
algorithm: {name: dpo, beta: 0.1}
models:
  actor: {path: HuggingFaceTB/SmolLM2-135M-Instruct, lr: 1.0e-5}
data: {train: data/sums_pairs_train.jsonl, chat: true}
batch_size: 4
steps: 6
output: runs/dpo
