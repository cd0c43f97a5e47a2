"""Single ops, each against the best stock PyTorch for it."""
