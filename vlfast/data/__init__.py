"""Shards: their format, writer, reader and sample order, and the sources of features."""
