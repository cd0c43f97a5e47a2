"""ViLBERT's two stages before VisDial: Conceptual Captions, then VQA."""
