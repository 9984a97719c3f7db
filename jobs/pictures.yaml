# GRPO teaches SmolVLM to name the colour of a shape, from the reward alone. Draw the pictures first:
#   python jobs/pictures.py
# The set `shuffled` has the held-out rows with each other's pictures, so its reward cannot rise above chance, 0.25.
algorithm: grpo
models:
  actor: {path: HuggingFaceTB/SmolVLM-256M-Instruct, lr: 3.0e-6}
rewards:
  - function: pictures.py:correct
data:
  train: data/pictures/train.jsonl
  max_image_pixels: 262144 # one tile of 512 x 512, where the model's own processor makes 17
evaluation:
  sets: {held_out: data/pictures/held_out.jsonl, shuffled: data/pictures/shuffled.jsonl}
generation: {samples_per_prompt: 8, max_new_tokens: 2}
batch_size: 8
steps: 12
eval_every: 12
cluster: {nodes: 1, devices_per_node: 1, device: cpu}
output: runs/pictures
