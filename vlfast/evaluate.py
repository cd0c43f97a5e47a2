"""Scores a split with checkpoints, joins saved scores, or scores an existing ranks file."""

import hashlib
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tyro

from vlfast.console import format_metrics, run_command, say
from vlfast.data.files.saving import json_bytes
from vlfast.data.remote.address import Location
from vlfast.engine.launch import run_on_ranks, writes
from vlfast.engine.settings import Data
from vlfast.errors import InputError
from vlfast.methods import METHODS
from vlfast.ops.dispatch import kernels
from vlfast.vcr.settings import VcrScoring
from vlfast.visdial.settings import VisDialScoring

if TYPE_CHECKING:
    from vlfast.analysis.folder import EvaluationFolder
    from vlfast.scores import Scores

SOURCES = "Give either --checkpoint and --data, or --scores, or --ranks, --dialogs and any --dense."
# The settings that make an evaluation another one. The rest only say how the work is done.
DECIDING = (
    *("checkpoint", "scores", "weights", "data", "split", "long_dialogs", "subtask", "new_tags"),
    *("max_regions", "ranks", "dialogs", "dense"),
)
SHORTHANDS = "scores.npz", "model.safetensors", "best"  # a path means the same without this ending


@dataclass(frozen=True, kw_only=True)
class Evaluation(VcrScoring, VisDialScoring):
    """Give either --checkpoint and --data, or --scores, or --ranks and --dialogs."""

    out: Path
    """The folder for metrics.json, scores.npz, and ranks.json, leaderboard.csv or answers.json."""
    overwrite: bool = False
    """Replaces the evaluation in --out even if it is of other models, data or settings."""
    scores: tuple[Path, ...] = ()
    """Saved scores in place of checkpoints: scores.npz files, earlier --out folders, or runs."""
    sweep: bool = False
    """Of two VisDial models, also writes sweep.json: the metrics by the second one's share."""
    data: Data = None
    """A folder of shards, or its http(s)://, s3:// or gs:// address."""
    split: str = "val"
    ranks: Path | None = None
    """An EvalAI ranks file to score."""
    dialogs: Path | None = None
    """The VisDial JSON that --ranks ranks."""
    dense: Path | None = None
    """Its dense annotations, for NDCG."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.locate_data(self.data)
        models = len(self.checkpoint or self.scores)
        if self.weights and len(self.weights) != models:
            raise InputError(
                f"--weights has {len(self.weights)} values for {models} models. Give one for each "
                "--checkpoint or --scores."
            )
        if self.weights and not (min(self.weights) >= 0 and 0 < sum(self.weights) < math.inf):
            raise InputError("--weights must be finite and at least 0, with one of them above 0.")
        if self.sweep and models != 2:
            raise InputError("--sweep goes between two models. Give two --checkpoint or --scores.")


def run(settings: Evaluation) -> dict[str, float]:
    out = settings.out
    if (out / "log.jsonl").exists() or (out / "model.safetensors").exists():
        raise InputError(
            f"{out} holds a run or a checkpoint, whose metrics.json would be overwritten. "
            "Choose another --out."
        )
    from_model = settings.checkpoint or settings.data
    from_ranks = settings.ranks or settings.dialogs or settings.dense
    if sum(map(bool, (from_model, settings.scores, from_ranks))) != 1:
        raise InputError(SOURCES)
    if settings.checkpoint and settings.data:
        with kernels(settings.kernels):
            return _score_split(settings, settings.data)
    if settings.scores:
        members = _saved(settings)
        _require_sweepable(settings, members[0].method)
        # The same folders may hold another split's scores by now.
        return _write(members, settings, _folder(settings, *sorted(members[0].ids())))
    if settings.ranks and settings.dialogs:
        return _score_ranks(settings, settings.ranks, settings.dialogs)
    raise InputError(SOURCES)


def _folder(settings: Evaluation, *items: str) -> "EvaluationFolder":
    """An evaluation has two names, so it stays itself if --out moves, alone or with its inputs."""
    from vlfast.analysis.folder import EvaluationFolder

    def plain(value: object, place: Callable[[Path], str]) -> object:
        if isinstance(value, tuple | list):
            return [plain(inner, place) for inner in value]
        while isinstance(value, Path) and value.name in SHORTHANDS:
            value = value.parent
        return place(value) if isinstance(value, Path) else str(value)

    # Without the defaults, so that a setting that is added later changes no name.
    values = [(n, v) for n in DECIDING if (v := getattr(settings, n)) != getattr(Evaluation, n)]
    places = os.path.abspath, lambda path: os.path.relpath(path, settings.out)
    names = (hashlib.sha256(json_bytes([plain(values, place), items])) for place in places)
    return EvaluationFolder(settings.out, [name.hexdigest() for name in names], settings.overwrite)


def _saved(settings: Evaluation) -> list["Scores"]:
    from vlfast.analysis.saved import load_scores, scores_file

    own = scores_file(settings.out).resolve()
    if any(scores_file(path).resolve() == own for path in settings.scores):
        raise InputError(f"{own} is among --scores and would be overwritten. Choose another --out.")
    return [load_scores(path) for path in settings.scores]


def _score_ranks(settings: Evaluation, ranks: Path, dialogs: Path) -> dict[str, float]:
    from vlfast.visdial.results import RANKS, RoundScores

    scores, folder = RoundScores.of_ranks(ranks, dialogs, settings.dense), _folder(settings)
    if ranks.resolve() != (settings.out / RANKS).resolve():
        return _write([scores], settings, folder)
    if not folder.holds(RANKS):
        return _write([scores], settings, replace(folder, given=[RANKS]))
    say(f"{settings.out} holds the evaluation that wrote these ranks, and is left as it is.")
    return scores.metrics()


def _score_split(settings: Evaluation, data: Location) -> dict[str, float]:
    from vlfast.data.reader import Split

    split, folder = Split(data, settings.split), _folder(settings)
    name = split.manifest.method
    if not ((method := METHODS.get(name)) and method.evaluate):
        raise InputError(f"{split.folder} holds {name} shards. Upgrade vlfast to score them.")
    _require_sweepable(settings, name)
    if writes():
        settings.out.mkdir(parents=True, exist_ok=True)  # fails now, not after the scoring
    if not method.only_metrics:  # or else its one file may be known only by the new metrics
        folder.require_free()
    return _write(method.evaluate(split, settings), settings, folder)


def _require_sweepable(settings: Evaluation, method: str) -> None:
    if settings.sweep and not METHODS[method].sweep:
        raise InputError(f"--sweep is for VisDial, and these are {method} models. Drop it.")


def _write(
    members: Sequence[Any], settings: Evaluation, folder: "EvaluationFolder"
) -> dict[str, float]:
    """Of one `Outcome`, or several `Scores`. The first rank alone writes, and has the metrics."""
    from vlfast.scores import SWEEP, ensemble

    if not writes():
        return {}
    outcome = ensemble(members, settings.weights)
    files = outcome.files()
    if settings.sweep and (sweep := METHODS[outcome.method].sweep):
        rows = sweep(*members)
        files[SWEEP] = json_bytes(rows)
        say("\n".join(map(format_metrics, rows)))
    folder.fill(files)
    outcome.explain(settings.out)
    return outcome.metrics()


def main() -> None:
    settings = tyro.cli(Evaluation, prog="python -m vlfast.evaluate")
    run_on_ranks("vlfast.evaluate", settings, lambda: run(settings))


if __name__ == "__main__":
    run_command(main)
