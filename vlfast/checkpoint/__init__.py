"""Describing, matching and starting from saved weights, for any model."""
