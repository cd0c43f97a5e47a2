"""Finds and reads scores.npz."""

from pathlib import Path
from typing import BinaryIO

from vlfast.data.files.documents import decode_json
from vlfast.data.files.numpy_files import DAMAGE, read_npz
from vlfast.engine.checkpoints import BEST, behind
from vlfast.errors import InputError
from vlfast.methods import METHODS
from vlfast.scores import EVALUATE_AGAIN, FORMAT_VERSION, SCORES, Scores


class OtherMethodError(InputError):
    """The scores are those of a pretraining stage."""


def scores_file(path: Path) -> Path:
    """Where an evaluation, a checkpoint or a run has its scores. A run's are those of best/."""
    if not (path := behind(path)).is_dir():
        return path
    return behind(path / BEST) / SCORES if (path / "config.toml").exists() else path / SCORES


def load_scores(path: Path | str) -> Scores:
    path = scores_file(Path(path))
    if not path.is_file():
        raise InputError(
            f"There is no {path}. Name a scores.npz, the --out of `python -m vlfast.evaluate`, or "
            "a run that has validated."
        )
    with path.open("rb") as file:
        return parse_scores(file, str(path))


def parse_scores(file: BinaryIO, path: str) -> Scores:
    try:
        arrays = read_npz(file, path)
        if "format_version" not in arrays:
            raise InputError(f"{path} has no format version. {EVALUATE_AGAIN}")
        if (version := arrays.pop("format_version").item()) != FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {version}, but this vlfast reads version "
                f"{FORMAT_VERSION}. Upgrade vlfast, or evaluate again with this one."
            )
        name = arrays.pop("method").item()
        if not ((method := METHODS.get(name)) and method.scores):
            raise OtherMethodError(f"{path} holds {name} scores. Give VisDial's or VCR's.")
        text = decode_json(arrays.pop("text").tobytes(), dict, f"The text in {path}", "")
        only_ranks = bool(arrays.pop("only_ranks"))
        scores = method.scores(arrays, text, path, only_ranks)
        scores.check()
    except InputError:
        raise
    except (*DAMAGE, KeyError, TypeError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{path} is not a scores file: {problem}. {EVALUATE_AGAIN}") from None
    return scores
