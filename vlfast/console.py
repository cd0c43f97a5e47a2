"""What commands show: notices, progress bars and errors, all on standard error."""

import functools
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

from vlfast.errors import InputError

LOG_FILE_INTERVAL = 30.0  # seconds between progress lines where a bar cannot be redrawn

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
    start = printed = time.monotonic()
    advanced = 0

    def advance(count: int = 1, note: str = "") -> None:
        nonlocal advanced, printed
        advanced += count
        now = time.monotonic()
        rate = advanced / max(now - start, 1e-9)
        bar.update(task, advance=count, status=f"{rate:,.{2 * (rate < 100)}f} {unit}/s {note}")
        if not console.is_terminal and now - printed > LOG_FILE_INTERVAL:
            console.print(bar)
            printed = now

    with bar:
        yield advance


def run_command(main: Callable[[], None]) -> None:
    """Runs a command. What the user can fix ends in a message, not a traceback."""
    try:
        main()
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        say("Interrupted.")
        sys.exit(130)
