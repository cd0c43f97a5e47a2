"""Readers of the feature files that other projects write, one a format."""
