# DAPO with a reward that is all or nothing, so that many groups tie: write the sum out, within 16 tokens.
algorithm: {name: dapo, overlong_scale: 0.25}
models:
  actor: {path: HuggingFaceTB/SmolLM2-135M-Instruct, lr: 2.0e-5}
rewards:
  - function: rewards.py:shows_the_sum
data: {train: data/sums_train.jsonl, chat: true}
generation: {samples_per_prompt: 8, max_new_tokens: 16}
evaluation:
  sets: {sums: data/sums_eval.jsonl}
  samples_per_prompt: 4
  pass_at: [1, 4]
batch_size: 4
steps: 6
eval_every: 2
output: runs/dapo
