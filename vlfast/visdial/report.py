"""The page's VisDial analyses, of models whose scores have the same rounds in the same order."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from vlfast.metrics import option_ranks
from vlfast.scores import EXAMPLES, Array, Scores, sample
from vlfast.sections import (
    Cell,
    Chart,
    Charts,
    Columns,
    Label,
    MethodReport,
    Row,
    Section,
    Series,
    Subject,
    Table,
    figure,
    heading,
    scale,
)
from vlfast.visdial import published
from vlfast.visdial.results import IDS, RoundScores, sweep

BUCKETS = "0 to 0.2", "to 0.4", "to 0.6", "to 0.8", "to 1"
TOP_ANSWERS, LEAST_OCCURRENCES = 50, 10
MARKED_WEIGHTS = 0.1, 0.5, 0.9

Models = Sequence[tuple[Subject, RoundScores]]


def report() -> MethodReport:
    return MethodReport(
        title="VisDial",
        source=published.SOURCE,
        units="Dialogs",
        metrics=published.METRICS,
        main=published.MAIN,
        others=published.OTHERS,
        size=_count_dialogs,
        on_published_split=published.on_published_split,
        analyses=analyses,
    )


def _count_dialogs(scores: Scores) -> int:
    columns = [scores.arrays[name] for name in IDS[:2] if name in scores.arrays]
    return len(np.unique(np.stack(columns, 1), axis=0))


def analyses(models: Models) -> Iterator[Section]:
    models = [(subject, scores.answered()) for subject, scores in models]
    yield _by_round(models)
    if "ndcg" in models[0][1].metrics():
        yield Section("Relevance", [*_by_relevance(models), *_top_answers(models)])
        yield from _trade_off(models)
    yield _examples(models)


def relevance_steps(relevance: Array) -> Array:
    """0 for no relevance, 1 up to 0.2, and so on to 5. Rounding does not cross an edge."""
    return np.ceil(5 * relevance.astype(float) - 1e-4).clip(0, 5).astype(int)


def top_answers(scores: RoundScores) -> list[tuple[int, int, float]]:
    """The most relevant of the common answers: each one's number, count and mean relevance."""
    answers, relevance = scores.dense("option_text")[1].ravel(), scores.dense()[1].ravel()
    answers, relevance = answers[answers >= 0], relevance[answers >= 0]
    counts, texts = np.bincount(answers), scores.text["answers"]
    means = np.bincount(answers, relevance) / np.maximum(counts, 1)
    common = np.flatnonzero(counts >= LEAST_OCCURRENCES).tolist()
    common.sort(key=lambda answer: (-round(means.item(answer), 6), -counts[answer], texts[answer]))
    return [(answer, counts.item(answer), means.item(answer)) for answer in common[:TOP_ANSWERS]]


def _by_round(models: Models) -> Section:
    numbers, places = np.unique(models[0][1].arrays["round_id"], return_inverse=True)
    ticks = [str(number) for number in numbers]
    values = [(subject.label, scores.values()) for subject, scores in models]
    charts, rows = [], list[Row]()
    for name in published.METRICS:
        means = [
            (label, scale(name) * _means(places, own[name], len(ticks)))
            for label, own in values
            if name in own
        ]
        series = [Series(label, range(len(ticks)), own, "dots") for label, own in means]
        if series:
            charts.append(Chart(heading(name), "round", series, ticks=ticks))
        rows += [[label, heading(name), *map(figure, own)] for label, own in means]
    note = "NDCG rests on one round of each dialog, so its points have far fewer rounds each."
    table = Table("The figures by round", ["Model", "Metric", *ticks], rows, folded=True)
    return Section("By round", [Charts("", charts, note if "ndcg" in values[0][1] else ""), table])


def _by_relevance(models: Models) -> Iterator[Charts | Table]:
    items, relevance = models[0][1].dense()
    truth = models[0][1].arrays["gt_index"][items]
    steps = relevance_steps(relevance[np.arange(len(items)), truth])
    shares = 100 * np.bincount(steps, minlength=6) / len(steps)
    bars = Series(Label(""), range(6), shares, "bars", [f"{share:.0f}%" for share in shares])
    buckets = np.maximum(steps, 1) - 1
    means = [
        (subject.label, _means(buckets, scores.values()["mean_rank"][items], len(BUCKETS)))
        for subject, scores in models
    ]
    series = [Series(label, range(len(BUCKETS)), own, "dots") for label, own in means]
    ticks, axis = ["0", "to 0.2", *BUCKETS[1:]], "relevance of the true answer"
    charts = (
        Chart("Share of dense rounds (%)", axis, [bars], ticks=ticks),
        Chart("Mean rank of the true answer", axis, series, ticks=BUCKETS),
    )
    yield Charts("", charts, f"Of {len(items):,} dense rounds. A bucket includes its upper edge.")
    sizes = [f"{count:,}" for count in np.bincount(buckets, minlength=len(BUCKETS))]
    rows: list[Row] = [[label, *map(figure, own)] for label, own in means]
    known = published.RANK_BY_RELEVANCE if published.on_published_split(models[0][1]) else {}
    yield Table(
        "Mean rank by the true answer's relevance",
        ["Model", *BUCKETS],
        [["Rounds", *sizes], *rows],
        published=[[f"Published: {n}", *map(figure, v)] for n, v in known.items()],
    )


