"""From rows to a checked and tokenized data set, and the order in which a run reads it."""
