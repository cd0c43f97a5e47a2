"""The training loop, its optimiser and its run folder. It knows no method."""
