"""BERT for VCR: adapting it to the task, and embedding queries and responses with it."""
