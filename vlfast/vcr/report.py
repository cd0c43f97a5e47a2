"""The page's VCR analyses, of models whose scores have the same questions in the same order."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from vlfast.errors import InputError
from vlfast.scores import EXAMPLES, ensemble, softmax
from vlfast.sections import (
    METRICS,
    Choice,
    MethodReport,
    Question,
    Row,
    Section,
    Subject,
    Table,
    figure,
    label,
)
from vlfast.vcr import published
from vlfast.vcr.annotations import CHOICES
from vlfast.vcr.breakdowns import LEAST_QUESTIONS
from vlfast.vcr.results import QuestionScores
from vlfast.vcr.settings import ACCURACIES

Models = Sequence[tuple[Subject, QuestionScores]]


def report() -> MethodReport:
    return MethodReport(
        title="VCR",
        source=published.SOURCE,
        units="Questions",
        metrics=published.METRICS,
        main=published.MAIN,
        others=published.OTHERS,
        size=len,
        on_published_split=published.on_published_split,
        analyses=analyses,
        combined=both_tasks,
    )


def both_tasks(subjects: Sequence[Subject], number: int) -> list[Subject]:
    """A lone answer model and a lone rationale model as one, which has Q→AR."""
    lone = [(s.label.name, s.scores) for s in subjects if s.scores and len(s.scores.tasks) == 1]
    if sorted(scores.tasks[0] for _, scores in lone) != list(ACCURACIES):
        return []
    try:
        both = ensemble([scores for _, scores in lone])
    except InputError:  # they were validated on different questions
        return []
    name = " + ".join(name for name, _ in lone)
    return [Subject(label(name, number), both.metrics(), replace(both, source=name), both.method)]


def analyses(models: Models) -> Iterator[Section]:
    for place, (task, metric) in enumerate(ACCURACIES.items()):
        if having := [model for model in models if task in model[1].tasks]:
            yield Section(f"{METRICS[metric]} analysis", list(_tables(having, task, place)))
            yield _examples(having, task, METRICS[metric])


def _tables(models: Models, task: str, place: int) -> Iterator[Table]:
    labels = [subject.label for subject, _ in models]
    found = [scores.analysis(task) for _, scores in models]

    def accuracies(name: str) -> dict[str, list[Any]]:
        return {
            key: [key, f"{row['questions']:,}"]
            + [figure(own[name][key]["accuracy"], 100) for own in found]
            for key, row in found[0][name].items()
        }

    on_val = published.on_published_split(models[0][1])
    known = {name: pair[place] for name, pair in published.QUESTION_TYPES.items()}
    yield Table(
        "Accuracy (%) by question type",
        ["First word", "Questions", *labels, *(["Published: TAB-VCR"] if on_val else [])],
        [
            [*row, figure(known.get(key))] if on_val else row
            for key, row in accuracies("question_types").items()
        ],
        f"Types with under {LEAST_QUESTIONS} questions join “other”.",
    )
    yield Table(
        "Accuracy (%) by tag count",
        ["Tags", "Questions", *labels],
        list(accuracies("tag_counts").values()),
        "The grounded words in the query and the correct response, with new tags.",
    )
    means: list[Row] = [
        [name, kind, *(figure(mean, form=".3f") for mean in row.values())]
        for name, own in zip(labels, found, strict=True)
        for kind, row in own["mean_tags"].items()
    ]
    note = "The paper does not say which response it counts, or whether new tags count."
    papers_means = [figure(mean, form=".3f") for mean in published.MEAN_TAGS[place]]
    yield Table(
        "Mean tag count",
        ["Model", "Tags", "All questions", "Answered right", "Answered wrong"],
        means,
        note if on_val else "",
        [["Published: TAB-VCR", "", *papers_means]] if on_val else [],
    )
    shares = found[0]["responses_with_new_tags"].values()
    papers_shares = map(figure, published.RESPONSES_WITH_NEW_TAGS[place])
    yield Table(
        "Responses with a new tag (%)",
        ["Questions", "All responses", "Correct responses"],
        [["These", *(figure(share, 100) for share in shares)]],
        published=[["Published: val", *papers_shares]] if on_val else [],
    )


def _examples(models: Models, task: str, metric: str) -> Section:
    first, questions = models[0][1], []
    items = {name: item for item, name in enumerate(first.ids())}
    for name, (query, *responses) in first.text[task].items():
        if (item := items.get(name)) is None:
            continue
        picks = [(subject.label, softmax(scores.arrays[task][item])) for subject, scores in models]
        choices = [
            Choice(
                responses[choice],
                choice == first.arrays[f"{task}_label"][item],
                [
                    (own, f"{shares.max():.0%}")
                    for own, shares in picks
                    if shares.argmax() == choice
                ],
            )
            for choice in range(CHOICES)
        ]
        questions.append(Question(name, query, choices))
    note = (
        f"Up to {EXAMPLES} questions, drawn uniformly. The correct response is ticked, and each "
        "model stands under its choice with its probability."
    )
    return Section(f"{metric} examples", questions, note)
