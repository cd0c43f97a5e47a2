"""VisDial-BERT."""
