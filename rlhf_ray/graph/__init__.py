"""The graph of one step: how it is built, its nodes, and the values between them."""
