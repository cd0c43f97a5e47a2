"""Where tokens and features come from, by the names that manifests and checkpoints record."""

DEFAULT_TEXT_ENCODER = "google-bert/bert-base-uncased"
VISUAL_GENOME = "visual-genome"  # the detector behind bottom-up TSVs and released checkpoints
RELEASED_EMBEDDINGS = "released-bert-da"  # R2C's H5 files, behind the released VCR checkpoints
