# On-policy distillation. The teacher is what jobs/sft.yaml exports, so run that first, from the repository's root.
algorithm: {name: distill}
models:
  actor: {path: HuggingFaceTB/SmolLM2-135M-Instruct, lr: 5.0e-5}
  teacher: {path: ../runs/sft/export/actor}
data: {train: data/sums_train.jsonl, eval: data/sums_eval.jsonl, chat: true}
generation: {samples_per_prompt: 4, max_new_tokens: 16}
evaluation: {samples_per_prompt: 2}
batch_size: 8
steps: 10
eval_every: 2
output: runs/distill
