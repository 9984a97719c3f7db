# PPO teaches distilgpt2 to continue a review kindly, as judged by a sentiment classifier.
# All six calls run on a searched plan over two CPU devices.
algorithm:
  name: ppo
  kl_coef: 0.02
models:
  actor: {path: distilbert/distilgpt2, lr: 3.0e-5}
  critic: {lr: 3.0e-5}
rewards:
  - model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    label: POSITIVE
data:
  train: data/reviews_train.jsonl
  eval: data/reviews_eval.jsonl
generation: {max_new_tokens: 12, min_new_tokens: 12}
batch_size: 32
steps: 20
eval_every: 5
cluster: {nodes: 1, devices_per_node: 2, device: cpu}
output: runs/quickstart
