# Stage 1 of 2: the format of a tool call. A third of these conversations use the tool, and the rest just answer.
algorithm: {name: sft}
models:
  actor: {path: HuggingFaceTB/SmolLM2-135M-Instruct, lr: 2.0e-4, schedule: linear}
data: {train: data/products_sft.jsonl, chat_template: tools.jinja}
batch_size: 8
epochs: 4
output: runs/tool-sft
