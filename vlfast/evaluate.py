"""Scores a split with a checkpoint, or scores an existing ranks file."""

import json
from dataclasses import dataclass
from pathlib import Path

import tyro

from vlfast.console import format_metrics, run_command, say
from vlfast.data.sources import DEFAULT_TEXT_ENCODER
from vlfast.engine.settings import Runtime
from vlfast.errors import InputError
from vlfast.ops.dispatch import kernels
from vlfast.visdial.settings import LongDialogs


@dataclass(frozen=True, kw_only=True)
class Evaluation(Runtime):
    """Give either --checkpoint and --data, or --ranks and --dialogs."""

    out: Path
    """The folder for metrics.json, scores.npz and ranks.json."""
    checkpoint: tuple[Path, ...] = ()
    """A checkpoint folder or a released file. Several make an ensemble."""
    data: Path | None = None
    """A folder of shards."""
    split: str = "val"
    long_dialogs: LongDialogs = "truncate"
    """discard leaves out long dialogs as the released code does; EvalAI needs them all."""
    model_config: Path | None = None
    """The ViLBERT JSON of a released file that is not of the published size."""
    text_encoder: str = DEFAULT_TEXT_ENCODER
    """The tokenizer of a released file."""
    ranks: Path | None = None
    """An EvalAI ranks file to score."""
    dialogs: Path | None = None
    """The VisDial JSON that --ranks ranks."""
    dense: Path | None = None
    """Its dense annotations, for NDCG."""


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
        out.mkdir(parents=True, exist_ok=True)
    elif (
        settings.checkpoint
        and settings.data
        and not (settings.ranks or settings.dialogs or settings.dense)
    ):
        from vlfast.models.checkpoint import load_checkpoint
        from vlfast.visdial.evaluation import evaluate
        from vlfast.visdial.rounds import open_split

        split = open_split(settings.data, settings.split)
        checkpoints = [
            load_checkpoint(path, settings.model_config, settings.text_encoder)
            for path in settings.checkpoint
        ]
        out.mkdir(parents=True, exist_ok=True)
        with kernels(settings.kernels):
            metrics = evaluate(checkpoints, split, out, settings, settings.long_dialogs)
        if not metrics:
            say(f"{split.folder} has no true answers. Submit {out / 'ranks.json'} to EvalAI.")
    else:
        raise InputError(
            "Give either --checkpoint and --data, or --ranks, --dialogs and perhaps --dense."
        )
    (out / "metrics.json").write_text(json.dumps(metrics, indent=2) + "\n")
    return metrics


def main() -> None:
    settings = tyro.cli(Evaluation, prog="python -m vlfast.evaluate")
    print(format_metrics(run(settings)))


if __name__ == "__main__":
    run_command(main)
