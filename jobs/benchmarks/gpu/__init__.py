"""The benchmark for one GPU. It imports neither Ray, vLLM nor pydantic."""
