"""What `python -m vlfast.shard vcr` does: from VCR's files to a split."""
