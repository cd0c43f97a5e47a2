"""What the page is made of. Every string is plain text, which the template escapes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from numpy.typing import ArrayLike

GREY = "#6b7280"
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


def scale(metric: str) -> int:
    """The papers' fractions are shown as percentages."""
    return 100 if metric in METRICS and metric != "mean_rank" else 1


def heading(metric: str) -> str:
    return METRICS.get(metric, metric) + (" (%)" if scale(metric) > 1 else "")


def figure(value: float | None, factor: float = 1, form: str = ".2f") -> str:
    return "" if value is None or value != value else format(value * factor, form)
