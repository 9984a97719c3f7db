"""OpenAI's HTTP API, for `rlhf-ray serve` and for agents in training."""
