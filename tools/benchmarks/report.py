"""A result, and results as a table and as a chart."""

import math
import sys
from dataclasses import dataclass, field
from html import escape
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

CHART_TITLE = "Speed as a multiple of the peer's. A black mark is the target."


@dataclass(frozen=True)
class Row:
    name: str
    device: str
    unit: str  # a rate ends in "/s"; anything else is a time
    value: float
    peer: str
    peer_value: float
    target_ratio: float | None = None
    target_value: float | None = None  # on an H100
    peer_measured: bool = True  # false where the peer is a budget
    peak_memory_gb: float | None = None
    peer_peak_memory_gb: float | None = None
    useful_tflops: float | None = None
    cpu_seconds: float | None = None  # of a command, with its workers
    peer_cpu_seconds: float | None = None
    sizes: dict[str, int] = field(default_factory=dict)
    note: str = ""
    profile: dict[str, float] | None = None  # behind a miss: kinds of kernel, as shares of the time

    @property
    def ratio(self) -> float:
        """Above 1, vlfast is faster."""
        ratio = self.value / self.peer_value
        return ratio if self.unit.endswith("/s") else 1 / ratio

    @property
    def met(self) -> bool | None:
        if not (self.target_value or self.target_ratio):
            return None
        return self.value >= (self.target_value or 0) and self.ratio >= (self.target_ratio or 0)

    @property
    def target(self) -> str:
        ratio = f"{self.target_ratio:g}x" if self.target_ratio else ""
        return " and ".join(filter(None, (number(self.target_value), ratio)))

    @property
    def shares(self) -> str:
        return ", ".join(f"{kind} {share:.0%}" for kind, share in (self.profile or {}).items())


def print_table(rows: list[Row], conditions: dict[str, Any]) -> None:
    notes = list(dict.fromkeys(row.note for row in rows if row.note))
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for title in "case", "vlfast", "unit", "peer's", "ratio", "target", "GiB", "TFLOP/s", "peer":
        words = title in ("case", "unit", "peer")
        table.add_column(title, justify="left" if words else "right", no_wrap=title != "peer")
    for row in rows:
        label = f"{row.name} of {n:,}" if (n := row.sizes.get("inputs")) else row.name
        table.add_row(
            label + (f" [{notes.index(row.note) + 1}]" if row.note else ""),
            number(row.value),
            row.unit,
            number(row.peer_value),
            f"{row.ratio:.2f}x",
            row.target + {None: "", True: " met", False: " MISSED"}[row.met],
            number(row.peak_memory_gb),
            number(row.useful_tflops),
            row.peer,
        )
    console = Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 160)
    console.print(_caption(conditions), table)
    for place, note in enumerate(notes, 1):
        console.print(f"[{place}] {note}")
    for row in rows:
        if row.profile:
            console.print(f"The time of {row.name}: {row.shares}.")


def chart(rows: list[Row], conditions: dict[str, Any]) -> str:
    """Bars from 1x on a logarithmic axis, for the rows whose peer was measured."""
    rows = [row for row in rows if row.peer_measured]
    ratios = [1.0, 2.0, *(row.ratio for row in rows), *(row.target_ratio or 1 for row in rows)]
    low, high = math.floor(math.log2(min(ratios))), math.ceil(math.log2(max(ratios)))
    left, span, top, pitch, width = 300, 400, 60, 20, 1030
    bottom = top + pitch * len(rows)

    def x(ratio: float) -> int:
        return round(left + span * (math.log2(ratio) - low) / (high - low))

    def text(at: int, y: int, words: str, anchor: str = "start", colour: str = "#222") -> str:
        return (
            f'<text x="{at}" y="{y}" text-anchor="{anchor}" fill="{colour}">{escape(words)}</text>'
        )

    def rect(at: int, y: int, wide: int, tall: int, colour: str) -> str:
        return f'<rect x="{at}" y="{y}" width="{wide}" height="{tall}" fill="{colour}"/>'

    parts = [
        rect(0, 0, width, bottom + 30, "#fff"),
        text(12, 22, CHART_TITLE),
        text(12, 40, _caption(conditions), colour="#666"),
    ]
    for tick in (2.0**power for power in range(low, high + 1)):
        parts.append(rect(x(tick), top - 4, 1, bottom - top + 4, "#888" if tick == 1 else "#ddd"))
        parts.append(text(x(tick), bottom + 16, f"{tick:g}x", "middle", "#666"))
    for y, row in zip(range(top, bottom, pitch), rows, strict=True):
        start, end = sorted((x(1), x(row.ratio)))
        parts += [
            text(left - 10, y + 11, row.name, "end"),
            rect(start, y, max(end - start, 1), 14, "#2a78b5" if row.ratio >= 1 else "#d9822b"),
            text(left + span + 55, y + 11, f"{row.ratio:.2f}x", "end"),
            text(left + span + 65, y + 11, row.peer, colour="#666"),
        ]
        if row.target_ratio:
            parts.append(rect(x(row.target_ratio) - 1, y - 2, 2, 18, "#000"))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 30}" '
        'font-family="sans-serif" font-size="12">\n' + "\n".join(parts) + "\n</svg>\n"
    )


def _caption(conditions: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in conditions.items() if value is not None)


def number(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
