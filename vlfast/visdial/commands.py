"""VisDial's sharding commands. Only parsed flags load the code that does the work."""

from pathlib import Path
from typing import Annotated

import tyro

from vlfast.data.sources import DEFAULT_TEXT_ENCODER
from vlfast.vision.flags import RegionFlags


def visdial(
    dialogs: Path,
    split: str,
    out: Path,
    regions: Annotated[RegionFlags, tyro.conf.arg(name="")],
    dense: Path | None = None,
    text_encoder: str = DEFAULT_TEXT_ENCODER,
    overwrite: bool = False,
) -> None:
    """Shards one split of Visual Dialog.

    Args:
        dialogs: The split's JSON file, v1.0 or v0.9, plain or gzipped.
        split: The name to store it under. Training reads train and val.
        out: The data set's folder, which gets one subfolder a split.
        regions: Where the regions come from. Without any, the split holds text alone.
        dense: Dense relevance annotations, for NDCG and dense finetuning.
        text_encoder: The Hugging Face model, or the folder, whose tokenizer to use.
        overwrite: Replace the split if it exists, once the new one is complete.
    """
    from vlfast.data.overlap import report_new_split
    from vlfast.models.families import sharding_tokenizer
    from vlfast.visdial.sharding import shard_visdial

    tokenizer = sharding_tokenizer(text_encoder)
    shard_visdial(dialogs, out, split, tokenizer, dense, overwrite=overwrite, **vars(regions))
    report_new_split(out, split)


def choices(
    rows: Path,
    split: str,
    out: Path,
    regions: Annotated[RegionFlags, tyro.conf.arg(name="")],
    columns: tuple[str, ...] = (),
    hold_out: float = 0.0,
    text_encoder: str = DEFAULT_TEXT_ENCODER,
    overwrite: bool = False,
) -> None:
    """Shards your own questions with options, which train with the VisDial recipes.

    Args:
        rows: A .jsonl, .json, .csv or .parquet file. A row has a question and options, and may
            have an id, an image, a caption, history, a label and relevance.
        split: The name to store it under. Training reads train and val.
        out: The data set's folder, which gets one subfolder a split.
        regions: Where the regions come from. A row's image is an id in --features, or a path
            under --images. Without either, the split holds text alone.
        columns: The file's own names, as NAME=THEIRS. Options may have a column each, as in
            options=A,B,C,D.
        hold_out: This share of the images, with all their rows, goes to a split named val.
        text_encoder: The Hugging Face model, or the folder, whose tokenizer to use.
        overwrite: Replace the split if it exists, once the new one is complete.
    """
    from vlfast.data.overlap import report_new_split
    from vlfast.models.families import sharding_tokenizer
    from vlfast.visdial.choices import shard_choices

    tokenizer = sharding_tokenizer(text_encoder)
    shard_choices(rows, out, split, tokenizer, regions, columns, hold_out, overwrite)
    report_new_split(out, split)
