"""Images as data: their files, the pixels that a model takes, and the ids that stand for them among tokens."""
