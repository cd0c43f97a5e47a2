"""Lets a signal end the waits of other threads, which it cannot interrupt itself."""

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import NoReturn, TypeVar

T = TypeVar("T")

POLL_SECONDS = 0.05

_signalled = False  # not an Event, whose lock a handler could find taken


class Abandoned(Exception):
    """A wait that a signal ended."""


@contextmanager
def on_signal(numbers: Sequence[int], handle: Callable[[int], None]) -> Iterator[None]:
    """Sends these signals to `handle`. After one, waits are abandoned until the block ends."""
    global _signalled

    def receive(number: int, _: object) -> None:
        global _signalled
        _signalled = True
        handle(number)

    on_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, receive) for number in numbers if on_main}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        _signalled = False


@contextmanager
def on_interrupt() -> Iterator[None]:
    """Ctrl-C raises KeyboardInterrupt as ever, and abandons the waits that would delay it."""

    def interrupt(_: int) -> NoReturn:
        raise KeyboardInterrupt

    usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    with on_signal([signal.SIGINT] if usual else [], interrupt):
        yield


def unless_signalled(work: Callable[[], T], name: str) -> T:
    """Waits for `work`, which runs on a thread of this name that no exit waits for."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    while not wait([future], POLL_SECONDS).done:
        if _signalled:
            raise Abandoned
    return future.result()
