"""An evaluation's folder, which holds one evaluation and loses nothing else.

A record in it says which evaluation that is, and has the hash of each file that vlfast wrote.
"""

import hashlib
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import msgspec
from filelock import FileLock

from vlfast.analysis import unrecorded
from vlfast.data.files.saving import replacing
from vlfast.errors import InputError
from vlfast.scores import ANSWERS, METRICS, SCORES, SWEEP, Files
from vlfast.vcr.results import ANALYSIS, LEADERBOARD
from vlfast.visdial.results import RANKS

RECORD, LOCK = ".vlfast-evaluation.json", ".vlfast-evaluation.lock"
NAMES = METRICS, SCORES, RANKS, LEADERBOARD, ANSWERS, ANALYSIS, SWEEP


class Record(msgspec.Struct):
    evaluation: list[str]  # its names, of which any one identifies it
    files: dict[str, list[str]]  # SHA-256; two while a file is being replaced
    format_version: int = 1


@dataclass(frozen=True)
class EvaluationFolder:
    path: Path
    evaluation: Sequence[str]
    overwrite: bool = False  # whether another evaluation may be replaced
    given: Sequence[str] = ()  # the files in it that are this evaluation's input

    def require_free(self) -> None:
        """Raises what `fill` would, as far as that is known before the scoring."""
        if (record := self._record()) or not (self.path / SCORES).exists():
            self._replaceable(record, {})

    def holds(self, name: str) -> bool:
        """Whether this file is as an evaluation wrote it."""
        return name in self._ours(self._record(), self._present(), {})[0]

    def fill(self, files: Files) -> None:
        """Whenever this stops, the files that are there belong to one evaluation."""
        self.path.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path / LOCK):
            earlier = self._replaceable(self._record(), files)
            if SWEEP in earlier and earlier.get(SCORES) == files.get(SCORES):  # it still holds
                files = files if SWEEP in files else files | {SWEEP: earlier[SWEEP]}
            with ExitStack() as renames:  # in reverse, so that metrics.json comes last
                for name in sorted(files, key=NAMES.index):
                    file = renames.enter_context(replacing(self.path / name))
                    file.write(files[name])
                    file.flush()  # a full disk shows while the earlier files are whole
                self._write_record(earlier, files)
                for name in earlier:
                    (self.path / name).unlink()
            self._write_record(files)

    def _replaceable(self, record: Record | None, files: Files) -> Files:
        """The earlier evaluation's files, if `files` may take their place."""
        present = {name: old for name, old in self._present().items() if name not in self.given}
        ours, repeated = self._ours(record, present, files)
        for name, content in present.items():
            # Other programs write a sweep.json too, and none is taken for an evaluation's.
            if content and name not in ours and (name != SWEEP or name in files):
                raise InputError(
                    f"{self.path / name} is not a file that vlfast can tell it wrote, or has been "
                    "changed since. Move it, or choose another --out."
                )
        if ours and not (repeated or self.overwrite):
            raise InputError(
                f"{self.path} holds an evaluation of other models, data or settings. Choose "
                "another --out, or pass --overwrite to replace that evaluation."
            )
        return {name: content for name, content in present.items() if name in ours}

    def _ours(self, record: Record | None, present: Files, files: Files) -> tuple[set[str], bool]:
        """Which files vlfast wrote, and whether they are of this evaluation."""
        if not record:
            return unrecorded.recognise(self.path, present, files)
        ours = {name for name, old in present.items() if _hash(old) in record.files.get(name, ())}
        return ours, not set(record.evaluation).isdisjoint(self.evaluation)

    def _present(self) -> Files:
        paths = (self.path / name for name in NAMES)
        return {path.name: path.read_bytes() for path in paths if os.path.lexists(path)}

    def _record(self) -> Record | None:
        try:
            return msgspec.json.decode((self.path / RECORD).read_bytes(), type=Record)
        except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError, RecursionError):
            return None

    def _write_record(self, *versions: Files) -> None:
        names = (name for files in versions for name in files)
        hashes = {n: [_hash(files[n]) for files in versions if n in files] for n in names}
        with replacing(self.path / RECORD) as file:
            file.write(msgspec.json.encode(Record(list(self.evaluation), hashes)))


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
