"""A run's checkpoints: which it has, which it keeps, and the names `last` and `best`.

The folders under checkpoints/ are the truth. Each is written whole before it takes its name, and
lists its own files, which are all that is ever deleted. `last` and `best` are links to them, or
copies where there are no links, and can always be made again. So a run survives being killed at
any moment, and being copied with or without its links.
"""

import hashlib
import itertools
import json
import os
import re
import shutil
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from vlfast.console import say
from vlfast.data.files.documents import read_json
from vlfast.data.files.saving import replacing
from vlfast.errors import InputError

FOLDER, LAST, BEST = "checkpoints", "last", "best"
RECORD, OPTIMIZER, METRICS = "training.json", "optimizer.safetensors", "metrics.json"
CARD = "README.md"  # which is the user's once they edit it
MODEL = "model.safetensors", "config.json"
UNLISTED = *MODEL, OPTIMIZER, METRICS, "scores.npz", "tokenizer.json", "tokenizer_config.json"
OUR_NAME = re.compile(r"step-(\d+)(\.moved-\d+)?")
LINK_AS_TEXT = re.compile(rb"checkpoints/step-\d+\s*")  # as git and some archivers leave a link

Merit = Callable[[dict[str, float]], float]  # of a validation's metrics; higher is better


class Record(msgspec.Struct, frozen=True):
    """A checkpoint's training.json. The defaults are for those that predate a field."""

    step: int
    data: str  # the fingerprint
    files: tuple[str, ...] = UNLISTED
    scheduled: bool = True  # whether an unbroken run validates this step too
    card: str = ""  # the digest of the model card as it was written


@dataclass(frozen=True)
class Saved:
    folder: Path
    record: Record

    @classmethod
    def at(cls, folder: Path) -> "Saved | None":
        if folder.is_symlink() or not (folder / RECORD).is_file():
            return None
        try:
            return cls(folder, read_json(folder / RECORD, Record))
        except InputError:
            return None

    @property
    def step(self) -> int:
        return self.record.step

    @property
    def resumable(self) -> bool:
        return self.has(*MODEL, OPTIMIZER)

    @property
    def validated(self) -> bool:
        return self.has(*MODEL, METRICS)

    @property
    def metrics(self) -> dict[str, float]:
        return read_json(self.folder / METRICS) if self.validated else {}

    def has(self, *names: str) -> bool:
        return all(name in self.record.files and (self.folder / name).is_file() for name in names)

    def own_files(self) -> list[Path]:
        """The model comes first and the record last, which is the order to delete them in."""
        names = sorted(self.record.files, key=lambda name: name not in MODEL)
        present = {path.name: path for path in self.folder.iterdir() if path.is_file()}
        if _card_digest(self.folder) != self.record.card:
            present.pop(CARD, None)
        return [present[name] for name in (*names, RECORD) if name in present]


