"""Writes one self-contained page about runs and evaluations."""

from dataclasses import dataclass
from pathlib import Path

import tyro

from vlfast.console import run_command, say
from vlfast.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Report:
    """Curves, metrics with intervals, the papers' analyses and examples, as one HTML file."""

    runs: tyro.conf.Positional[tuple[Path, ...]]
    """Run folders, evaluation folders or scores.npz files. Later ones are compared with the
    first."""
    out: Path
    """The page, as FILE.html."""
    seed: int = 0
    """Of the bootstrap."""


def run(settings: Report) -> None:
    out = settings.out
    if not settings.runs:
        raise InputError("Name at least one run or evaluation folder, before --out.")
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out {out} must name a file that ends in .html.")
    if settings.seed < 0:
        raise InputError(f"--seed must be at least 0, not {settings.seed}.")
    from vlfast.analysis.page import render
    from vlfast.analysis.subjects import read_subjects

    page = render(read_subjects(settings.runs), settings.seed)
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(page, "utf-8", "replace")
    say(f"Wrote {out}.")


def main() -> None:
    run(tyro.cli(Report, prog="python -m vlfast.report"))


if __name__ == "__main__":
    run_command(main, local=True)
