"""TAB-VCR's experiments."""

from dataclasses import replace

from vlfast.vcr.bert.settings import BertRecipe
from vlfast.vcr.settings import VcrRecipe

__all__ = ["r2c_answer", "r2c_rationale", "tabvcr_answer", "tabvcr_rationale", "vcr_bert"]


def tabvcr_answer() -> VcrRecipe:
    """TAB-VCR on Q→A."""
    return VcrRecipe(
        head="tabvcr",
        subtask="answer",
        select="q_a",
        batch_size=96,
        epochs=30,
        lr=2e-4,
        schedule="plateau",
        adam="l2",
        weight_decay=1e-4,
        clip_norm=1.0,
        patience=4,
    )


def tabvcr_rationale() -> VcrRecipe:
    """TAB-VCR on QA→R."""
    return replace(tabvcr_answer(), subtask="rationale", select="qa_r")


def r2c_answer() -> VcrRecipe:
    """R2C's head on precomputed object features, on Q→A."""
    return replace(tabvcr_answer(), head="r2c", new_tags=False)


def r2c_rationale() -> VcrRecipe:
    """R2C's head on precomputed object features, on QA→R."""
    return replace(tabvcr_rationale(), head="r2c", new_tags=False)


def vcr_bert() -> BertRecipe:
    """Adapts BERT to VCR, as for the released embeddings: 53,230 updates on the train split."""
    return BertRecipe(batch_size=32, epochs=1, lr=5e-5, warmup=10_000, clip_norm=1.0)
