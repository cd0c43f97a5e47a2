"""The page's account of training: curves, and the runs' settings."""

from collections.abc import Iterator, Sequence

import numpy as np

from vlfast.scores import Array
from vlfast.sections import (
    Chart,
    Charts,
    Columns,
    Row,
    Section,
    Series,
    Subject,
    Table,
    heading,
    scale,
)

POINTS = 200  # of a curve, however long the log
DOTTED = 30  # the most points that are drawn one by one
TITLES = {"nsp_loss": "NSP loss", "lr": "Learning rate", "grad_norm": "Gradient norm"}
UNDRAWN = "step", "epoch", "seconds", "ndcg_excluded"


def training(subjects: Sequence[Subject]) -> Iterator[Section]:
    runs = [subject for subject in subjects if subject.log or subject.validation]
    if not runs:
        return
    names = _names([run.log for run in runs])
    losses = [name for name in names if name.endswith("loss")]
    speeds = [_speed(run) for run in runs if "seconds" in run.log]
    unit = "items" if all("batch_size" in run.settings for run in runs) else "items or steps"
    steps = [_of_log(runs, name) for name in (losses[:1] if len(losses) == 2 else losses)]
    if speeds:
        steps.append(Chart(f"Throughput, {unit} a second", "step", speeds, from_zero=True))
    steps += [_of_log(runs, name) for name in names if name not in losses]
    validations = [_of_validation(runs, name) for name in _names([r.validation for r in runs])]
    validations += _by_time(runs)
    note = (
        f"A log of over {POINTS} steps is drawn as the means of {POINTS} stretches. "
        "Throughput and training time leave out validation and start-up."
    )
    blocks = Charts("Steps", steps, note), Charts("Validation", validations)
    yield Section("Training", [block for block in blocks if block.charts])


def settings(subjects: Sequence[Subject]) -> Iterator[Section]:
    runs = [subject for subject in subjects if subject.settings]
    names = dict.fromkeys(name for run in runs for name in run.settings if name != "format_version")
    rows = {name: [str(run.settings.get(name, "")) for run in runs] for name in names}
    head: Row = ["Setting", *(run.label for run in runs)]
    differing = [[name, *row] for name, row in rows.items() if len(set(row)) > 1]
    common = [[name, row[0]] for name, row in rows.items() if len(set(row)) == 1]
    title = "In common" if len(runs) > 1 else "As resolved"
    tables = (
        Table("Where the runs differ", head, differing, prose=True),
        Table(title, ["Setting", "Value"], common, folded=True, prose=True),
    )
    if runs:
        yield Section("Settings", [table for table in tables if table.rows])


def _names(logs: list[Columns]) -> list[str]:
    return list(dict.fromkeys(name for log in logs for name in log if name not in UNDRAWN))


def _of_log(runs: list[Subject], name: str) -> Chart:
    series = [_curve(run, run.log["step"], run.log[name]) for run in runs if name in run.log]
    title = TITLES.get(name) or name.replace("_", " ").capitalize()
    return Chart(title, "step", series, from_zero=True)


def _of_validation(runs: list[Subject], name: str) -> Chart:
    series = [
        _curve(run, run.validation["step"], scale(name) * run.validation[name])
        for run in runs
        if name in run.validation
    ]
    return Chart(heading(name), "step", series, from_zero=True)


def _by_time(runs: list[Subject]) -> Iterator[Chart]:
    """The metrics that choose best/, against the time spent in steps."""
    for name in dict.fromkeys(str(run.settings.get("select")) for run in runs):
        timed = [run for run in runs if name in run.validation and "seconds" in run.log]
        seconds = [
            np.append(0, np.nancumsum(run.log["seconds"]))[
                run.log["step"].searchsorted(run.validation["step"], "right")
            ]
            for run in timed
        ]
        if timed:
            hours = max(map(max, seconds)) > 2 * 3600
            series = [
                _curve(run, spent / (3600 if hours else 60), scale(name) * run.validation[name])
                for run, spent in zip(timed, seconds, strict=True)
            ]
            unit = "hours" if hours else "minutes"
            yield Chart(f"{heading(name)} by training time", unit, series, from_zero=True)


def _speed(run: Subject) -> Series:
    series = _curve(run, run.log["step"], run.log["seconds"])
    with np.errstate(divide="ignore"):
        return series._replace(y=np.divide(float(run.settings.get("batch_size", 1)), series.y))


def _curve(run: Subject, x: Array, y: Array) -> Series:
    known = np.isfinite(y)
    firsts = np.unique(np.arange(POINTS) * known.sum() // POINTS)[: known.sum()]
    sizes = np.diff(firsts, append=known.sum())
    x, y = (np.add.reduceat(values[known], firsts) / sizes for values in (x, y))
    return Series(run.label, x, y, "dots" if len(x) <= DOTTED else "line")
