"""Checks each case's output, then times it beside its peer."""

import sys
import tempfile
import traceback
from collections.abc import Sequence
from pathlib import Path

from benchmarks.cases import load, select
from benchmarks.options import parse_options
from benchmarks.report import Row, print_table, write_chart, write_json

from vlfast.console import run_command, say
from vlfast.engine.launch import tune_allocator
from vlfast.errors import InputError
from vlfast.ops.dispatch import kernels


def main(argv: Sequence[str] | None = None) -> None:
    options = parse_options(argv)
    names = select(options.only)
    tune_allocator()
    for path in options.json, options.chart:
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)

    from benchmarks.checks import CheckFailed
    from benchmarks.harness import Bench

    rows: list[Row] = []
    failed = []
    with tempfile.TemporaryDirectory(prefix="vlfast-bench-") as scratch, kernels(options.kernels):
        bench = Bench(options, Path(scratch))
        for number, name in enumerate(names, 1):
            say(f"[{number}/{len(names)}] {name}")
            bench.reset()
            try:
                rows += list(load(name)(bench, name))  # all of a case's rows, or none
            except Exception as error:  # the other cases' figures are still worth having
                expected = isinstance(error, CheckFailed | InputError)
                say(f"{name} failed: {error if expected else traceback.format_exc()}")
                failed.append(name)
            if options.json:  # after every case, so that an interrupted run keeps its rows
                write_json(rows, bench.conditions, options.json)

    print_table(rows, bench.conditions)
    if options.chart:
        write_chart(rows, bench.conditions, options.chart)
    if failed:
        sys.exit(f"error: no timing for {', '.join(failed)}. The reasons are above.")


if __name__ == "__main__":
    run_command(main)
