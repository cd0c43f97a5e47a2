"""TAB-VCR's experiments."""

from dataclasses import replace

from vlfast.vcr.bert.settings import BertRecipe
from vlfast.vcr.settings import VcrRecipe

__all__ = [
    "r2c_answer",
    "r2c_cnn_answer",
    "r2c_cnn_rationale",
    "r2c_detbn_answer",
    "r2c_detbn_rationale",
    "r2c_rationale",
    "r2cpp_answer",
    "r2cpp_rationale",
    "tabvcr_answer",
    "tabvcr_base_answer",
    "tabvcr_base_rationale",
    "tabvcr_finetune_answer",
    "tabvcr_finetune_rationale",
    "tabvcr_rationale",
    "vcr_bert",
]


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
    return _on_rationales(tabvcr_answer())


def r2c_answer() -> VcrRecipe:
    """R2C's head on precomputed object features, on Q→A."""
    return replace(tabvcr_answer(), head="r2c", new_tags=False)


def r2c_rationale() -> VcrRecipe:
    """R2C's head on precomputed object features, on QA→R."""
    return _on_rationales(r2c_answer())


def tabvcr_base_answer() -> VcrRecipe:
    """Base: TAB-VCR's head on a frozen ResNet-50, without new tags, on Q→A."""
    return replace(tabvcr_answer(), new_tags=False, resnet=50, class_predictor=True)


def tabvcr_base_rationale() -> VcrRecipe:
    """Base on QA→R."""
    return _on_rationales(tabvcr_base_answer())


def tabvcr_finetune_answer() -> VcrRecipe:
    """Finetune: Base with layer4 trained, on Q→A. The paper's rates are 1, 1/2, 1/4 and 1/8."""
    return replace(tabvcr_base_answer(), layer4_rate=1.0)


def tabvcr_finetune_rationale() -> VcrRecipe:
    """Finetune on QA→R."""
    return _on_rationales(tabvcr_finetune_answer())


def r2cpp_answer() -> VcrRecipe:
    """R2C++: R2C's head and auxiliary loss on a frozen ResNet-50, on Q→A."""
    return replace(r2c_answer(), resnet=50, class_predictor=True)


def r2cpp_rationale() -> VcrRecipe:
    """R2C++ on QA→R."""
    return _on_rationales(r2cpp_answer())


def r2c_detbn_answer() -> VcrRecipe:
    """R2C + Det-BN: layer4 is trained and sees masks, and the trunk tracks statistics, on Q→A."""
    return replace(r2cpp_answer(), layer4_rate=1.0, masks=True, trunk_norm="tracked")


def r2c_detbn_rationale() -> VcrRecipe:
    """R2C + Det-BN on QA→R."""
    return _on_rationales(r2c_detbn_answer())


def r2c_cnn_answer() -> VcrRecipe:
    """R2C as published, whose trunk takes the batch's statistics even in evaluation, on Q→A."""
    return replace(r2c_detbn_answer(), trunk_norm="batch", epochs=20)


def r2c_cnn_rationale() -> VcrRecipe:
    """R2C as published on QA→R."""
    return _on_rationales(r2c_cnn_answer())


def vcr_bert() -> BertRecipe:
    """Adapts BERT to VCR, as for the released embeddings: 53,230 updates on the train split."""
    warmup = "18.786%"  # 10,000 of those updates
    return BertRecipe(batch_size=32, epochs=1, lr=5e-5, warmup=warmup, clip_norm=1.0)


def _on_rationales(recipe: VcrRecipe) -> VcrRecipe:
    return replace(recipe, subtask="rationale", select="qa_r")
