"""Converts annotations and features into indexed WebDataset shards, and checks them."""

import gc
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from vlfast.console import run_command
from vlfast.data.remote.address import NOT_A_FOLDER
from vlfast.data.sources import DEFAULT_TEXT_ENCODER
from vlfast.errors import InputError
from vlfast.vcr.prepare.flags import VcrInputs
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
    from vlfast.data.text.tokenizer import Tokenizer
    from vlfast.visdial.sharding import shard_visdial

    tokenizer = Tokenizer.load(text_encoder)
    shard_visdial(dialogs, out, split, tokenizer, dense, overwrite=overwrite, **vars(regions))
    _report(out, split)


def vcr(inputs: Annotated[VcrInputs, tyro.conf.arg(name="")]) -> None:
    """Shards one split of Visual Commonsense Reasoning."""
    from vlfast.vcr.prepare.sharding import shard_vcr

    shard_vcr(inputs)
    _report(inputs.out, inputs.split)


def cc(
    captions: Path,
    split: str,
    out: Path,
    regions: Annotated[RegionFlags, tyro.conf.arg(name="")],
    text_encoder: str = DEFAULT_TEXT_ENCODER,
    overwrite: bool = False,
) -> None:
    """Shards one split of Conceptual Captions, skipping the rows that have no image.

    Args:
        captions: The split's TSV of captions and URLs, plain or gzipped.
        split: The name to store it under. Training reads train and val.
        out: The data set's folder, which gets one subfolder a split.
        regions: Where the regions come from. An image's id is the CRC-32 of its URL.
        text_encoder: The Hugging Face model, or the folder, whose tokenizer to use.
        overwrite: Replace the split if it exists, once the new one is complete.
    """
    from vlfast.data.text.tokenizer import Tokenizer
    from vlfast.pretrain.sharding import shard_cc

    shard_cc(captions, out, split, Tokenizer.load(text_encoder), regions, overwrite)
    _report(out, split)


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
    from vlfast.data.text.tokenizer import Tokenizer
    from vlfast.pretrain.sharding import shard_vqa

    tokenizer = Tokenizer.load(text_encoder)
    shard_vqa(questions, out, split, tokenizer, regions, annotations, answers, hold_out, overwrite)
    _report(out, split)


def _report(out: Path, split: str) -> None:
    from vlfast.data.overlap import report_new_split

    report_new_split(out, split)


@dataclass(frozen=True)
class DataSet:
    folder: tyro.conf.Positional[Path | None] = None
    """The data set's folder, which has one subfolder a split."""
    data: Path | None = None
    """The same, as a flag."""
    split: str | None = None
    """One split. By default all."""

    @property
    def path(self) -> Path:
        folders = {folder for folder in (self.folder, self.data) if folder}
        if len(folders) != 1:
            raise InputError("Name one data set's folder, either by itself or as --data.")
        if NOT_A_FOLDER.match(str(path := folders.pop())):
            raise InputError("This command reads local folders. Copy the data set to one first.")
        return path


def verify(given: Annotated[DataSet, tyro.conf.arg(name="")]) -> None:
    """Checks every file of a data set against its manifest."""
    from vlfast.data.verify import verify_splits

    verify_splits(given.path, given.split)


def inspect(given: Annotated[DataSet, tyro.conf.arg(name="")]) -> None:
    """Summarises a data set: its sources, sizes and lengths."""
    from vlfast.data.summary import summarise

    summarise(given.path, given.split)


def main() -> None:
    gc.set_threshold(100_000)  # annotations are millions of lists, which each collection visits
    run_command(
        lambda: tyro.extras.subcommand_cli_from_dict(
            {one.__name__: one for one in (visdial, vcr, cc, vqa, verify, inspect)},
            description=__doc__,
            config=(tyro.conf.FlagCreatePairsOff,),
        ),
        local=True,
    )


if __name__ == "__main__":
    main()
