"""What the report's page is about, and made of. Strings are plain text, which the page escapes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from vlfast.scores import Array, Scores

GREY = "#6b7280"
COLOURS = "#0072b2", "#d55e00", "#009e73", "#b5519c", "#c99700", "#4aa8e0", "#5b3fa8", "#8c564b"
LINES = "solid", "dashed", "dotted"
METRICS = {
    **{"ndcg": "NDCG", "mrr": "MRR", "r1": "R@1", "r5": "R@5", "r10": "R@10"},
    **{"mean_rank": "Mean rank", "q_a": "Q→A", "qa_r": "QA→R", "q_ar": "Q→AR"},
}


class Label(NamedTuple):
    """A name, with the colour and line by which the charts show it."""

    name: str
    colour: str = GREY
    line: str = "solid"


class Cell(NamedTuple):
    text: str
    detail: str = ""  # in small print, below
    style: str = ""  # good or bad


Row = Sequence[str | Cell | Label]
Rows = dict[str, tuple[float, ...]]  # published figures, by model
Columns = dict[str, Array]  # a log's values by name, with NaN where a line lacks one


@dataclass(frozen=True)
class Table:
    title: str
    head: Row
    rows: Sequence[Row]
    note: str = ""
    published: Sequence[Row] = ()  # further rows, set apart
    folded: bool = False
    prose: bool = False  # whether the cells hold words, not figures


class Series(NamedTuple):
    label: Label
    x: ArrayLike
    y: ArrayLike
    mark: str = "line"  # line, dots (on a line), points or bars
    notes: Sequence[str] = ()  # beside each point


@dataclass(frozen=True)
class Chart:
    title: str
    x_title: str
    series: Sequence[Series]
    y_title: str = ""
    ticks: Sequence[str] = ()  # names for x = 0, 1, ...
    from_zero: bool = False  # whether x starts there


@dataclass(frozen=True)
class Charts:
    title: str
    charts: Sequence[Chart]
    note: str = ""

    @property
    def legend(self) -> list[Label]:
        labels = (series.label for chart in self.charts for series in chart.series)
        return [label for label in dict.fromkeys(labels) if label.name]


class Choice(NamedTuple):
    words: Sequence[Sequence[str]]  # each with its kind: "", "tag" or "new"
    right: bool
    chosen_by: Sequence[tuple[Label, str]]  # with the probability


@dataclass(frozen=True)
class Question:
    title: str
    query: Sequence[Sequence[str]]
    choices: Sequence[Choice]


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Table | Charts | Question] = field(default_factory=list)
    note: str = ""


@dataclass(frozen=True)
class Subject:
    label: Label
    metrics: dict[str, float]
    scores: Scores | None
    method: str = ""  # whose table shows it
    remark: str = ""  # why it has no scores
    settings: dict[str, Any] = field(default_factory=dict)
    log: Columns = field(default_factory=dict)
    validation: Columns = field(default_factory=dict)
    sweep: Columns = field(default_factory=dict)


def label(name: str, number: int) -> Label:
    turn, colour = divmod(number, len(COLOURS))
    return Label(name, COLOURS[colour], LINES[turn % len(LINES)])


@dataclass(frozen=True)
class MethodReport:
    """A method's part of the page."""

    title: str
    source: str  # of the published figures
    units: str  # what the table counts
    metrics: tuple[str, ...]
    main: Rows
    others: Rows
    size: Callable[[Any], int]  # of its scores, in `units`
    # Whether its scores are of the whole val split that the published figures are for.
    on_published_split: Callable[[Any], bool]
    # Of subjects, each with its scores of the items that all have.
    analyses: Callable[[Any], Iterator[Section]]
    # Further rows that the subjects make together, given the number of the next label.
    combined: Callable[[Sequence[Subject], int], list[Subject]] = lambda *_: []


def scale(metric: str) -> int:
    """The papers' fractions are shown as percentages."""
    return 100 if metric in METRICS and metric != "mean_rank" else 1


def heading(metric: str) -> str:
    return METRICS.get(metric, metric) + (" (%)" if scale(metric) > 1 else "")


def figure(value: float | None, factor: float = 1, form: str = ".2f") -> str:
    return "" if value is None or value != value else format(value * factor, form)
