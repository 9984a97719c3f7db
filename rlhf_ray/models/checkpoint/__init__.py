"""A model's files as transformers stores them: finding, naming and reading their tensors."""
