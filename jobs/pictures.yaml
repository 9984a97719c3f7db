# GRPO teaches SmolVLM which signs are warnings, from the reward alone. Draw the pictures first:
#   python jobs/pictures.py
# The set `shuffled` has the held-out rows with each other's pictures, so its reward stays at chance.
algorithm: grpo
models:
  actor: {path: HuggingFaceTB/SmolVLM-256M-Instruct, lr: 1.0e-5}
rewards:
  - function: pictures.py:correct
data:
  train: data/pictures/train.jsonl
  max_image_pixels: 262144 # one tile of 512 x 512, where the model's own processor makes 17
evaluation:
  sets: {held_out: data/pictures/held_out.jsonl, shuffled: data/pictures/shuffled.jsonl}
generation: {samples_per_prompt: 8, max_new_tokens: 2}
batch_size: 8
steps: 20
eval_every: 10
cluster: {nodes: 1, devices_per_node: 1, device: cpu}
output: runs/pictures
