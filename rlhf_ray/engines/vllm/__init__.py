"""Generation on vLLM, and the handover of weights to it."""
