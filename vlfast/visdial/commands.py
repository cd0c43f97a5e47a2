"""VisDial's sharding command. Only parsed flags load the code that does the work."""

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
    from vlfast.data.text.tokenizer import Tokenizer
    from vlfast.visdial.sharding import shard_visdial

    tokenizer = Tokenizer.load(text_encoder)
    shard_visdial(dialogs, out, split, tokenizer, dense, overwrite=overwrite, **vars(regions))
    report_new_split(out, split)
