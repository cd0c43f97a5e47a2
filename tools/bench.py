"""Checks each case's output, then times it beside its peer."""

import json
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks import pages, records
from benchmarks.cases import H100_TARGETS, load, select
from benchmarks.options import parse_options
from benchmarks.report import Row, chart, print_table

from vlfast.console import run_command, say
from vlfast.engine.launch import tune_allocator
from vlfast.errors import InputError
from vlfast.ops.dispatch import kernels

if TYPE_CHECKING:
    from benchmarks.harness import Bench


def main(argv: Sequence[str] | None = None) -> None:
    options = parse_options(argv)
    if options.write_pages:
        pages.write_pages()
        return
    names = select(options.only, options.check_gpu)
    tune_allocator()
    if options.json:
        records.claim(options.json, "--json", records.is_record)
    if options.chart:
        records.claim(options.chart, "--chart", records.is_chart)

    from benchmarks.harness import Bench

    with tempfile.TemporaryDirectory(prefix="vlfast-bench-") as scratch, kernels(options.kernels):
        bench = Bench(options, Path(scratch))
        rows, failed = _run(bench, names)

    print_table(rows, bench.conditions)
    if options.chart:
        records.write(options.chart, chart(rows, bench.conditions))
    if failed:
        sys.exit(f"error: no timing for {', '.join(failed)}. The reasons are above.")


def _run(bench: "Bench", names: list[str]) -> tuple[list[Row], list[str]]:
    """The rows, and the cases that failed."""
    from benchmarks import card, profile
    from benchmarks.checks import CheckFailed

    options, start = bench.options, time.monotonic()
    guarded = bench.on_gpu and not options.compile_in
    rows: list[Row] = []
    failed = []
    kept = records.read(options.json) if options.json and options.add else []

    def save() -> None:  # after every case, so that an interrupted run keeps its rows
        if options.json:
            entries = records.merge(kept, records.entries(rows, bench.conditions))
            records.write(options.json, json.dumps(entries, indent=2) + "\n")

    if guarded:
        card.require_idle(bench.device)
        bench.conditions["driver"] = card.query(bench.device, "gpu=driver_version")[0]
    if options.check_gpu:
        _ = bench.world  # written once, for the compiling processes too
        bench.conditions["tests"] = card.prepare(options, bench.device, names, bench.scratch)
        say(bench.conditions["tests"])

    for number, name in enumerate(names, 1):
        say(f"[{number}/{len(names)}, {time.monotonic() - start:.0f} s] {name}")
        if bench.on_gpu and name.startswith("cpu"):
            say("Skipped: it needs --device cpu.")
            continue
        bench.reset()
        found = []
        try:
            found = list(load(name)(bench, name))  # all of a case's rows, or none
        except Exception as error:  # the other cases' figures are still worth having
            expected = isinstance(error, CheckFailed | InputError)
            say(f"{name} failed: {error if expected else traceback.format_exc()}")
            failed.append(name)
        if guarded:
            card.require_alone(bench.device)
        rows += found
        save()

    # Last, since launches stay slower once the profiler has run.
    for at, row in enumerate(rows):
        if row.name in H100_TARGETS and row.met is False:
            rows[at] = replace(row, profile=profile.shares(profile.kernel_times(bench, row.name)))
            save()
    bench.conditions["minutes"] = round((time.monotonic() - start) / 60, 1)
    save()
    return rows, failed


if __name__ == "__main__":
    run_command(main)
