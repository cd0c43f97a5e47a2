"""Reads what a report is about: runs, evaluations, checkpoints and scores files."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vlfast.analysis.saved import OtherMethodError, load_scores, scores_file
from vlfast.analysis.trained import as_trained, model_description
from vlfast.checkpoint.migration import method_in
from vlfast.console import say
from vlfast.data.files.documents import decode_json, read_json, read_toml
from vlfast.errors import InputError
from vlfast.methods import METHODS
from vlfast.scores import SCORES, SWEEP
from vlfast.sections import Columns, Label, Subject, label
from vlfast.visdial.results import parse_sweep

LOG_LAYOUT = 'Each line is an object of numbers, with "step".'


def read_subjects(paths: Sequence[Path]) -> list[Subject]:
    # Not resolved, so that RUN/best keeps its name.
    absolute = {Path(os.path.abspath(path)): path for path in paths}  # noqa: PTH100
    return [
        _read(path, label(_name(own, list(absolute)), number))
        for number, (own, path) in enumerate(absolute.items())
    ]


def _name(path: Path, paths: list[Path]) -> str:
    """The shortest ending of the path that tells it from the others."""
    size = 2 if path.name in ("best", "last", SCORES) else 1
    while sum(other.parts[-size:] == path.parts[-size:] for other in paths) > 1:
        size += 1
    return str(Path(*path.parts[-size:]))


def _read(path: Path, label: Label) -> Subject:
    if not path.is_dir():
        saved = load_scores(path)
        return Subject(label, saved.metrics(), saved, saved.method)
    if not any((path / name).exists() for name in ("log.jsonl", "metrics.json", SCORES)):
        raise InputError(
            f"{path} has no log.jsonl, metrics.json or {SCORES}. Name the --out of "
            "`python -m vlfast.train` or `python -m vlfast.evaluate`."
        )
    scores, remark, metrics = None, "", {}
    try:
        scores = load_scores(path) if scores_file(path).exists() else None
    except OtherMethodError:
        pass
    except InputError as error:  # the curves and metrics are still worth showing
        say(remark := str(error))
    if scores:
        metrics = scores.metrics()
    elif (path / "metrics.json").exists():
        metrics = read_json(path / "metrics.json", dict[str, float], "It maps names to numbers.")
    sweep = parse_sweep((path / SWEEP).read_bytes()) if (path / SWEEP).exists() else []
    log, validation = _log(path / "log.jsonl"), _log(path / "validation.jsonl")
    config, settings, about = path / "config.toml", {}, {}
    if config.exists():
        about = model_description(path)
        settings = as_trained(read_toml(config, "Restore the file that the run wrote."), about)
    method = scores.method if scores else _method(about | metrics) if metrics else ""
    return Subject(
        label, metrics, scores, method, remark, settings, log, validation, _columns(sweep)
    )


def _method(values: dict[str, Any]) -> str:
    name = method_in(values)
    return (METHODS[name].part_of or name) if name in METHODS else ""


def _log(path: Path) -> Columns:
    lines = path.read_bytes().split(b"\n") if path.exists() else []
    if lines and not lines[-1].rstrip().endswith(b"}"):  # the run is still writing it
        lines.pop()
    schema = dict[str, float]
    try:
        records = decode_json(b"[%s]" % b",".join(lines), list[schema], str(path), LOG_LAYOUT)  # type: ignore[valid-type]
    except InputError:  # line by line is slower, but names the culprit and allows blank ones
        records = [
            decode_json(line, schema, f"{path}, line {number}", LOG_LAYOUT)
            for number, line in enumerate(lines, 1)
            if line.strip()
        ]
    columns = _columns(records)
    if records and np.isnan(columns.get("step", np.nan)).any():
        raise InputError(f"{path} has a line without a step. {LOG_LAYOUT}")
    return columns


def _columns(records: list[dict[str, float]]) -> Columns:
    names = {name: None for keys in dict.fromkeys(map(tuple, records)) for name in keys}
    return {name: np.array([record.get(name, np.nan) for record in records]) for name in names}
