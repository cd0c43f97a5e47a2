"""Spreads a loop of Python code over all cores, and gives its results in order.

The workers are forks, so they share the caller's inputs without copying them. Worker k of n does
batches k, k + n and so on. They run only a little ahead of the caller, and end at their next batch
if it is killed.
"""

import gc
import io
import itertools
import os
import pickle
import signal
import socket
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import ExitStack, suppress
from typing import IO, Any, TypeVar

from vlfast.console import say_once
from vlfast.errors import InputError

T = TypeVar("T")
R = TypeVar("R")

MOST_WORKERS = 32  # the caller takes in no more than these make
WORTH_A_WORKER = 4  # batches
SLOTS = 4  # finished batches that a worker may hold for the caller


def cores() -> int:
    """Those that the process's affinity and its container allow."""
    import joblib  # slow, and not needed for small inputs

    return joblib.cpu_count()


def slices(count: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def in_order(work: Callable[[T], R], jobs: Sequence[T], batch: int = 1) -> Generator[R, None, None]:
    """As `map`, with its errors and notices in their places. A batch should take 10 ms or more.

    Whatever else `work` changes is lost, and it may use neither torch nor the caller's threads.
    """
    batches = slices(len(jobs), batch)
    count = min(len(batches) // WORTH_A_WORKER, MOST_WORKERS)
    if count < 2 or (count := min(count, cores())) < 2:
        yield from map(work, jobs)
        return
    with ExitStack() as stack:
        workers: list[_Worker] = []
        for number in range(count):
            own = (jobs[part] for part in batches[number::count])
            workers.append(_Worker(stack, workers, work, own))
        for worker in itertools.islice(itertools.cycle(workers), len(batches)):
            results, notices, error = worker.receive()
            for notice in notices.splitlines():
                say_once(notice)
            yield from results
            if error:
                raise error


class _Worker:
    """Its results pass through files in memory, which are cheaper than a pipe.

    A byte on the socket means that a slot is full, or in the other direction that it is free.
    """

    def __init__(
        self,
        stack: ExitStack,
        earlier: list["_Worker"],
        work: Callable[[T], R],
        batches: Iterable[Sequence[T]],
    ) -> None:
        self._slots = itertools.cycle([stack.enter_context(_slot()) for _ in range(SLOTS)])
        self._status: int | None = None
        self._socket, theirs = socket.socketpair()
        stack.enter_context(self._socket).sendall(bytes(SLOTS))
        with theirs, ExitStack() as forking:
            # Ctrl-C stays blocked in the worker: the caller gets it too, and ends the worker.
            blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            forking.callback(signal.pthread_sigmask, signal.SIG_SETMASK, blocked)
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                self._id = os.fork()  # which warns of threads, such as the progress bar's
            if not self._id:
                try:
                    for worker in *earlier, self:  # or they would not close with the caller
                        worker._socket.close()
                    self._serve(theirs, work, batches)
                finally:
                    os._exit(1)
            stack.callback(self._end)

    def receive(self) -> tuple[list[Any], str, Exception | None]:
        """A batch's results, its notices, and the error that cut it short."""
        with suppress(ConnectionError):
            if self._socket.recv(1):
                with self._next_slot("rb") as slot:
                    message = pickle.load(slot)
                self._socket.sendall(b"\0")
                return message
        raise InputError(
            f"A worker process ended with status {self._end()}, perhaps for lack of memory. "
            "Repeat the command, with fewer cores if need be, as under `taskset -c 0`."
        )

    def _serve(
        self, caller: socket.socket, work: Callable[[T], R], batches: Iterable[Sequence[T]]
    ) -> None:
        gc.freeze()  # a collection would copy every inherited page
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        for batch in batches:
            sys.stderr = notices = io.StringIO()
            results, failure = [], None
            try:
                for job in batch:
                    results.append(work(job))
            except Exception as error:
                error.add_note(f"In a worker process:\n{traceback.format_exc()}")
                failure = error
            if not caller.recv(1):
                return
            with self._next_slot("wb") as slot:
                pickle.dump((results, notices.getvalue(), failure), slot, pickle.HIGHEST_PROTOCOL)
            caller.sendall(b"\0")
        while caller.recv(1):  # until the caller ends it
            pass

    def _next_slot(self, mode: str) -> IO[bytes]:
        (slot := next(self._slots)).seek(0)
        return os.fdopen(slot.fileno(), mode, closefd=False)

    def _end(self) -> int:
        if self._status is None:
            os.kill(self._id, signal.SIGKILL)
            self._status = os.waitstatus_to_exitcode(os.waitpid(self._id, 0)[1])
        return self._status


def _slot() -> IO[bytes]:
    if hasattr(os, "memfd_create"):  # only Linux has it
        return io.FileIO(os.memfd_create("vlfast-results"))
    return tempfile.TemporaryFile(buffering=0)
