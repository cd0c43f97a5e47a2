"""ViLBERT's stages between BERT and VisDial."""

from dataclasses import replace

from vlfast.pretrain.settings import CC, LIMITS, VQA, CcRecipe, VqaRecipe

__all__ = ["cc_pretrain", "vqa_fast", "vqa_pretrain"]


def cc_pretrain() -> CcRecipe:
    """Masked words, masked regions and alignment on Conceptual Captions, from BERT."""
    return CcRecipe(
        max_length=LIMITS[CC].max_length,
        batch_size=512,
        epochs=10,
        shuffle_window=16,  # of some 3,300 shards, each a random draw; all could not stay open
        lr=1e-4,
        warmup="10%",
        adam="bert",
        clip_norm=1.0,
    )


def vqa_pretrain() -> VqaRecipe:
    """VQA v2, from the result of cc_pretrain."""
    return VqaRecipe(
        max_length=LIMITS[VQA].max_length,
        batch_size=256,
        epochs=20,
        lr=4e-5,
        schedule="drops",
        warmup="10%",
        adam="bert",
        clip_norm=1.0,
    )


def vqa_fast() -> VqaRecipe:
    """VQA v2 straight from a text encoder: a closed stream, a fitted head, and a softmax."""
    return replace(
        vqa_pretrain(),
        new_stream="closed",
        new_head="fitted",
        objective="softmax",
        epochs=8,
        lr=1e-4,
        head_lr=1e-3,
        schedule="linear",
        adam="decoupled",
        clip_norm=None,
    )
