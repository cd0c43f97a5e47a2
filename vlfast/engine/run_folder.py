"""A run folder: its settings, logs and checkpoints, and resuming from them.

A checkpoint is written whole under checkpoints/ before the link `last` moves to it, and `best`
is a second link. A run that dies at any moment therefore keeps its last complete checkpoint.
"""

import json
import os
import shutil
import tomllib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import tomli_w
from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from vlfast.data.files import read_json
from vlfast.data.saving import replacing
from vlfast.engine import ranks
from vlfast.engine.settings import Training
from vlfast.errors import InputError
from vlfast.scores import SCORES, Measured

if TYPE_CHECKING:
    from vlfast.engine.tensorboard import Board

FORMAT_VERSION = 1

Merit = Callable[[dict[str, float]], float]  # of a validation's metrics; higher is better


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.last, self.best = path / "last", path / "best"
        self._checkpoints = path / "checkpoints"
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="vlfast-save")
        self._saving: Future[None] | None = None
        self._board: Board | None = None

    @classmethod
    @contextmanager
    def open(cls, path: Path, recipe: str, settings: Training) -> Iterator["RunFolder"]:
        """Takes the folder for this run, unless it holds another. Other ranks may only read it."""
        run = cls(path)
        if not ranks.first():
            ranks.total()  # the first rank's verdict on the folder
            yield run
            return
        values = _as_toml(msgspec.to_builtins(settings, enc_hook=str, str_keys=True))
        values = {"format_version": FORMAT_VERSION, "recipe": recipe, **values}
        path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(path / ".lock").acquire(timeout=0)
        except Timeout:
            raise InputError(f"Another run is using {path}. Choose another --out.") from None
        with lock, run._writer:  # which finishes any save before the lock is released
            saved = run._require_same(values, settings.may_change)
            if not saved.get("tensorboard") and settings.tensorboard:
                for stale in path.glob("tensorboard/events.out.tfevents.*"):
                    stale.unlink()  # they lack the steps since, so all are written again
            _write(path / "config.toml", tomli_w.dumps(values))
            ranks.total()
            yield run
            run.finish_saving()

    @property
    def resumes(self) -> bool:
        return self.last.exists()

    @property
    def validated(self) -> bool:
        return self._saving is None and (self.last / "metrics.json").exists()

    def resume(self, fingerprint: str, load: Callable[[dict[str, Tensor]], None]) -> int:
        """Gives `load` the optimiser's state, cuts the logs back, and returns the step."""
        step = 0
        if self.resumes:
            state = read_json(self.last / "training.json")
            if state["data"] != fingerprint:
                raise InputError(
                    f"{self.path} was trained on other data: the manifests differ. Give the same "
                    "--data, or choose another --out."
                )
            step = state["step"]
            load(load_file(self.last / "optimizer.safetensors"))
        if len(set(ranks.gather((self.resumes, step, fingerprint)))) > 1:
            raise InputError(
                f"The ranks see different data, or different checkpoints in {self.path}. Give "
                "every node the same --data, and an --out on a file system that they share."
            )
        if ranks.first():
            self._trim("log.jsonl", step)
            self._trim("validation.jsonl", step if self.validated else step - 1)
        return step

    @contextmanager
    def mirrored(self, step: int) -> Iterator[None]:
        """Sends the logs to TensorBoard too, once `resume` has cut them back to `step`."""
        from vlfast.engine.tensorboard import GROUPS, Board

        folder = self.path / "tensorboard"
        # The resumed step is written again, since its validation may have been cut.
        first = step if any(folder.glob("events.out.tfevents.*")) else 0
        with closing(Board(folder, first)) as self._board:
            for name in GROUPS:
                self._board.log((r for r in self._records(name) if r["step"] >= first), name)
            yield

    def log(self, records: list[dict[str, Any]], name: str = "log.jsonl") -> None:
        if not ranks.first():
            return
        with (self.path / name).open("a") as file:
            file.writelines(json.dumps(record) + "\n" for record in records)
        if self._board:
            self._board.log(records, name)
        if self._saving and self._saving.done():
            self._saving.result()  # a failed save stops the run now, not at the next one

    def save(
        self,
        step: int,
        fingerprint: str,
        weights: dict[str, Tensor],
        optimizer: dict[str, Tensor],
        write_model: Callable[[dict[str, Tensor], Path], None],
    ) -> None:
        """Copies the tensors to the host, and writes them on a thread while training goes on."""
        self.finish_saving()
        weights, optimizer = (
            {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
            for tensors in (weights, optimizer)
        )

        def write() -> None:
            folder = self._checkpoints / f"step-{step}"
            shutil.rmtree(folder, ignore_errors=True)  # left by a save that was killed
            try:
                write_model(weights, folder)
                save_file(optimizer, folder / "optimizer.safetensors")
                _write(folder / "training.json", json.dumps({"step": step, "data": fingerprint}))
                shutil.copymode(folder / "training.json", folder / "optimizer.safetensors")
                for path in [*folder.iterdir(), folder, self._checkpoints, self.path / "log.jsonl"]:
                    _sync(path)
            except (OSError, SafetensorError) as error:
                shutil.rmtree(folder, ignore_errors=True)
                raise InputError(
                    f"Cannot write {folder}: {error}. Earlier checkpoints are unharmed; free some "
                    "space and repeat the command."
                ) from None
            self._link(self.last, folder)

        self._saving = self._writer.submit(write)

    def finish_saving(self) -> None:
        if self._saving:
            self._saving.result()
            self._saving = None

    def record_validation(self, step: int, metrics: dict[str, float]) -> None:
        self.finish_saving()
        if isinstance(metrics, Measured):
            metrics.scores().save(self.last / SCORES)
        self.log([{"step": step, **metrics}], "validation.jsonl")
        _write(self.last / "metrics.json", json.dumps(metrics, indent=2) + "\n")

    def history(self, merit: Merit, every: int) -> list[float]:
        """The validations' merits at each multiple of `every` steps."""
        records = self._records("validation.jsonl")
        return [merit(r) for r in records if r["step"] and r["step"] % every == 0]

    def select(self, merit: Merit) -> dict[str, float]:
        """Makes `last` the best unless that validated at least as well, and returns its metrics."""
        self.finish_saving()
        last, best = self.last / "metrics.json", self.best / "metrics.json"
        if not best.exists() or merit(read_json(last)) > merit(read_json(best)):
            self._link(self.best, self.last)
        if not best.exists():
            return {}
        _write(self.path / "metrics.json", best.read_text())
        return read_json(best)

    def _records(self, name: str) -> Iterator[dict[str, Any]]:
        return map(json.loads, (self.path / name).read_text().splitlines())

    def _link(self, link: Path, target: Path) -> None:
        step = read_json(target / "training.json")["step"]
        new = link.with_suffix(".new")
        new.unlink(missing_ok=True)
        new.symlink_to(Path(self._checkpoints.name, f"step-{step}"))
        if link.is_dir() and not link.is_symlink():  # the run was copied with links followed
            shutil.rmtree(link)
        new.replace(link)
        _sync(self.path)
        for folder in self._checkpoints.glob("step-*"):
            if folder.resolve() == self.last.resolve():
                continue
            if folder.resolve() == self.best.resolve():
                (folder / "optimizer.safetensors").unlink(missing_ok=True)
            else:
                shutil.rmtree(folder)

    def _trim(self, name: str, step: int) -> None:
        path = self.path / name
        lines = path.read_text().splitlines(keepends=True) if path.exists() else []
        whole = (line for line in lines if line.endswith("\n"))
        _write(path, "".join(line for line in whole if json.loads(line)["step"] <= step))

    def _require_same(self, values: dict[str, Any], may_change: Iterable[str]) -> dict[str, Any]:
        """Returns the settings that the folder was last run with."""
        path = self.path / "config.toml"
        try:
            saved = tomllib.loads(path.read_text("utf-8-sig")) if path.exists() else {}
        except ValueError:
            saved = {}
        if "format_version" not in saved:
            ours = "config.toml", "log.jsonl", "validation.jsonl", "metrics.json", "best", "last"
            if taken := [name for name in (*ours, "checkpoints") if (self.path / name).exists()]:
                raise InputError(
                    f"{self.path} is not a run folder, and a run would overwrite its {taken[0]}. "
                    "Choose another --out."
                )
        elif saved["format_version"] != FORMAT_VERSION:
            version = saved["format_version"]
            raise InputError(f"{self.path} has run format {version}. Upgrade vlfast to resume it.")
        elif not self.resumes and self.best.exists():
            raise InputError(f"{self.path} has a best/ but no last/. Choose another --out.")
        elif self.resumes:
            changes = [
                f"{name} was {saved.get(name)} and is now {values.get(name)}"
                for name in sorted((saved.keys() | values.keys()) - set(may_change))
                if saved.get(name) != values.get(name)
            ]
            if changes:
                raise InputError(
                    f"{self.path} holds a run with other settings: {'; '.join(changes)}. Repeat "
                    "its command to resume it, or choose another --out."
                )
        return saved


def _as_toml(value: Any) -> Any:
    """As it will be read back, since TOML has neither tuples nor null."""
    if isinstance(value, dict):
        return {name: _as_toml(inner) for name, inner in value.items() if inner is not None}
    if isinstance(value, list | tuple):
        return [_as_toml(inner) for inner in value]
    return "None" if value is None else value


def _write(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
