"""What commands show: notices, progress bars and errors, all on standard error."""

import functools
import itertools
import math
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from vlfast import stopping
from vlfast.credentials import HIDDEN, IF_LOCAL, may_hold_credentials
from vlfast.errors import InputError

LOG_FILE_INTERVAL = 30.0  # seconds between progress lines where a bar cannot be redrawn
UPDATE_INTERVAL = 0.1  # seconds; an update costs as much as writing a small sample

_muted = False


@contextmanager
def muted(on: bool) -> Iterator[None]:
    """Hides notices and progress, on the ranks that would only repeat them."""
    global _muted
    before, _muted = _muted, on
    try:
        yield
    finally:
        _muted = before


def say(message: str) -> None:
    if not _muted:
        print(message, file=sys.stderr, flush=True)


@functools.cache
def say_once(message: str) -> None:
    say(message)


def format_metrics(metrics: dict[str, float]) -> str:
    return "  ".join(
        f"{name} {value:.4f}" if isinstance(value, float) else f"{name} {value}"
        for name, value in metrics.items()
    )


class Advance(Protocol):
    def __call__(self, count: int = 1, note: str = "") -> None: ...


@contextmanager
def progress(title: str, total: int | None, unit: str, done: int = 0) -> Iterator[Advance]:
    """A bar with rate and time left. In a log file it is a line every half minute."""
    from rich import progress as bars
    from rich.console import Console

    console = Console(stderr=True, quiet=_muted)
    bar = bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(bar_width=20),
        bars.MofNCompleteColumn(),
        bars.TextColumn("{task.fields[status]}", markup=False),
        bars.TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
        refresh_per_second=2,
        speed_estimate_period=300,
    )
    task = bar.add_task(title, total=total, completed=done, status="")
    start = printed = latest = time.monotonic()
    advanced, updated, last_note = 0, -math.inf, ""

    def update() -> None:
        rate = advanced / max(latest - start, 1e-9)
        status = f"{rate:,.{2 * (rate < 100)}f} {unit}/s {last_note}"
        bar.update(task, completed=done + advanced, status=status)

    def advance(count: int = 1, note: str = "") -> None:
        nonlocal advanced, latest, last_note, printed, updated
        advanced, latest, last_note = advanced + count, time.monotonic(), note
        if latest - updated >= UPDATE_INTERVAL:
            update()
            updated = latest
            if not console.is_terminal and latest - printed > LOG_FILE_INTERVAL:
                console.print(bar)
                printed = latest

    with bar:
        try:
            yield advance
        finally:
            if advanced:
                update()


def run_command(main: Callable[[], None], local: bool = False) -> None:
    """Runs a command. What the user can fix ends in a message, not a traceback.

    Unless it is `local`, it takes an address as --data.
    """
    try:
        _refuse_stray_secrets(sys.argv[1:], local)
        with stopping.on_interrupt():
            main()
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        say("Interrupted.")
        sys.exit(130)


def refuse_credentials(value: object, name: str) -> None:
    """For any setting but the data. Later messages would repeat it, and a run would save it."""
    if may_hold_credentials(value):
        raise InputError(f"{name} {HIDDEN} Only --data takes one. {IF_LOCAL}")


def _refuse_stray_secrets(arguments: Sequence[str], local: bool) -> None:
    """The parser's messages, and those about paths, would repeat them."""
    for number, (before, argument) in enumerate(itertools.pairwise(["", *arguments]), 1):
        value = re.sub(r"^-+[\w.-]+=", "", argument)
        if local and may_hold_credentials(value):
            raise InputError(
                f"Argument {number} {HIDDEN} This command reads local files. {IF_LOCAL}"
            )
        is_data = argument.startswith("--data=") or (before == "--data" and argument[:1] != "-")
        if not is_data or "--" in arguments[:number]:  # after which nothing is a flag
            refuse_credentials(value, f"Argument {number}")