class Checkpoints:
    def __init__(self, run: Path) -> None:
        self._run, self._folder = run, run / FOLDER
        self._scratch = self._folder / ".vlfast-unfinished"
        self._kept: set[Path] = set()  # besides the last

    def found(self) -> list[Saved]:
        """The latest comes first. Of copies of one step, the fullest does."""
        return sorted(
            [*self._stored(), *filter(None, (Saved.at(self._run / name) for name in (LAST, BEST)))],
            key=lambda one: (-one.step, not one.resumable, not one.validated),
        )

    def last(self) -> Saved | None:
        return next(iter(self.found()), None)

    def add(self, step: int, fingerprint: str, write: Callable[[Path], None]) -> None:
        """Makes what `write` puts in a new folder the last checkpoint."""
        new = self._fresh(f"step-{step}")
        try:
            write(new)
            files = tuple(sorted(path.name for path in new.iterdir()))
            record = Record(step, fingerprint, files, card=_card_digest(new))
            (new / RECORD).write_bytes(msgspec.json.encode(record))
            for path in *new.iterdir(), new:
                sync(path)
            _move_aside(folder := self._folder / new.name)
            new.rename(folder)
        finally:
            shutil.rmtree(self._scratch, ignore_errors=True)
        sync(self._folder)
        self._show(LAST, last := Saved(folder, record))
        self._prune(last)

    def add_validation(
        self,
        metrics: dict[str, float],
        others: Mapping[str, Callable[[Path], None]],
        scheduled: bool,
    ) -> None:
        """Gives the last checkpoint its metrics, and other files by their names and writers."""
        last = self.last()
        assert last
        added = [name for name in (*others, METRICS) if name not in last.record.files]
        for name in added:
            _move_aside(last.folder / name)
        files = *last.record.files, *added
        record = msgspec.structs.replace(last.record, files=files, scheduled=scheduled)
        write_text(last.folder / RECORD, msgspec.json.encode(record).decode())
        for name, write in others.items():
            write(last.folder / name)
        write_text(last.folder / METRICS, json.dumps(metrics, indent=2) + "\n")

    def select(self, merit: Merit, or_last: bool) -> Saved | None:
        """Points `last` and `best` at their checkpoints, deletes the others, and returns the best.

        A validation that only a stop caused counts while it is the last, so that stopping does not
        change how a run ends. With `or_last`, the last is the best if none has been validated.
        """
        if not (found := self.found()):
            return None
        last = found[0]
        validated = [one for one in found if one.validated and one.record.data == last.record.data]

        def highest(among: list[Saved]) -> Saved | None:
            return max(among, key=lambda one: (merit(one.metrics), -one.step), default=None)

        lasting = highest([one for one in validated if one.record.scheduled])
        best = highest([one for one in validated if one in (lasting, last)] or validated)
        if best is None and (or_last or os.path.lexists(self._run / BEST)):
            best = last
        kept = [one for one in (last, lasting, best) if one]
        if outside := [one for one in kept if one.folder.parent == self._run]:
            self._store(outside[0])  # a copy of the run has it under that name alone
            return self.select(merit, or_last)
        self._show(LAST, last)
        if best:
            self._show(BEST, best)
        self._kept = {one.folder for one in (lasting, best) if one}
        self._prune(last)
        return best

    def discard(self) -> None:
        for name in LAST, BEST:
            self._vacate(self._run / name)
        for one in self._stored():
            _delete(one)

    def _stored(self) -> list[Saved]:
        named = ((OUR_NAME.fullmatch(path.name), path) for path in self._folder.glob("step-*"))
        saved = ((int(name[1]), Saved.at(path)) for name, path in named if name)
        return sorted(
            (one for step, one in saved if one and one.step == step), key=lambda one: one.folder
        )

    def _store(self, one: Saved) -> None:
        self._folder.mkdir(exist_ok=True)
        one.folder.rename(_unused(self._folder / f"step-{one.step}"))

    def _prune(self, last: Saved) -> None:
        for one in self._stored():
            if one.folder == last.folder or one.record.data != last.record.data:
                continue
            if one.folder not in self._kept:
                _delete(one)
            elif one.has(OPTIMIZER):
                (one.folder / OPTIMIZER).unlink()

    def _show(self, name: str, target: Saved) -> None:
        view, relative = self._run / name, target.folder.relative_to(self._run)
        if view.is_symlink() and view.readlink() == relative:
            return
        new = self._fresh(name)
        try:
            new.symlink_to(relative)
        except OSError:  # the file system has no links
            self._copy(target, view, new, () if name == LAST else (OPTIMIZER,))
        else:
            if not view.is_symlink():
                self._vacate(view)
            new.replace(view)
        shutil.rmtree(self._scratch)
        sync(self._run)

    def _copy(self, source: Saved, view: Path, new: Path, without: Collection[str]) -> None:
        """Builds the copy in `new`, unless `view` lacks no more than a validation's files."""
        files = [path for path in source.own_files() if path.name not in without]
        old = Saved.at(view)
        if old and old.step == source.step and old.has(*MODEL):
            lacking = [path for path in files[:-1] if not old.has(path.name)]
            for path in lacking:
                _move_aside(view / path.name)
            for path in files[-1], *lacking:
                _copy_file(path, view)
            return
        new.mkdir()
        for path in files:
            _copy_file(path, new)
        self._vacate(view)
        new.rename(view)

    def _vacate(self, view: Path) -> None:
        """Frees the name `last` or `best`. A checkpoint there joins the others."""
        short = view.is_file() and view.stat().st_size < 64
        if view.is_symlink() or (short and LINK_AS_TEXT.fullmatch(view.read_bytes())):
            view.unlink()
        elif copy := Saved.at(view):
            self._store(copy)
        else:
            _move_aside(view)

    def _fresh(self, name: str) -> Path:
        shutil.rmtree(self._scratch, ignore_errors=True)  # left by a run that was killed
        self._scratch.mkdir(parents=True)
        return self._scratch / name


def behind(path: Path) -> Path:
    """For a run's `best` or `last` that a copy has lost, its checkpoint. Any other path is kept."""
    if path.name not in (LAST, BEST) or path.is_dir():
        return path
    found, metrics = Checkpoints(path.parent).found(), path.parent / METRICS
    if path.name == BEST and metrics.is_file():
        found = [one for one in reversed(found) if one.metrics == read_json(metrics)]
    return found[0].folder if found else path


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _card_digest(folder: Path) -> str:
    card = folder / CARD
    return hashlib.sha256(card.read_bytes()).hexdigest() if card.is_file() else ""


def _copy_file(path: Path, folder: Path) -> None:
    with path.open("rb") as source, replacing(folder / path.name) as copy:
        shutil.copyfileobj(source, copy)


def _delete(one: Saved) -> None:
    for path in one.own_files():
        path.unlink()
    if any(one.folder.iterdir()):
        say(
            f"The files that were added to the checkpoint of step {one.step:,} are in {one.folder}."
        )
    else:
        one.folder.rmdir()


def _move_aside(path: Path) -> None:
    """Frees a name that a run needs from something that it cannot prove to be its own."""
    if (free := _unused(path, "yours")) != path:
        path.rename(free)
        say(f"The run needs the name {path}, so what was there is now {free}.")


def _unused(path: Path, word: str = "moved") -> Path:
    others = (path.with_name(f"{path.name}.{word}-{number}") for number in itertools.count(1))
    return next(one for one in itertools.chain([path], others) if not os.path.lexists(one))
