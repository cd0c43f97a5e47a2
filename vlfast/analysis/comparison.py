"""The page's tables of metrics: with intervals, beside the published ones, and in pairs."""

from collections.abc import Iterator, Sequence

import numpy as np

from vlfast.analysis.bootstrap import FEW_IMAGES, RESAMPLES, Interval, chances, compare, intervals
from vlfast.errors import InputError
from vlfast.metrics import LOWER_IS_BETTER
from vlfast.scores import Scores, join
from vlfast.sections import (
    Cell,
    MethodReport,
    Row,
    Rows,
    Section,
    Subject,
    Table,
    figure,
    heading,
    scale,
)

SIGNIFICANT = 0.05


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


def metrics(
    paper: MethodReport,
    subjects: Sequence[Subject],
    groups: list[list[tuple[Subject, Scores]]],
    seed: int,
) -> Section:
    names, on_val, others = paper.metrics, list[Row](), list[Row]()
    head = ["Model", *map(heading, names), paper.units]
    notes = [
        f"Below each figure is its 95% interval, from {RESAMPLES:,} bootstrap resamples of the "
        "images. It leaves out the variance between seeds. A run is shown at its best "
        "checkpoint."
    ]
    for subject in subjects:
        name, scores = subject.label.name, subject.scores
        rows = on_val if scores and paper.on_published_split(scores) else others
        if not subject.metrics:
            notes.append(f"{name} was scored without labels, and has no metrics.")
        elif scores:
            found = intervals(scores, seed=seed)
            rows.append(
                [subject.label, *(_cell(found, n) for n in names), f"{paper.size(scores):,}"]
            )
            if len(np.unique(scores.arrays["image_id"])) < FEW_IMAGES:
                notes.append(f"{name} has under {FEW_IMAGES} images: its intervals are too narrow.")
            if scores.text.get("built_options"):
                notes.append(f"{name} has options that vlfast built, not the benchmark's.")
        else:
            cells = (figure(subject.metrics.get(n), scale(n)) for n in names)
            rows.append([subject.label, *cells, ""])
            notes.append(f"{name} has no scores to give intervals or analyses. {subject.remark}")

    pairs = [row for group in groups for row in _pairs(paper, group, seed)]
    paired = (
        "Both models see the same resamples of the images that they share. A difference is "
        "coloured, green for better and red for worse, where its interval excludes 0 and a "
        f"paired permutation test gives p < {SIGNIFICANT}."
    )
    published = [[*row, ""] for row in _published(paper.main, "Published: ")]
    notes.append(
        f"Published rows are from {paper.source}."
        if on_val
        else f"No published figures are shown. They are from {paper.source}, and no model here is "
        "known to have been scored on exactly those."
    )
    more = _published(paper.others) if on_val else []
    tables = (
        Table("", head, on_val or others, "\n".join(notes), published if on_val else ()),
        Table("On other data", head, others if on_val else []),
        Table("Paired differences", ["Models", *head[1:]], pairs, paired),
        Table("More published figures", head[:-1], more, folded=True),
    )
    # The first stays even without rows, for its notes.
    return Section(f"{paper.title} metrics", [tables[0], *(t for t in tables[1:] if t.rows)])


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


def _pairs(paper: MethodReport, group: list[tuple[Subject, Scores]], seed: int) -> Iterator[Row]:
    """Each model against the first of the same tasks."""
    firsts: dict[tuple[str, ...], tuple[str, Scores]] = {}
    for subject, _ in group:
        assert subject.scores  # all of them, since a pair may share more than its group does
        own = subject.label.name, subject.scores
        first, baseline = firsts.setdefault(tuple(subject.scores.tasks), own)
        if baseline is not subject.scores:
            baseline, scores = join([baseline, subject.scores], partial=True)
            found = compare(baseline, scores, seed=seed)
            rare = {name for name, p in chances(baseline, scores, seed).items() if p < SIGNIFICANT}
            cells = (_cell(found, name, True, name in rare) for name in paper.metrics)
            label = subject.label._replace(name=f"{subject.label.name} minus {first}")
            yield [label, *cells, f"{paper.size(scores):,}"]


def _cell(
    found: dict[str, Interval], name: str, difference: bool = False, rare: bool = False
) -> Cell:
    if name not in found:
        return Cell("")
    value, low, high = (
        figure(v, scale(name), "+z.2f" if difference else ".2f") for v in found[name]
    )
    style = ""
    if rare and found[name].low * found[name].high > 0:
        style = "good" if (found[name].low > 0) != (name in LOWER_IS_BETTER) else "bad"
    return Cell(value, f"{low} to {high}", style)


def _published(rows: Rows, prefix: str = "") -> list[Row]:
    return [[prefix + name, *map(figure, values)] for name, values in rows.items()]
