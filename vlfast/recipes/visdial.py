"""VisDial-BERT's experiments."""

from dataclasses import replace

from vlfast.visdial.settings import VisDialRecipe

__all__ = [
    "visdial_base",
    "visdial_dense",
    "visdial_dense_fast",
    "visdial_dense_nsp",
    "visdial_fast",
    "visdial_text",
    "visdial_text_fast",
    "visdial_text_heads",
    "visdial_text_inconsistency",
    "visdial_text_nsp",
    "visdial_text_zero_shot",
]


def visdial_base() -> VisDialRecipe:
    """The paper's model: 80 sequences an update, a true and a false answer for each round."""
    return VisDialRecipe(
        images=True,
        attention="joint",
        objective="nsp",
        options=2,
        nsp_weight=1.0,
        token_mask_rate=0.10,
        region_mask_rate=0.15,
        batch_size=40,
        steps=200_000,
        lr=2e-5,
        warmup="5%",  # 10,000 updates
        min_lr=1e-5,
        validate_every="5%",
    )


def visdial_text() -> VisDialRecipe:
    """The paper's language-only model: 128 sequences an update."""
    return replace(
        visdial_base(), images=False, batch_size=64, token_mask_rate=0.15, region_mask_rate=0.0
    )


def visdial_text_zero_shot() -> VisDialRecipe:
    """BERT's next-sentence head, validated untouched."""
    return replace(visdial_text(), max_steps=0)


def visdial_text_heads() -> VisDialRecipe:
    """The language-only model with only its heads trained."""
    return replace(visdial_text(), heads_only=True)


def visdial_text_nsp() -> VisDialRecipe:
    """The language-only model without the masked-word loss."""
    return replace(visdial_text(), word_weight=0.0)


def visdial_text_inconsistency() -> VisDialRecipe:
    """The language-only model, with half of each batch spent on finding replaced answers."""
    return replace(visdial_text(), inconsistency="random")


def visdial_dense() -> VisDialRecipe:
    """The paper's finetuning on dense relevance, in the mode and with the streams of --init."""
    return VisDialRecipe(
        objective="dense",
        batch_size=10,
        epochs=10,
        lr=1e-4,
        warmup="50%",  # 1,000 of the paper's 2,000 updates
        horizon="1000%",  # 20,000
        min_lr=1e-5,
        validate_every="10%",  # an epoch
        select="ndcg",
    )


def visdial_dense_nsp() -> VisDialRecipe:
    """Dense finetuning that keeps the binary loss, trading NDCG for MRR."""
    return replace(visdial_dense(), nsp_weight=1.0)


def visdial_fast() -> VisDialRecipe:
    """Shared attention, narrowed options, and a softmax over all of them."""
    return VisDialRecipe(
        images=True,
        attention="shared",
        option_layers="25%",
        new_stream="closed",
        objective="softmax",
        token_mask_rate=0.10,
        region_mask_rate=0.15,
        batch_size=40,
        epochs=3,
        lr=1e-4,
        warmup="10%",
    )


def visdial_text_fast() -> VisDialRecipe:
    """The fast recipe without images."""
    return replace(visdial_fast(), images=False, token_mask_rate=0.15, region_mask_rate=0.0)


def visdial_dense_fast() -> VisDialRecipe:
    """Dense finetuning of the ranking score itself, held near the starting model's."""
    return replace(
        visdial_dense(),
        dense_target="normalised",
        dense_score="difference",
        anchor_weight=0.4,
        epochs=4,
        warmup="10%",
        horizon=None,
        min_lr=0.0,
        validate_every=None,
    )
