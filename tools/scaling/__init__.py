"""The cases of tools/scale.py, and the files that they read."""
