"""Independent answers: plain transformers in one process, one sequence at a time."""

import copy
import re
import tempfile

import numpy as np
import torch
import transformers
from safetensors.torch import load_file

from rlhf_ray.models.exporting.export import checkpoint_tensors

UNTRAINED = re.compile("visual|vision|multi_modal|e_score_correction")


def load(path, classifier=False):
    auto = (
        transformers.AutoModelForSequenceClassification if classifier else transformers.AutoModelForCausalLM
    )
    if hasattr(transformers.AutoConfig.from_pretrained(path), "vision_config") and not classifier:
        auto = transformers.AutoModelForImageTextToText
    return auto.from_pretrained(path, attn_implementation="eager", dtype=torch.float32).eval()


def ids(tokens):
    return torch.tensor(tokens, dtype=torch.long)[None]


def distributions(model, tokens, mask):
    """Log-probs [trained tokens, vocab]."""
    return model(ids(tokens), use_cache=False).logits[0, np.flatnonzero(mask) - 1].log_softmax(-1)


def logprobs(model, batch):
    pairs = zip(batch.tokens, batch.mask, strict=True)
    return [distributions(model, tokens, mask).gather(1, ids(tokens[mask]).T)[:, 0] for tokens, mask in pairs]


def values(model, tokens, mask):
    return model.score(model.base_model(ids(tokens))[0])[0, np.flatnonzero(mask) - 1, 0]


def weighted_loss(model, batch):
    """The loss of `ranks.WEIGHTED`."""
    if hasattr(model, "score"):
        terms = [
            np.sin(n + 1) * (values(model, tokens, mask) - 1).square() + model(ids(tokens)).logits[0, 0]
            for n, (tokens, mask) in enumerate(zip(batch.tokens, batch.mask, strict=True))
        ]
    else:
        terms = [-np.sin(n + 1) * scored for n, scored in enumerate(logprobs(model, batch))]
    return torch.cat(terms).mean()


def greedy(model, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(model(ids(tokens), use_cache=False).logits[0, -1].argmax()))
    return tokens[len(prompt) :]


def stored(model, gradients=False):
    """Weights or their gradients, under the names and in the form that a checkpoint has them."""
    twin = copy.deepcopy(model)
    for theirs, ours in zip(twin.parameters(), model.parameters(), strict=True) if gradients else ():
        theirs.data = torch.zeros_like(ours) if ours.grad is None else ours.grad.clone()
    with tempfile.TemporaryDirectory() as folder:
        twin.save_pretrained(folder)
        found = load_file(f"{folder}/model.safetensors")
        return {name: tensor.clone() for name, tensor in found.items() if not UNTRAINED.search(name)}


def as_stored(spec, tensors, factor=1):
    return {key: part * factor for item in tensors.items() for key, part in checkpoint_tensors(spec, *item)}


def assert_close(ours, theirs, atol=2e-5):
    torch.testing.assert_close([torch.as_tensor(one) for one in ours], list(theirs), atol=atol, rtol=1e-4)
