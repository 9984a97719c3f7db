"""A dry run of a GPU plan: the real engines and reallocation on meta tensors, with no GPU and no weights."""
