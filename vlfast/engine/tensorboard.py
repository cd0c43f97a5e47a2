"""Mirrors a run's logs as TensorBoard scalars."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from vlfast.extras import needs_extra

with needs_extra("tensorboard", "--tensorboard"):
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog  # type: ignore
    from tensorboard.compat.proto.summary_pb2 import Summary  # type: ignore
    from tensorboard.summary.writer.event_file_writer import EventFileWriter  # type: ignore

GROUPS = {"log.jsonl": "train", "validation.jsonl": "validation"}


class Board:
    def __init__(self, folder: Path, first_step: int) -> None:
        """TensorBoard forgets what earlier files in the folder hold from `first_step` on."""
        self._writer = EventFileWriter(str(folder))
        self._add(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def log(self, records: Iterable[dict[str, Any]], name: str) -> None:
        for record in records:
            values = [
                Summary.Value(tag=f"{GROUPS[name]}/{key}", simple_value=value)
                for key, value in record.items()
                if key != "step"
            ]
            self._add(step=record["step"], summary=Summary(value=values))
        self._writer.flush()  # before any save, so that a killed run leaves no gap

    def close(self) -> None:
        self._writer.close()

    def _add(self, **fields: Any) -> None:
        self._writer.add_event(Event(wall_time=time.time(), **fields))
