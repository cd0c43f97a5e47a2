"""Draws a chart as inline SVG. Names stay in the page's legend, so no user text passes through."""

import io
import re

import numpy as np

from vlfast.extras import needs_extra
from vlfast.sections import GREY, Chart

with needs_extra("report", "The report"):
    from matplotlib import style, ticker
    from matplotlib.figure import Figure

SIZE = 4.4, 2.9  # inches; the text is then legible at a phone's width
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "vlfast",
    "text.parse_math": False,
    "font.size": 10.5,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.edgecolor": GREY,
    "axes.labelcolor": GREY,
    "grid.color": "#e9ebef",
    **{f"{axis}tick.color": GREY for axis in "xy"},
    **{f"{axis}tick.major.size": 0 for axis in "xy"},
}


def svg(chart: Chart) -> str:
    with style.context(["default", STYLE]):
        figure = Figure(SIZE)
        left = 0.16 if chart.y_title else 0.145
        axes = figure.add_axes((left, 0.17, 0.96 - left, 0.79))
        for label, x, y, mark, notes in chart.series:
            if mark == "bars":
                bars = axes.bar(x, y, 0.7, color=label.colour)
                axes.bar_label(bars, notes, padding=2, color=GREY)
                axes.margins(y=0.12)
                axes.xaxis.grid(False)
                continue
            (line,) = axes.plot(x, y, color=label.colour, linestyle=label.line, linewidth=1.6)
            if mark == "points":
                line.set(linestyle="none", marker="o", markersize=9, markeredgecolor="white")
            elif mark == "dots":
                line.set(marker="o", markersize=4)
            for note, point in zip(notes, np.transpose([x, y]).tolist(), strict=False):
                axes.annotate(note, point, (5, 4), textcoords="offset points", color=label.colour)

        if chart.from_zero:
            axes.update_datalim([(0, 0)], updatey=False)
            axes.autoscale_view()
        for axis in axes.xaxis, axes.yaxis:
            whole = axis is axes.xaxis and chart.x_title == "step"
            axis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10], integer=whole))
            axis.set_major_formatter(lambda value, _: _tick(value))
        if chart.ticks:
            axes.set_xticks(range(len(chart.ticks)), chart.ticks)
        axes.set(xlabel=chart.x_title, ylabel=chart.y_title)
        text = io.StringIO()
        figure.savefig(text, format="svg", transparent=True)
    # The page sets the size and the font, and needs no namespace, metadata or group names.
    drawing = text.getvalue().partition("</style>")[2]
    drawing = re.sub(
        r'(?<=<g) id="[^"]*"|font-family: [^;"]*;?|(?<=\d\.\d\d)\d{4}\b(?!<)', "", drawing
    )
    return '<svg viewBox="0 0 {:g} {:g}"><defs>'.format(*(72 * side for side in SIZE)) + re.sub(
        r"\s+", " ", drawing
    )


def _tick(value: float) -> str:
    if abs(value) >= 10_000:
        return f"{value / 1000:g}k"
    if 1e-12 < abs(value) < 1e-3:
        return re.sub(r"\.?0*e-0?", "e-", f"{value:.2e}")
    return f"{round(value, 9) + 0:g}"
