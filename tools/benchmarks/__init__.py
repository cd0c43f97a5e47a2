"""The cases and peers of tools/bench.py."""
