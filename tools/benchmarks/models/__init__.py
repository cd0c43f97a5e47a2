"""Training and scoring with whole models, and the peers that they are timed against."""