def _top_answers(models: Models) -> Iterator[Table]:
    first, labels = models[0][1], [subject.label for subject, _ in models]
    (items, answers), texts = first.dense("option_text"), first.text["answers"]
    real = answers >= 0
    ranks = [
        _means(answers[real], option_ranks(scores.arrays["scores"][items])[real], len(texts))
        for _, scores in models
    ]
    rows = [
        [texts[answer], f"{count:,}", figure(mean), *(figure(r[answer], form=".1f") for r in ranks)]
        for answer, count, mean in top_answers(first)
    ]
    yield Table(
        f"The {len(rows)} most relevant answers" if len(rows) > 1 else "The most relevant answers",
        [
            "Answer",
            "Count",
            "Relevance",
            *(own._replace(name=f"Rank by {own.name}") for own in labels),
        ],
        rows,
        f"Of the answers that are an option at least {LEAST_OCCURRENCES} times in dense rounds. "
        "Relevance and each model's rank are means over those times.",
    )


def _trade_off(models: Models) -> Iterator[Section]:
    """Every model, any saved sweeps, and a sweep from the best in MRR to another best in NDCG."""
    measured = [(subject, scores, scores.metrics()) for subject, scores in models]
    curves = [
        _curve(subject.label._replace(name=f"the sweep in {subject.label.name}"), subject.sweep)
        for subject, _ in models
        if subject.sweep.keys() >= {"weight", "mrr", "ndcg"}
    ]
    mixable = [model for model in measured if not (model[1].only_ranks or model[0].sweep)]
    if len(mixable) > 1:
        base, *others = sorted(mixable, key=lambda model: -model[2]["mrr"])
        dense = max(others, key=lambda model: model[2]["ndcg"])
        rows = sweep(base[1], dense[1])
        columns = {name: np.array([row[name] for row in rows]) for name in rows[0]}
        curves.append(
            _curve(Label(f"the sweep from {base[0].label.name} to {dense[0].label.name}"), columns)
        )
    if not curves and len(models) == 1:
        return
    points = [
        Series(subject.label, [100 * own["mrr"]], [100 * own["ndcg"]], "points")
        for subject, _, own in measured
    ]
    series = [*(line for line, _ in curves), *points]
    chart = Chart("NDCG against MRR", heading("mrr"), series, heading("ndcg"))
    note = "A curve averages two models' probabilities. Its numbers are the second one's weight."
    blocks: list[Charts | Table] = [Charts("", [chart], note if curves else "")]
    yield Section("Trade-off", blocks + [table for _, table in curves])


def _curve(label: Label, columns: Columns) -> tuple[Series, Table]:
    weights = columns["weight"]
    notes = [f"{weight:g}" if weight in MARKED_WEIGHTS else "" for weight in weights.tolist()]
    line = Series(label, 100 * columns["mrr"], 100 * columns["ndcg"], "dots", notes)
    names = [name for name in published.METRICS if name in columns]
    rows = [
        [f"{weight:g}", *(figure(columns[name][row], scale(name)) for name in names)]
        for row, weight in enumerate(weights)
    ]
    head = ["Weight", *map(heading, names)]
    return line, Table(f"The figures of {label.name}", head, rows, folded=True)


def _examples(models: Models) -> Section:
    arrays = models[0][1].arrays
    # Each file has the text of its own sample, and those of a larger split may lie outside this.
    texts = [subject.scores.text["dialogs"] for subject, _ in models if subject.scores]
    dialogs = {dialog["image_id"]: dialog for own in texts for dialog in own}
    images = np.unique(arrays["image_id"]).tolist()
    chosen = [dialogs[images[place]] for place in sample(images) if images[place] in dialogs]
    head: Row = ["Question", "True answer", *(subject.label for subject, _ in models)]
    tables = [
        Table(
            _title(dialog),
            head,
            [_turn(models, dialog, turn) for turn in dialog["dialog"]],
            folded=number > 1,
            prose=True,
        )
        for number, dialog in enumerate(chosen)
    ]
    note = (
        f"Up to {EXAMPLES} dialogs, drawn uniformly. Each model's top answer is green if it is "
        "the true one, and otherwise has the true one's rank below it."
    )
    return Section("Example dialogs", tables, note)


def _title(dialog: dict[str, Any]) -> str:
    if "id" not in dialog:
        return f"Image {dialog['image_id']}: {dialog['caption']}"
    image, caption = dialog["image"], dialog["caption"]
    return f"Row {dialog['id']}" + f", image {image}" * bool(image) + f": {caption}" * bool(caption)


def _turn(models: Models, dialog: dict[str, Any], turn: dict[str, Any]) -> Row:
    arrays = models[0][1].arrays
    wanted = dialog | turn
    names = ("id", "round_id") if "id" in arrays else IDS
    items = np.flatnonzero(np.all([arrays[n] == wanted.get(n) for n in names if n in arrays], 0))
    row: list[str | Cell] = [f"{turn['round_id']}. {turn['question']}", turn["answer"] or ""]
    if not len(items):
        return row + [""] * len(models)
    dense = arrays["dense"][items[0]]
    for _, scores in models:
        ranks = option_ranks(scores.arrays["scores"][items[0]])
        top, rank = ranks.argmin(), ranks[arrays["gt_index"][items[0]]]
        details = [f"true at {rank}"] if rank > 1 else []
        details += [f"relevance {arrays['relevance'][dense, top]:.1f}"] if dense >= 0 else []
        row.append(Cell(turn["options"][top], ", ".join(details), "good" if rank == 1 else ""))
    return row


def _means(groups: Array, values: Array, count: int) -> Array:
    """NaN for a group with no values but NaN."""
    known = ~np.isnan(values)
    with np.errstate(invalid="ignore"):
        return np.bincount(groups[known], values[known], count) / np.bincount(groups, known, count)
