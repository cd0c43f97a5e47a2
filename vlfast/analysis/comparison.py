"""The page's tables of metrics: with intervals, beside the published ones, and in pairs."""

from collections.abc import Iterator, Sequence

import numpy as np

from vlfast.analysis.blocks import Cell, Row, Section, Table, figure, heading, scale
from vlfast.analysis.bootstrap import RESAMPLES, Interval, compare, intervals
from vlfast.analysis.published import Paper, Rows
from vlfast.analysis.subjects import Subject
from vlfast.errors import InputError
from vlfast.metrics import LOWER_IS_BETTER
from vlfast.scores import Scores, join


def comparable(subjects: Sequence[Subject]) -> list[list[tuple[Subject, Scores]]]:
    """Groups with items and labels in common, each with its scores of just those items."""
    groups: list[list[tuple[Subject, Scores]]] = []
    for subject in subjects:
        if not (subject.scores and subject.metrics):
            continue
        for group in groups:
            try:
                joined = join([*(scores for _, scores in group), subject.scores], partial=True)
            except InputError:
                continue
            group[:] = zip([*(member for member, _ in group), subject], joined, strict=True)
            break
        else:
            groups.append([(subject, subject.scores)])
    return groups


def size(scores: Scores) -> int:
    """In the paper's units."""
    return len(np.unique(scores.arrays["image_id"])) if scores.method == "visdial" else len(scores)


def metrics(
    paper: Paper,
    subjects: Sequence[Subject],
    groups: list[list[tuple[Subject, Scores]]],
    seed: int,
) -> Section:
    names, rows = paper.metrics, list[Row]()
    head = ["Model", *map(heading, names), paper.units]
    drawn = "dialogs" if paper.units == "Dialogs" else "images"
    notes = [
        f"Below each figure is its 95% interval, from {RESAMPLES:,} bootstrap resamples of the "
        f"{drawn}. It leaves out the variance between seeds. A run is shown at its best "
        f"checkpoint. Published rows are from {paper.source}, and compare only with that split."
    ]
    for subject in subjects:
        name, scores = subject.label.name, subject.scores
        if not subject.metrics:
            notes.append(f"{name} was scored without labels, and has no metrics.")
        elif scores:
            found = intervals(scores, seed=seed)
            rows.append([subject.label, *(_cell(found, n) for n in names), f"{size(scores):,}"])
            if scores.text.get("built_options"):
                notes.append(f"{name} has options that vlfast built, not the benchmark's.")
        else:
            cells = (figure(subject.metrics.get(n), scale(n)) for n in names)
            rows.append([subject.label, *cells, ""])
            notes.append(f"{name} has no scores to give intervals or analyses. {subject.remark}")

    pairs = [row for group in groups for row in _pairs(group, names, seed)]
    paired = (
        f"Both models see the same resamples of the {drawn} that they share. A difference is "
        "coloured, green for better and red for worse, where its interval excludes 0."
    )
    published = [[*row, ""] for row in _published(paper.main, "Published: ")]
    tables = (
        Table("", head, rows, "\n".join(notes), published),
        Table("Paired differences", ["Models", *head[1:]], pairs, paired),
        Table("More published figures", head[:-1], _published(paper.others), folded=True),
    )
    return Section(f"{paper.title} metrics", [t for t in tables if t.rows or t.published])


def other_metrics(subjects: Sequence[Subject]) -> Iterator[Section]:
    """Of pretraining, which has no published figures or saved scores."""
    measured = [subject for subject in subjects if subject.metrics]
    names = list(dict.fromkeys(name for subject in measured for name in subject.metrics))
    rows: list[Row] = [
        [subject.label, *(figure(subject.metrics.get(name), form=".4f") for name in names)]
        for subject in measured
    ]
    if rows:
        yield Section("Other metrics", [Table("", ["Model", *names], rows)])


def _pairs(group: list[tuple[Subject, Scores]], names: Sequence[str], seed: int) -> Iterator[Row]:
    """Each model against the first of the same tasks."""
    firsts: dict[tuple[str, ...], tuple[str, Scores]] = {}
    for subject, _ in group:
        assert subject.scores  # all of them, since a pair may share more than its group does
        own = subject.label.name, subject.scores
        first, baseline = firsts.setdefault(tuple(subject.scores.tasks), own)
        if baseline is not subject.scores:
            baseline, scores = join([baseline, subject.scores], partial=True)
            found = compare(baseline, scores, seed=seed)
            label = subject.label._replace(name=f"{subject.label.name} minus {first}")
            yield [label, *(_cell(found, name, True) for name in names), f"{size(scores):,}"]


def _cell(found: dict[str, Interval], name: str, difference: bool = False) -> Cell:
    if name not in found:
        return Cell("")
    value, low, high = (
        figure(v, scale(name), "+z.2f" if difference else ".2f") for v in found[name]
    )
    style = ""
    if difference and found[name].low * found[name].high > 0:
        style = "good" if (found[name].low > 0) != (name in LOWER_IS_BETTER) else "bad"
    return Cell(value, f"{low} to {high}", style)


def _published(rows: Rows, prefix: str = "") -> list[Row]:
    return [[prefix + name, *map(figure, values)] for name, values in rows.items()]
