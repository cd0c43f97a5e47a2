"""The one- and two-stream encoder, and its checkpoints."""
