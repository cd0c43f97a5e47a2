"""Regions from image files: decoding, a detector, and the features of its boxes."""
