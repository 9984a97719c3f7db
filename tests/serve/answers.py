"""What plain transformers answers."""

import torch

from .. import tiny


def greedy(model, tokenizer, ids, max_tokens):
    """The text, the finish reason and the count of new tokens."""
    new = model.generate(
        torch.tensor([ids]),
        attention_mask=torch.ones(1, len(ids), dtype=torch.long),
        do_sample=False,
        max_new_tokens=max_tokens,
        suppress_tokens=list(range(tiny.TOKENS, tiny.EMBEDDING_ROWS)),
    )[0, len(ids) :].tolist()
    stops = new[-1] in model.generation_config.eos_token_id
    text = tokenizer.decode(new[: len(new) - stops], skip_special_tokens=True)
    return text, "stop" if stops else "length", len(new)
