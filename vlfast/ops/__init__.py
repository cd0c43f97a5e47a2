"""Ops: each has a plain PyTorch definition and a dispatch to the extension."""
