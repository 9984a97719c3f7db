"""Plain transformers, one sequence at a time: the independent answer that algorithms are held to."""

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from . import tiny
from .harness import OPTIMIZER


def language_model(path):
    return AutoModelForCausalLM.from_pretrained(path).eval()


def classifier(path):
    return AutoModelForSequenceClassification.from_pretrained(path).eval()


def logprobs(model, prompt, response, temperature=None):
    """With a temperature, as a sampler has it: over the tokenizer's ids alone."""
    logits = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
    if temperature is not None:
        logits = logits[:, : tiny.TOKENS] / temperature
    return logits.log_softmax(-1)[range(len(response)), response]


def head(model, ids):
    """The scalar head at every position."""
    return model.score(model.model(torch.tensor([ids])).last_hidden_state)[0, :, 0]


def adamw(model):
    return torch.optim.AdamW(model.parameters(), weight_decay=0.0, **OPTIMIZER)


def update(model, optimizer, loss):
    """Returns the loss and the gradient's norm."""
    optimizer.zero_grad()
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return loss.item(), norm.item()


def by_step(samples):
    steps = sorted({sample["step"] for sample in samples})
    return [[sample for sample in samples if sample["step"] == step] for step in steps]
