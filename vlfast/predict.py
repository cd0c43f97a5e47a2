"""Answers a file of rows with a checkpoint. Nothing is sharded first."""

from dataclasses import dataclass
from pathlib import Path

import tyro

from vlfast.console import refuse_credentials, run_command, say
from vlfast.data.files.predictions import PredictionFile
from vlfast.data.sources import DEFAULT_TEXT_ENCODER
from vlfast.engine.launch import tune_allocator
from vlfast.engine.settings import ScoringPrecision
from vlfast.errors import InputError, flag
from vlfast.ops.dispatch import Kernels, kernels


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """Writes each row's id, its answer, and all its options with their scores, best first."""

    checkpoint: Path
    """A run, a checkpoint folder, a released file, or OWNER/NAME[@REVISION] on the hub."""
    rows: Path
    """A JSON Lines, JSON, CSV or Parquet file. Labels are not needed, and not read."""
    columns: tuple[str, ...] = ()
    """The file's own names for a row's fields, such as id=question_id options=choices."""
    features: tuple[Path, ...] = ()
    """The feature files in which each row's image is an id."""
    feature_source: str | None = None
    """The name of the detector that made --features, as it was given for sharding."""
    images: tuple[Path, ...] = ()
    """The folders in which each row's image is a path. For a model that was trained on --images."""
    out: Path
    """The file to write, ending in .jsonl or .csv. It replaces only unedited predictions."""
    detector: str | None = None
    """Where the detector or backbone that made the model's features is now, if it has moved."""
    device: str | None = None
    """cpu, cuda or cuda:N. By default a GPU if there is one."""
    precision: ScoringPrecision = "auto"
    """As for evaluate."""
    kernels: Kernels = "auto"
    """As for evaluate."""
    max_regions: int | None = None
    """Rows of an image to read, the whole-image row included. By default the checkpoint's limit."""
    recipe: str | None = None
    """The FILE.py of an experiment that changed the model. It is run, so trust it."""
    model_config: Path | None = None
    """The ViLBERT JSON of a released file that is not of the published size."""
    text_encoder: str = DEFAULT_TEXT_ENCODER
    """The tokenizer of a released file."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            refuse_credentials(value, flag(name))
        if self.features and self.images:
            raise InputError("--features and --images each supply the regions. Give one of them.")
        if self.feature_source and not self.features:
            raise InputError("--feature-source describes --features. Give both or neither.")


def run(settings: Prediction) -> int:
    """Returns the number of rows."""
    out = PredictionFile(settings.out)
    from vlfast.visdial.prediction import predict
    from vlfast.visdial.ranker import Ranker

    with kernels(settings.kernels):
        ranker = Ranker.from_checkpoint(
            settings.checkpoint,
            config=settings.model_config,
            device=settings.device,
            precision=settings.precision,
            detector=settings.detector,
            recipe=settings.recipe,
            text_encoder=settings.text_encoder,
            graphs=False,
            max_regions=settings.max_regions,
        )
        sources = settings.features, settings.feature_source, settings.images
        count = out.write(predict(ranker, settings.rows, settings.columns, *sources))
    say(f"Wrote {count:,} predictions to {settings.out}.")
    return count


def main() -> None:
    settings = tyro.cli(Prediction, prog="python -m vlfast.predict")
    tune_allocator()
    run(settings)


if __name__ == "__main__":
    run_command(main, local=True)
