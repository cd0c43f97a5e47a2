"""Writes a checkpoint in the format of the authors' released code."""

from dataclasses import dataclass
from pathlib import Path

import tyro

from vlfast.checkpoint.description import describe, find_checkpoint
from vlfast.console import run_command, say
from vlfast.errors import InputError
from vlfast.methods import METHODS


@dataclass(frozen=True, kw_only=True)
class Export:
    """Writes a checkpoint for the code of VisDial-BERT or of TAB-VCR."""

    checkpoint: Path
    """A checkpoint folder, or a run folder for its best/."""
    out: Path
    """The folder for model.pt, model_config.json and the tokenizer, or for best.th."""


def run(settings: Export) -> None:
    folder = find_checkpoint(settings.checkpoint)
    if (description := describe(folder)) is None:
        raise InputError(f"{folder} is not a checkpoint folder. Name a run's best/ or last/.")
    if changed_by := description.experiment and description.experiment.changed_by:
        raise InputError(
            f"{folder} holds a model that the class {changed_by} changed, so the authors' code "
            "cannot build it. Share the checkpoint folder and the experiment's file instead."
        )
    if not (method := METHODS.get(name := description.method)):
        raise InputError(f"{folder} holds a model of the method {name!r}. Upgrade vlfast.")
    notes = method.export(folder, settings.out)
    say("\n- ".join([f"Wrote {settings.out}. The released format holds weights alone:", *notes]))


def main() -> None:
    run(tyro.cli(Export, prog="python -m vlfast.export"))


if __name__ == "__main__":
    run_command(main, local=True)
