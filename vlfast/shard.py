"""Converts annotations and features into indexed WebDataset shards, and checks them."""

import gc
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated

import tyro

from vlfast.console import run_command
from vlfast.data.remote.address import NOT_A_FOLDER
from vlfast.errors import InputError
from vlfast.methods import METHODS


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
    sharding = (address for method in METHODS.values() for address in method.sharding)
    run_command(
        lambda: tyro.extras.subcommand_cli_from_dict(
            {one.__name__: one for one in (*map(resolve_name, sharding), verify, inspect)},
            description=__doc__,
            config=(tyro.conf.FlagCreatePairsOff,),
        ),
        local=True,
    )


if __name__ == "__main__":
    main()
