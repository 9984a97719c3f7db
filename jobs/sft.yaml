# Stage 1 of 3: imitate worked answers. Run the stages from the repository's root.
algorithm: {name: sft}
models:
  actor: {path: HuggingFaceTB/SmolLM2-135M-Instruct, lr: 5.0e-5}
data: {train: data/sums_train.jsonl, eval: data/sums_eval.jsonl, chat: true}
batch_size: 8
steps: 6
output: runs/sft
