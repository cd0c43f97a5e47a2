"""A run folder: its lock, settings, logs and saves, and resuming from them."""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from vlfast.engine import checkpoints, ranks
from vlfast.engine.checkpoints import METRICS, OPTIMIZER, Checkpoints, Saved, sync, write_text
from vlfast.engine.run_config import CONFIG, EarlierTry, config_text
from vlfast.engine.settings import Training
from vlfast.errors import InputError
from vlfast.extras import needs_extra
from vlfast.scores import SCORES, Measured

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

LOG, VALIDATIONS, DEMO = "log.jsonl", "validation.jsonl", "demo"
BOARD_GROUPS = {LOG: "train", VALIDATIONS: "validation"}
OURS = CONFIG, LOG, VALIDATIONS, METRICS, checkpoints.BEST, checkpoints.LAST, checkpoints.FOLDER


class RunFolder:
    def __init__(self, path: Path, name: str, settings: Training) -> None:
        self.path, self._name, self._settings = path, name, settings
        self._earlier = EarlierTry.read(path)
        self.start = self._earlier.last if self._earlier.resumes else None  # to resume from
        self._checkpoints = Checkpoints(path)
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="vlfast-save")
        self._saving: Future[None] | None = None
        self._board: SummaryWriter | None = None

    @classmethod
    @contextmanager
    def open(cls, path: Path, name: str, settings: Training) -> Iterator["RunFolder"]:
        """Takes the folder for this run, unless it holds another. Other ranks may only read it."""
        if not ranks.first():
            ranks.total()  # the first rank's verdict on the folder
            yield cls(path, name, settings)
            return
        path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(path / ".lock").acquire(timeout=0)
        except Timeout:
            raise InputError(f"Another run is using {path}. Choose another --out.") from None
        with lock:
            run = cls(path, name, settings)
            with run._writer:  # which finishes any save before the lock is released
                run._require_ours()
                if not run._earlier.config:  # this marks the folder as a run's
                    write_text(path / CONFIG, config_text(name, settings, settings, {}))
                ranks.total()
                yield run
                run.finish_saving()

    @property
    def validated(self) -> bool:
        last = None if self._saving else self._checkpoints.last()
        return last is not None and last.validated

    def resume(self, fingerprint: str, load: Callable[[dict[str, Tensor]], None]) -> int:
        """Gives `load` the optimiser's state, and returns the step. It changes no file."""
        if self.start:
            if self.start.record.data != fingerprint:
                raise InputError(
                    f"{self.path} was trained on other data: the manifests differ. Give the same "
                    "--data, or choose another --out."
                )
            path = self.start.folder / OPTIMIZER
            try:
                load(load_file(path))
            except SafetensorError:
                raise InputError(f"{path} is cut short or damaged. Copy it again.") from None
        step = self.start.step if self.start else None
        if len(set(ranks.gather((step, fingerprint)))) > 1:
            raise InputError(
                f"The ranks see different data, or different checkpoints in {self.path}. Give "
                "every node the same --data, and an --out on a file system that they share."
            )
        return step or 0

    @contextmanager
    def training(self, used: Training, inherited: dict[str, Any]) -> Iterator[None]:
        """Once nothing can refuse the run, cuts its logs back and records its settings."""
        step = self.start.step if self.start else 0
        self._trim(LOG, step)
        self._trim(VALIDATIONS, step if self.start and self.start.validated else step - 1)
        if self.start:
            self.select(or_last=False)
        elif self._earlier.last:
            (self.path / METRICS).unlink(missing_ok=True)
            self._checkpoints.discard()
        with ExitStack() as stack:
            if used.tensorboard:
                self._mirror(step, stack)
            write_text(self.path / CONFIG, config_text(self._name, self._settings, used, inherited))
            yield

    def log(self, records: list[dict[str, Any]], name: str = LOG) -> None:
        if not ranks.first():
            return
        with (self.path / name).open("a") as file:
            file.writelines(json.dumps(record) + "\n" for record in records)
        self._plot(records, name)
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

        def write(folder: Path) -> None:
            write_model(weights, folder)
            save_file(optimizer, folder / OPTIMIZER)
            shutil.copymode(self.path / LOG, folder / OPTIMIZER)  # it is written private
            sync(self.path / LOG)

        def add() -> None:
            try:
                self._checkpoints.add(step, fingerprint, write)
            except (OSError, SafetensorError) as error:
                raise InputError(
                    f"Cannot write {self.path / checkpoints.FOLDER}/step-{step}: {error}. Earlier "
                    "checkpoints are unharmed; free some space and repeat the command."
                ) from None

        self._saving = self._writer.submit(add)

    def finish_saving(self) -> None:
        if self._saving:
            self._saving.result()
            self._saving = None

    def record_validation(self, step: int, metrics: dict[str, float], scheduled: bool) -> None:
        """`scheduled` says whether the run would validate here without --max-steps."""
        self.finish_saving()
        others = {SCORES: metrics.scores().save} if isinstance(metrics, Measured) else {}
        self.log([{"step": step, **metrics}], VALIDATIONS)
        self._checkpoints.add_validation(metrics, others, scheduled)

    def validations(self) -> dict[int, dict[str, float]]:
        """The metrics of each validated step."""
        return {record.pop("step"): record for record in self._records(VALIDATIONS)}

    def select(self, or_last: bool = True) -> Saved | None:
        """Brings `best` and its metrics up to date, and returns it."""
        self.finish_saving()
        best = self._checkpoints.select(self._settings.merit, or_last)
        if best and best.validated:
            write_text(self.path / METRICS, (best.folder / METRICS).read_text())
        return best

    def _mirror(self, step: int, stack: ExitStack) -> None:
        """Sends the logs to TensorBoard too."""
        with needs_extra("tensorboard", "--tensorboard"):
            from torch.utils.tensorboard import SummaryWriter

        folder = self.path / "tensorboard"
        mirrored = self._earlier.config.get("tensorboard") and any(folder.glob("events.out.*"))
        # The resumed step is written again, since its validation may have been cut.
        first = step if mirrored else 0
        # TensorBoard forgets what earlier files in the folder hold from `purge_step` on.
        self._board = stack.enter_context(SummaryWriter(str(folder), purge_step=first))
        for name in BOARD_GROUPS:
            self._plot((r for r in self._records(name) if r["step"] >= first), name)

    def _plot(self, records: Iterable[dict[str, Any]], name: str) -> None:
        if self._board is None:
            return
        for record in records:
            for key, value in record.items():
                if key != "step":
                    self._board.add_scalar(f"{BOARD_GROUPS[name]}/{key}", value, record["step"])
        self._board.flush()  # before any save, so that a killed run leaves no gap

    def _records(self, name: str) -> Iterator[dict[str, Any]]:
        return (self._record(name, line) for line in (self.path / name).read_text().splitlines())

    def _record(self, name: str, line: str) -> dict[str, Any]:
        try:  # json, since a line may hold NaN
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if not (isinstance(record, dict) and isinstance(record.get("step"), int)):
            raise InputError(f"{self.path / name} has a damaged line, {line[:40]!r}. Remove it.")
        return record

    def _trim(self, name: str, step: int) -> None:
        path = self.path / name
        lines = path.read_text().splitlines(keepends=True) if path.exists() else []
        whole = (line for line in lines if line.endswith("\n"))
        write_text(
            path, "".join(line for line in whole if self._record(name, line)["step"] <= step)
        )

    def _require_ours(self) -> None:
        """Refuses a folder in which this run would replace a user's files, or another's results."""
        earlier, path = self._earlier, self.path
        if not earlier.config:
            names = OURS if self._settings.data else (*OURS, DEMO)
            if taken := [name for name in names if (path / name).exists()]:
                raise InputError(
                    f"{path} is not a run folder, and a run would overwrite its {taken[0]}. "
                    "Choose another --out."
                )
        elif self.start and self.start.resumable:
            earlier.kept(self._name, self._settings)
        elif self.start or (earlier.last is None and (path / METRICS).exists()):
            raise InputError(
                f"{path} holds a run's results, but not its last checkpoint with the optimiser. "
                "Copy its checkpoints/ folder whole, or choose another --out."
            )
