"""Scores a split with a checkpoint, or scores an existing ranks file."""

import json
from dataclasses import dataclass
from pathlib import Path

import tyro

from vlfast.console import run_command, say
from vlfast.data.address import Location
from vlfast.data.sources import DEFAULT_TEXT_ENCODER
from vlfast.engine.launch import run_on_ranks, writes
from vlfast.engine.settings import Data, Runtime
from vlfast.errors import InputError
from vlfast.ops.dispatch import kernels
from vlfast.vcr.settings import Subtask
from vlfast.visdial.settings import LongDialogs


@dataclass(frozen=True, kw_only=True)
class Evaluation(Runtime):
    """Give either --checkpoint and --data, or --ranks and --dialogs."""

    out: Path
    """The folder for metrics.json, scores.npz, and ranks.json or leaderboard.csv."""
    checkpoint: tuple[Path, ...] = ()
    """A checkpoint folder or a released file. For VisDial, several make an ensemble. For VCR, give
    the answer model and the rationale model, or one of them."""
    data: Data = None
    """A folder of shards, or its http(s)://, s3:// or gs:// address."""
    split: str = "val"
    long_dialogs: LongDialogs = "truncate"
    """discard leaves out long dialogs as the released code does; EvalAI needs them all."""
    model_config: Path | None = None
    """The ViLBERT JSON of a released file that is not of the published size."""
    text_encoder: str = DEFAULT_TEXT_ENCODER
    """The tokenizer of a released file."""
    subtask: Subtask | None = None
    """What a lone released VCR file was trained on. By default, answer."""
    new_tags: bool | None = None
    """Whether released VCR files were trained with new tags. By default TAB-VCR was, and R2C was
    not."""
    ranks: Path | None = None
    """An EvalAI ranks file to score."""
    dialogs: Path | None = None
    """The VisDial JSON that --ranks ranks."""
    dense: Path | None = None
    """Its dense annotations, for NDCG."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.locate_data(self.data)


def run(settings: Evaluation) -> dict[str, float]:
    out = settings.out
    if (out / "log.jsonl").exists() or (out / "model.safetensors").exists():
        raise InputError(
            f"{out} holds a run or a checkpoint, whose metrics.json would be overwritten. "
            "Choose another --out."
        )
    from_model = bool(settings.checkpoint or settings.data)
    if settings.ranks and settings.dialogs and not from_model:
        from vlfast.visdial.submission import score_ranks

        metrics = score_ranks(settings.ranks, settings.dialogs, settings.dense)
    elif (
        settings.checkpoint
        and settings.data
        and not (settings.ranks or settings.dialogs or settings.dense)
    ):
        from vlfast.data.reader import Split

        is_vcr = Split(settings.data, settings.split).manifest.method == "vcr"
        with kernels(settings.kernels):
            metrics = (_score_vcr if is_vcr else _score_visdial)(settings, settings.data)
    else:
        raise InputError(
            "Give either --checkpoint and --data, or --ranks, --dialogs and perhaps --dense."
        )
    if writes():
        out.mkdir(parents=True, exist_ok=True)
        (out / "metrics.json").write_text(json.dumps(metrics, indent=2) + "\n")
    return metrics


def _score_visdial(settings: Evaluation, data: Location) -> dict[str, float]:
    from vlfast.models.checkpoint import load_checkpoint
    from vlfast.visdial.evaluation import evaluate
    from vlfast.visdial.rounds import open_split

    split, out = open_split(data, settings.split), settings.out
    checkpoints = [
        load_checkpoint(path, settings.model_config, settings.text_encoder)
        for path in settings.checkpoint
    ]
    if writes():
        out.mkdir(parents=True, exist_ok=True)
    metrics = evaluate(checkpoints, split, out, settings, settings.long_dialogs)
    if not metrics:
        say(f"{split.folder} has no true answers. Submit {out / 'ranks.json'} to EvalAI.")
    return metrics


def _score_vcr(settings: Evaluation, data: Location) -> dict[str, float]:
    from vlfast.vcr.batches import open_split
    from vlfast.vcr.evaluation import checkpoints_by_task, evaluate

    split = open_split(data, settings.split)
    checkpoints = checkpoints_by_task(settings.checkpoint, settings.subtask, settings.new_tags)
    return evaluate(checkpoints, split, settings.out, settings)


def main() -> None:
    settings = tyro.cli(Evaluation, prog="python -m vlfast.evaluate")
    run_on_ranks("vlfast.evaluate", settings, lambda: run(settings))


if __name__ == "__main__":
    run_command(main)
