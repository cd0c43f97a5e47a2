"""The sharding commands of both stages. Only parsed flags load the code that does the work."""

from pathlib import Path
from typing import Annotated

import tyro

from vlfast.data.sources import DEFAULT_TEXT_ENCODER
from vlfast.errors import InputError
from vlfast.vision.flags import CaptionFlags, RegionFlags


def cc(
    split: str,
    out: Path,
    regions: Annotated[CaptionFlags, tyro.conf.arg(name="")],
    captions: Path | None = None,
    text_encoder: str = DEFAULT_TEXT_ENCODER,
    overwrite: bool = False,
) -> None:
    """Shards one split of Conceptual Captions, skipping the rows that have no image.

    Args:
        captions: The split's TSV of captions and URLs, plain or gzipped.
        split: The name to store it under. Training reads train and val.
        out: The data set's folder, which gets one subfolder a split.
        regions: Where the regions come from. With --captions, an image's id is the CRC-32 of its
            URL.
        text_encoder: The Hugging Face model, or the folder, whose tokenizer to use.
        overwrite: Replace the split if it exists, once the new one is complete.
    """
    from vlfast.data.overlap import report_new_split
    from vlfast.models.families import sharding_tokenizer
    from vlfast.pretrain.sharding import shard_cc, shard_webdataset

    if bool(captions) == bool(regions.webdataset):
        raise InputError("Give either --captions with --features or --images, or --webdataset.")
    tokenizer = sharding_tokenizer(text_encoder)
    if captions:
        shard_cc(captions, out, split, tokenizer, regions, overwrite)
    else:
        shard_webdataset(out, split, tokenizer, regions, overwrite)
    report_new_split(out, split)


def vqa(
    questions: tuple[Path, ...],
    split: str,
    out: Path,
    regions: Annotated[RegionFlags, tyro.conf.arg(name="")],
    annotations: tuple[Path, ...] = (),
    answers: Path | None = None,
    hold_out: int = 0,
    text_encoder: str = DEFAULT_TEXT_ENCODER,
    overwrite: bool = False,
) -> None:
    """Shards one split of VQA v2.

    Args:
        questions: The questions' JSON files, plain or gzipped.
        split: The name to store them under. Training reads train and val.
        out: The data set's folder, which gets one subfolder a split.
        regions: Where the regions come from.
        annotations: The answers' JSON files. A test split has none.
        answers: The head's answers in order, as a JSON or pickled list. By default those of the
            folder's train split, or else all that are the consensus on nine questions or more.
        hold_out: This many of the last file's questions, those with the highest ids, go to a
            split named val. ViLBERT holds out 3000.
        text_encoder: The Hugging Face model, or the folder, whose tokenizer to use.
        overwrite: Replace the split if it exists, once the new one is complete.
    """
    from vlfast.data.overlap import report_new_split
    from vlfast.models.families import sharding_tokenizer
    from vlfast.pretrain.sharding import shard_vqa

    tokenizer = sharding_tokenizer(text_encoder)
    shard_vqa(questions, out, split, tokenizer, regions, annotations, answers, hold_out, overwrite)
    report_new_split(out, split)
