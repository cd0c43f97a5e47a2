"""Puts the sections together, and fills the template with them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib import resources
from typing import Any

from vlfast.analysis import comparison, curves
from vlfast.analysis.charts import svg
from vlfast.extras import needs_extra
from vlfast.methods import METHODS
from vlfast.sections import Section, Subject

with needs_extra("report", "The report"):
    import jinja2


def render(subjects: Sequence[Subject], seed: int) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"svg": svg, "kind": lambda block: type(block).__name__}
    template = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    found = list(sections(subjects, seed))
    return environment.from_string(template).render(subjects=subjects, sections=found)


def sections(subjects: Sequence[Subject], seed: int) -> Iterator[Section]:
    analyses: list[Section] = []
    reports = {name: method.report for name, method in METHODS.items() if method.report}
    for method, report in reports.items():
        own = [subject for subject in subjects if subject.method == method]
        if not own:
            continue
        paper = report()
        groups: list[Any] = comparison.comparable(own)
        yield comparison.metrics(paper, own + paper.combined(own, len(subjects)), groups, seed)
        for group in groups:
            count = paper.size(group[0][1])
            scope = whose = ""
            if any(len(subject.scores) > len(scores) for subject, scores in group):
                scope = f"On the {count:,} {paper.units.lower()} that all these models scored. "
            if len(groups) > 1:
                whose = f": {', '.join(subject.label.name for subject, _ in group)}"
            analyses += [
                replace(section, title=section.title + whose, note=scope + section.note)
                for section in paper.analyses(group)
            ]
    yield from comparison.other_metrics([one for one in subjects if one.method not in reports])
    yield from curves.training(subjects)
    yield from analyses
    yield from curves.settings(subjects)
