"""Shards: their format, writer, reader and sample order."""
