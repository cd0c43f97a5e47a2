"""Writes one self-contained page about runs and evaluations."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

import tyro

from vlfast.console import run_command, say
from vlfast.data.files.saving import replacing
from vlfast.errors import InputError

SEAL = b"\n<!-- vlfast "  # a page ends in this and the hash of the rest
# How the first release's pages, which have no seal, begin and end.
UNSEALED = re.compile(rb'\s*<!doctype html>.{,400}"data:,">\n<title>vlfast: .*</html>', re.DOTALL)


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
    if out.exists() and not _is_report(out.read_bytes()):
        raise InputError(
            f"{out} is not a report of vlfast's, or has been changed since. Move it, or choose "
            "another --out."
        )
    from vlfast.analysis.page import render
    from vlfast.analysis.subjects import read_subjects

    page = render(read_subjects(settings.runs), settings.seed)
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out.resolve()) as file:
        file.write(_sealed(page.encode("utf-8", "replace")))
    say(f"Wrote {out}.")


def _sealed(page: bytes) -> bytes:
    return b"%s%s%s -->\n" % (page, SEAL, hashlib.sha256(page).hexdigest().encode())


def _is_report(content: bytes) -> bool:
    sealed = content == _sealed(content.rpartition(SEAL)[0])
    return sealed or not content or bool(UNSEALED.fullmatch(content))


def main() -> None:
    run(tyro.cli(Report, prog="python -m vlfast.report"))


if __name__ == "__main__":
    run_command(main, local=True)
