"""A file of predictions. A digest beside it proves that it is as vlfast wrote it."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import msgspec

from vlfast.data.files.csv_files import csv_bytes
from vlfast.data.files.saving import replacing
from vlfast.errors import InputError

Ranking = Sequence[tuple[str, float]]  # options with their scores, best first
COLUMNS = "id", "answer", "ranking"


class _Entry(msgspec.Struct, gc=False):
    option: str
    score: float


def _json_line(name: str | int, answer: str, entries: list[_Entry]) -> bytes:
    return msgspec.json.encode(dict(zip(COLUMNS, (name, answer, entries), strict=True))) + b"\n"


def _csv_line(name: str | int, answer: str, entries: list[_Entry]) -> bytes:
    return csv_bytes([(name, answer, msgspec.json.encode(entries).decode())])


FORMATS: dict[str, tuple[bytes, Callable[[str | int, str, list[_Entry]], bytes]]] = {
    ".jsonl": (b"", _json_line),
    ".csv": (csv_bytes([COLUMNS]), _csv_line),
}


class PredictionFile:
    """Making one checks that the name is free."""

    def __init__(self, path: Path) -> None:
        if path.suffix.lower() not in FORMATS:
            raise InputError(f"--out must end in {' or '.join(FORMATS)}, but is {path}.")
        self._header, self._line = FORMATS[path.suffix.lower()]
        self._shown, self._path = path, path.resolve()  # a link keeps leading to it
        self._receipt = self._path.with_name(f".vlfast-{self._path.name}.sha256")
        self._proof()

    def write(self, predictions: Iterable[tuple[str | int, Ranking]]) -> int:
        """Returns their number. The file takes its name only once it is complete."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        digest, count = hashlib.sha256(self._header), 0
        with replacing(self._path) as file:
            file.write(self._header)
            for name, ranking in predictions:
                line = self._line(name, ranking[0][0], [*itertools.starmap(_Entry, ranking)])
                file.write(line)
                digest.update(line)
                count += 1
            # With the old file's too, which keeps the name if the command is killed just here.
            proofs = f"{digest.hexdigest()}\n{self._proof()}"
            with replacing(self._receipt) as receipt:
                receipt.write(proofs.encode())
        return count

    def _proof(self) -> str:
        """The digest of the file that has the name now, if any does."""
        if not self._path.exists():
            return ""
        if self._path.is_file() and self._receipt.is_file():
            with self._path.open("rb") as file:
                found = hashlib.file_digest(file, "sha256").hexdigest()
            if found.encode() in self._receipt.read_bytes().split():
                return found
        raise InputError(
            f"{self._shown} exists, and is not a file of predictions as vlfast left it. Choose "
            "another --out, or move it."
        )
